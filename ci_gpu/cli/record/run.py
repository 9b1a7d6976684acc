"""`ci-gpu run`: samples the devices while a command runs."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from ci_gpu.ci.systems import scheduler_node, sibling_task_pid
from ci_gpu.command.arguments import add_command_argument
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.no_effect import tell_unheeded_settings, tell_unused_sampler_settings
from ci_gpu.command.node_fault import retry_status_of_failed_command, wait_for_faults
from ci_gpu.model.job import STATUS_OF_ENDED_JOB
from ci_gpu.model.units import MIB
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, find_sampler, start_sampler
from ci_gpu.sidecar.detached import Sidecar
from ci_gpu.sidecar.job_command import program_name
from ci_gpu.sidecar.location import directory_for
from ci_gpu.sidecar.plan import SessionPlan, plan_session
from ci_gpu.sidecar.relay import Relay
from ci_gpu.sidecar.time_limit import wrapper_limit_s
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.sidecar.logs import LogSearch
    from ci_gpu.sidecar.task_group import TaskGroup

_BASELINE_COMPRESSION_RATIO = 5  # about how many times larger a baseline is once decompressed


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", help="the phase's name, inside a job that has a sampler (default: the program's name)"
    )
    add_command_argument(parser)


@command(
    "ci-gpu run -- pytest tests/",
    (*SAMPLER_GROUPS, "findings", "tests", "exit-on-node-fault"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Runs the job's command under a sampler, and passes its exit status on."""
    tell_unused_sampler_settings(call)
    return _SampledCommand(call).run()


