"""`ci-gpu run`: samples the devices while a command runs."""

import argparse
import os

from ci_gpu.ci.systems import scheduler_node
from ci_gpu.cli.record.attachment import Attachment, attach
from ci_gpu.command.arguments import add_command_argument
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.no_effect import tell_unused_sampler_settings
from ci_gpu.command.node_fault import retry_status_of_failed_command, wait_for_faults
from ci_gpu.model.job import STATUS_OF_ENDED_JOB
from ci_gpu.sidecar.client import Sampling
from ci_gpu.sidecar.location import directory_for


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
    """Runs the job's command, with the variables that tie its processes to the sampler."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._job = call.job
        self._added_variables: dict[str, str] = {}
        self._attachment: Attachment | None = None  # None if the command is not sampled

    def run(self) -> int:
        """Runs the command, even if sampling fails, and returns the exit status."""
        call = self._call
        if not call.settings.disabled:
            with call.warning_on_error("cannot sample"):
                self._begin_sampling()
        has_plugin = "PYTHONPATH" in self._added_variables
        if call.settings.plan_group and not has_plugin:
            self._inject_selection()
        environ = {**call.environ, **self._added_variables}
        status = self._job.run(call.job_argv, environ, self._on_start, self._on_cancel)
        with call.warning_on_error("cannot finish the recording"):
            self._finish(status)
        self._job.follow_interrupt()
        if status == 0 and self._attachment and self._attachment.was_ended_for_hanging:
            status = STATUS_OF_ENDED_JOB
        retry_status = self._retry_status(status) if status else None
        return call.exit_status(status) if retry_status is None else retry_status

    def _begin_sampling(self) -> None:
        self._attachment = attach(self._call)
        sampling = self._attachment.sampling
        self._added_variables["CI_GPU_DIR"] = sampling.directory
        self._added_variables |= sampling.run_id_variables()
        self._attachment.prepare()
        if self._call.settings.tests or self._call.settings.python_hook:
            self._inject_plugin(sampling)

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

    def _on_start(self, _pid: int) -> None:
        if self._attachment:
            self._attachment.on_command_start()

    def _on_cancel(self) -> None:
        if self._attachment:
            self._attachment.tell_of_cancel()

    def _finish(self, status: int) -> None:
        if self._attachment is None:
            return
        self._attachment.on_command_end()
        if self._job.was_told_to_end() and scheduler_node(self._call.environ):
            # The command may have died of its own signal before this process saw one.
            self._attachment.tell_of_cancel()
        self._attachment.finish(status)

    def _retry_status(self, failed_status: int) -> int | None:
        """Returns the status of --exit-on-node-fault, if that applies to this failure."""
        if self._attachment is None or not self._call.settings.exit_on_node_fault:
            return None
        if self._job.was_told_to_end():
            return None
        sampling = self._attachment.sampling
        segments = sampling.segments()
        is_still_sampling = sampling.sidecar is None
        if segments and is_still_sampling:
            wait_for_faults(segments[-1])
        return retry_status_of_failed_command(self._call, segments, failed_status)
