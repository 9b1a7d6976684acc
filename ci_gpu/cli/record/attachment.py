"""Attaches the command of `ci-gpu run` to a sampler. `attach` is the way in.

The command starts a sampler of its own, joins the job's, or shares one with the other tasks on its node. The
sampler is always a separate process, so that a failure in the sampler cannot affect the command.
"""

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ci_gpu.ci.systems import sibling_task_pid
from ci_gpu.command.background import prepare_files
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.no_effect import tell_unheeded_settings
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


def attach(call: Invocation) -> "Attachment":
    """Finds or starts the sampler for a command."""
    if task_group := _find_task_group(call):
        return _SharedSampler(call, task_group)
    sampling = find_sampler(call.settings, call.environ, WatchedProcess.find(os.getpid()), os.getpid())
    sampling = sampling._replace(plan=_for_this_command(call, sampling.plan))
    if not sampling.sampler:
        prepare_files(sampling.plan)
        sampling = start_sampler(
            sampling.plan,
            call.warn,
            first_sample_s=timeouts.FIRST_SAMPLE_IN_RUN_S,
            attended=True,
            is_cancelled=call.job.was_told_to_end,
        )
    if sampling.sidecar:
        return _OwnSampler(call, sampling, sampling.sidecar)
    return _JoinedSampler(call, sampling)


class Attachment(ABC):
    """A command's tie to its sampler. The methods are listed in the order in which they are called."""

    def __init__(self, call: Invocation, sampling: Sampling) -> None:
        self._call = call
        self._sampling = sampling
        self.was_ended_for_hanging = False  # by --kill-on-stall; known after `finish`

    @property
    def sampling(self) -> Sampling:
        """The sampler that is in use now."""
        return self._sampling

    @abstractmethod
    def prepare(self) -> None:
        """Does what must come before the command. The other methods work even if this one fails."""

    def on_command_start(self) -> None:  # noqa: B027
        """Is called once the command's process exists."""

    def tell_of_cancel(self) -> None:
        """Records that the command was told to end."""
        with contextlib.suppress(OSError):
            self.sampling.send("cancelled")

    def on_command_end(self) -> None:  # noqa: B027
        """Is called once the command has ended. From then on, `sampling` stays the same."""

    @abstractmethod
    def finish(self, status: int) -> None:
        """Records the command's exit status, and stops the sampler if nothing else needs it."""

    def _stop_sidecar(self, sidecar: Sidecar, status: int) -> None:
        """Asks the sidecar to end the recording and print the summary, and waits for it."""
        call = self._call
        has_finished = sidecar.finish(status, self._summary_timeout_s(), call.job.was_told_to_end)
        self.was_ended_for_hanging = "ended_job" in sidecar.stages
        if sidecar.has_warned:
            call.has_warned = True
        if not has_finished:
            fate = "died" if "ended" in sidecar.stages else "did not finish in time"
            remedy = f"'ci-gpu report {self.sampling.directory}' shows what it recorded"
            call.warn(f"the sampler {fate}; {remedy}")

    def _summary_timeout_s(self) -> float:
        """Returns the timeout for the summary, which grows with the recording and the baseline."""
        size_bytes = sum(os.path.getsize(segment.path) for segment in self.sampling.segments())
        baseline = self._call.settings.baseline
        if baseline and os.path.isfile(baseline):
            size_bytes += _BASELINE_COMPRESSION_RATIO * os.path.getsize(baseline)
        ending_s = timeouts.ENDING_S if self._call.settings.ends_processes else 0
        return ending_s + timeouts.SUMMARY_S + timeouts.SUMMARY_S_PER_MIB * size_bytes / MIB


class _OwnSampler(Attachment):
    """A sampler that the command has started, and stops."""

    def __init__(self, call: Invocation, sampling: Sampling, sidecar: Sidecar) -> None:
        super().__init__(call, sampling)
        self._sidecar = sidecar

    def prepare(self) -> None:
        if self.sampling.plan.has_own_devices:  # The job has a sampler too, but for other devices.
            self.sampling.send("phase", _phase_name(self._call))
        elif self._call.args.name:
            say("--name has no effect here: it names a phase only inside a job that has a sampler")

    def finish(self, status: int) -> None:
        self._stop_sidecar(self._sidecar, status)