class _SampledCommand:
    """Runs the job's command under a new sampler, or as a phase of the job's existing sampler.

    The sampler is a separate process, so that a failure in the sampler cannot affect the command.
    """

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._job = call.job
        self._added_variables: dict[str, str] = {}
        self._first_sampling: Sampling | None = None
        self._relay: Relay | None = None  # takes over if a sampler that was joined ends before the command
        self._logs: LogSearch | None = None  # set under a joined sampler; a new sampler searches by itself
        self._task_group: TaskGroup | None = None  # set for one of several tasks on a cluster's node
        self._were_tasks_ended = False  # by --kill-on-stall
        self._phase = call.args.name or program_name(call.job_argv, call.environ)

    @property
    def _sampling(self) -> Sampling | None:
        """The sampler currently in use, which changes if the relay takes over."""
        return self._relay.sampling if self._relay else self._first_sampling

    def run(self) -> int:
        """Runs the command, even if sampling fails, and returns the exit status."""
        call = self._call
        if not call.settings.disabled:
            with call.warning_on_error("cannot sample"):
                sampling = self._join_other_tasks() or self._start_or_join()
                if call.settings.tests or call.settings.python_hook:
                    self._inject_plugin(sampling)
        has_plugin = "PYTHONPATH" in self._added_variables
        if call.settings.plan_group and not has_plugin:
            self._inject_selection()
        environ = {**call.environ, **self._added_variables}
        status = self._job.run(call.job_argv, environ, self._on_start, self._on_cancel)
        with call.warning_on_error("cannot finish the recording"):
            self._finish(status)
        self._job.follow_interrupt()
        if status == 0 and self._was_ended_for_hanging():
            status = STATUS_OF_ENDED_JOB
        retry_status = self._retry_status(status) if status else None
        return call.exit_status(status) if retry_status is None else retry_status

    def _join_other_tasks(self) -> Sampling | None:
        """Shares a sampler with the tasks that a scheduler has started beside this one, if there are any."""
        call = self._call
        task_pid = sibling_task_pid(call.environ)
        if task_pid is None:
            return None
        from ci_gpu.sidecar.task_group import find_task_group

        directory = directory_for(os.getpid(), call.settings, call.environ)
        plan = plan_session(directory, call.settings, call.environ, WatchedProcess.find(os.getpid()))
        self._task_group = find_task_group(self._for_this_command(plan), task_pid, call.warn)
        if self._task_group is None:
            return None
        sampling = self._task_group.join(self._job.was_told_to_end)
        self._use(sampling)
        tell_unheeded_settings(call, sampling.unheeded_settings())
        self._begin_log_search()
        if call.args.name:
            say("--name has no effect here: tasks that run at the same time are not phases")
        return sampling

    def _for_this_command(self, plan: SessionPlan) -> SessionPlan:
        # The sampler recognizes daemons that the command starts by this inherited variable.
        environ = {**plan.environ, "CI_GPU_DIR": plan.directory}
        limit_s = wrapper_limit_s(self._call.job_argv)
        return plan._replace(environ=environ, started_by="run", command_limit_s=limit_s)

    def _use(self, sampling: Sampling) -> None:
        self._first_sampling = sampling
        self._added_variables["CI_GPU_DIR"] = sampling.directory
        self._added_variables |= sampling.run_id_variables()

    def _start_or_join(self) -> Sampling:
        call = self._call
        sampling = find_sampler(call.settings, call.environ, WatchedProcess.find(os.getpid()), os.getpid())
        sampling = sampling._replace(plan=self._for_this_command(sampling.plan))
        if not sampling.sampler:
            sampling = start_sampler(
                sampling.plan,
                call.warn,
                first_sample_s=timeouts.FIRST_SAMPLE_IN_RUN_S,
                attended=True,
                is_cancelled=self._job.was_told_to_end,
            )
        self._use(sampling)
        has_joined = sampling.sidecar is None
        if has_joined:
            self._relay = Relay(sampling, call.warn)
            tell_unheeded_settings(call, sampling.unheeded_settings())
            self._begin_log_search()
        is_part_of_a_job = has_joined or sampling.plan.has_own_devices
        if is_part_of_a_job:
            sampling.send("phase", self._phase)
        elif call.args.name:
            say("--name has no effect here: it names a phase only inside a job that has a sampler")
        return sampling

    def _inject_plugin(self, sampling: Sampling) -> None:
        call = self._call
        with call.warning_on_error("cannot inject the pytest plugin"):
            from ci_gpu.pytest_plugin.inject import option_variables, plugin_environment

            control = sampling.sampler.control_dir if sampling.sampler else None
            self._added_variables |= plugin_environment(sampling.directory, call.environ, control)
            self._added_variables |= option_variables(call.settings, call.environ)
            if call.settings.expects_tests:
                sampling.send("tests_wanted")

    def _inject_selection(self) -> None:
        """Makes pytest select the plan's group when tests are not measured.

        Without this, every job of the plan would run all tests.
        """
        call = self._call
        with call.warning_on_error("cannot select the plan's group"):
            from ci_gpu.pytest_plugin.inject import selection_environment

            directory = directory_for(os.getpid(), call.settings, call.environ)
            self._added_variables |= selection_environment(directory, call.environ, call.settings)

    def _begin_log_search(self) -> None:
        if self._call.settings.logs:
            from ci_gpu.sidecar.logs import LogSearch

            self._logs = LogSearch(self._call.settings.logs)

    def _on_start(self, _pid: int) -> None:
        if self._relay:  # the relay's thread starts only now, because forking with threads is unsafe
            self._relay.start()

    def _on_cancel(self) -> None:
        if sampling := self._sampling:
            with contextlib.suppress(OSError):
                sampling.send("cancelled")

    def _finish(self, status: int) -> None:
        """Stops the sampler if this command started it, or is the last of the tasks that share it.

        In any other sampler, it ends the command's phase.
        """
        if self._relay:
            self._relay.finish()
        sampling = self._sampling
        if sampling is None:
            return
        was_cancelled = self._job.was_told_to_end()
        if was_cancelled and scheduler_node(self._call.environ):
            self._on_cancel()  # The command may have died of its own signal before this process saw one.
        if status and self._logs and sampling.sampler:
            from ci_gpu.sidecar.logs import send_errors

            send_errors(self._logs.errors(self._call.warn), sampling.sampler.control_dir)
        if self._task_group:
            if self._task_group.leave(sampling, status, was_cancelled):
                self._summarize_tasks(sampling)
        elif sampling.sidecar:
            self._stop_sidecar(sampling, sampling.sidecar, status)
        elif sampling is self._first_sampling:
            sampling.send("phase_end", self._phase, outcome="failed" if status else "passed")

    def _stop_sidecar(self, sampling: Sampling, sidecar: Sidecar, status: int) -> None:
        """Asks the sidecar to end the recording and print the summary, and waits for it."""
        has_finished = sidecar.finish(status, self._summary_timeout_s(sampling), self._job.was_told_to_end)
        if sidecar.has_warned:
            self._call.has_warned = True
        if not has_finished:
            fate = "died" if "ended" in sidecar.stages else "did not finish in time"
            remedy = f"'ci-gpu report {sampling.directory}' shows what it recorded"
            self._call.warn(f"the sampler {fate}; {remedy}")

    def _summarize_tasks(self, sampling: Sampling) -> None:
        """Prints the summary of the sampler that this node's tasks share."""
        from ci_gpu.analysis.build_report import build_report
        from ci_gpu.report.formats.terminal import print_summary

        report = build_report(sampling.segments(), self._call.settings)
        self._were_tasks_ended = report.was_terminated
        if report.warnings:
            self._call.has_warned = True
        if report.devices or report.verdict:
            print_summary(report, self._call.environ, sys.stderr)

    def _was_ended_for_hanging(self) -> bool:
        if self._task_group:
            return self._were_tasks_ended
        sidecar = self._sampling.sidecar if self._sampling else None
        return sidecar is not None and "ended_job" in sidecar.stages

    def _summary_timeout_s(self, sampling: Sampling) -> float:
        """Returns the timeout for the summary, which grows with the recording and the baseline."""
        size_bytes = sum(os.path.getsize(segment.path) for segment in sampling.segments())
        baseline = self._call.settings.baseline
        if baseline and os.path.isfile(baseline):
            size_bytes += _BASELINE_COMPRESSION_RATIO * os.path.getsize(baseline)
        ending_s = timeouts.ENDING_S if self._call.settings.ends_processes else 0
        return ending_s + timeouts.SUMMARY_S + timeouts.SUMMARY_S_PER_MIB * size_bytes / MIB

    def _retry_status(self, failed_status: int) -> int | None:
        """Returns the status of --exit-on-node-fault, if that applies to this failure."""
        sampling = self._sampling
        if sampling is None or not self._call.settings.exit_on_node_fault:
            return None
        if self._job.was_told_to_end():
            return None
        segments = sampling.segments()
        is_still_sampling = sampling.sidecar is None
        if segments and is_still_sampling:
            wait_for_faults(segments[-1])
        return retry_status_of_failed_command(self._call, segments, failed_status)