class _JoinedSampler(Attachment):
    """The job's sampler, in which the command is a phase. If that sampler ends first, a relay replaces it."""

    def __init__(self, call: Invocation, sampling: Sampling) -> None:
        super().__init__(call, sampling)
        self._relay = Relay(sampling, call.warn)
        self._logs = _CommandLogs(call)
        self._phase = _phase_name(call)

    @property
    def sampling(self) -> Sampling:
        return self._relay.sampling

    def prepare(self) -> None:
        tell_unheeded_settings(self._call, self.sampling.unheeded_settings())
        self._logs.begin()
        self.sampling.send("phase", self._phase)

    def on_command_start(self) -> None:
        self._relay.start()  # The relay's thread starts only now, because forking with threads is unsafe.

    def on_command_end(self) -> None:
        self._relay.finish()

    def finish(self, status: int) -> None:
        sampling = self.sampling
        self._logs.send_errors(sampling, status)
        if sampling.sidecar:  # The relay has started one.
            self._stop_sidecar(sampling.sidecar, status)
        elif sampling is self._sampling:  # Only the first sampler has the phase.
            sampling.send("phase_end", self._phase, outcome="failed" if status else "passed")


class _SharedSampler(Attachment):
    """The sampler of the tasks that a scheduler has started together on a node. The last task stops it."""

    def __init__(self, call: Invocation, task_group: "TaskGroup") -> None:
        super().__init__(call, task_group.join(call.job.was_told_to_end))
        self._task_group = task_group
        self._logs = _CommandLogs(call)

    def prepare(self) -> None:
        tell_unheeded_settings(self._call, self.sampling.unheeded_settings())
        self._logs.begin()
        if self._call.args.name:
            say("--name has no effect here: tasks that run at the same time are not phases")

    def finish(self, status: int) -> None:
        was_cancelled = self._call.job.was_told_to_end()
        self._logs.send_errors(self.sampling, status)
        if self._task_group.leave(self.sampling, status, was_cancelled):
            self._print_summary()

    def _print_summary(self) -> None:
        from ci_gpu.analysis.build_report import build_report
        from ci_gpu.report.formats.terminal import print_summary

        report = build_report(self.sampling.segments(), self._call.settings)
        self.was_ended_for_hanging = report.was_terminated
        if report.warnings:
            self._call.has_warned = True
        if report.devices or report.verdict:
            print_summary(report, self._call.environ, sys.stderr)


class _CommandLogs:
    """The command's `--logs`. A sampler searches only the logs of the command that started it."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._search: LogSearch | None = None

    def begin(self) -> None:
        """Notes how long the logs are before the command."""
        if self._call.settings.logs:
            from ci_gpu.sidecar.logs import LogSearch

            self._search = LogSearch(self._call.settings.logs, self._call.job_argv)

    def send_errors(self, sampling: Sampling, status: int) -> None:
        """Gives the sampler the known errors in the logs, if the command has failed."""
        if status and self._search and sampling.sampler:
            from ci_gpu.sidecar.logs import send_errors

            send_errors(self._search.errors(self._call.warn, status), sampling.sampler.control_dir)


def _find_task_group(call: Invocation) -> "TaskGroup | None":
    """Returns the tasks that a scheduler has started beside this one, if there are any."""
    task_pid = sibling_task_pid(call.environ)
    if task_pid is None:
        return None
    from ci_gpu.sidecar.task_group import find_task_group

    directory = directory_for(os.getpid(), call.settings, call.environ)
    plan = plan_session(directory, call.settings, call.environ, WatchedProcess.find(os.getpid()))
    prepare_files(plan)
    return find_task_group(_for_this_command(call, plan), task_pid, call.warn)


def _for_this_command(call: Invocation, plan: SessionPlan) -> SessionPlan:
    # The sampler recognizes daemons that the command starts by this inherited variable.
    environ = {**plan.environ, "CI_GPU_DIR": plan.directory}
    return plan._replace(
        environ=environ,
        started_by="run",
        command=tuple(call.job_argv),
        command_limit_s=wrapper_limit_s(call.job_argv),
    )


def _phase_name(call: Invocation) -> str:
    return call.args.name or program_name(call.job_argv, call.environ)
