"""`ci-gpu run`: samples around a command."""

import argparse
import contextlib
import os

from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, add_command_argument, command
from ci_gpu.cli.no_effect import tell_unheeded
from ci_gpu.cli.node_fault import retry_status_after, wait_for_faults
from ci_gpu.model.units import MIB
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, find_sampler, start_sampler
from ci_gpu.sidecar.detached import Sidecar
from ci_gpu.sidecar.job_command import program_name
from ci_gpu.sidecar.location import directory_for
from ci_gpu.sidecar.relay import Relay
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.messages import say

_UNPACKED_TIMES = 5  # a baseline is compressed


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", help="the phase's name, inside a job that has a sampler (default: the program's name)"
    )
    add_command_argument(parser)


class _Run:
    """The sampler is a process of its own, so that nothing which befalls it can touch the command."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._job = call.job
        self._variables: dict[str, str] = {}
        self._first: Sampling | None = None
        self._relay: Relay | None = None
        self._phase = call.args.name or program_name(call.args.command, call.environ)

    @property
    def _sampling(self) -> Sampling | None:
        return self._relay.sampling if self._relay else self._first

    def run(self) -> int:
        call = self._call
        if not call.settings.disabled:
            with call.surviving("cannot sample"):
                sampling = self._begin()
                if call.settings.tests:
                    self._inject_plugin(sampling)
        if call.settings.plan_group and "PYTEST_ADDOPTS" not in self._variables:
            self._inject_selection()
        environ = {**call.environ, **self._variables}
        status = self._job.run(call.args.command, environ, self._on_start, self._on_cancel)
        with call.surviving("cannot finish the recording"):
            if self._relay:
                self._relay.finish()
            if (last := self._sampling) and last.sidecar:
                self._finish(last, last.sidecar, status)
            elif last and last is self._first:
                last.send("phase_end", self._phase, outcome="failed" if status else "passed")
        self._job.follow_interrupt()
        return self._retry_status(status) or status or call.status()

    def _retry_status(self, status: int) -> int | None:
        sampling = self._sampling
        if (
            not (status and sampling and self._call.settings.exit_on_node_fault)
            or self._job.was_told_to_end()
        ):
            return None
        segments = sampling.segments()
        if segments and not sampling.sidecar:
            wait_for_faults(segments[-1])
        return retry_status_after(self._call, segments, status)

    def _begin(self) -> Sampling:
        call = self._call
        sampling = find_sampler(call.settings, call.environ, WatchedProcess.find(os.getpid()), os.getpid())
        # The sampler knows the command's daemons by this variable.
        environ = {**sampling.plan.environ, "CI_GPU_DIR": sampling.directory}
        sampling = sampling._replace(plan=sampling.plan._replace(environ=environ))
        if not sampling.sampler:
            sampling = start_sampler(
                sampling.plan,
                call.warn,
                first_sample_s=timeouts.FIRST_SAMPLE_IN_RUN_S,
                attended=True,
                is_cancelled=self._job.was_told_to_end,
            )
        self._first = sampling
        self._variables["CI_GPU_DIR"] = sampling.directory
        if not sampling.sidecar:
            self._relay = Relay(sampling, call.warn)
            tell_unheeded(call, sampling)
        if not sampling.sidecar or sampling.plan.has_own_devices:
            sampling.send("phase", self._phase)
        elif call.args.name:
            say("--name has no effect here: it names a phase only inside a job that has a sampler")
        return sampling

    def _on_start(self, _pid: int) -> None:
        if self._relay:  # only now, as a fork is not safe beside a thread
            self._relay.start()

    def _on_cancel(self) -> None:
        if sampling := self._sampling:
            with contextlib.suppress(OSError):
                sampling.send("cancelled")

    def _inject_plugin(self, sampling: Sampling) -> None:
        call = self._call
        with call.surviving("cannot inject the pytest plugin"):
            from ci_gpu.pytest_plugin.inject import option_variables, plugin_environment

            control = sampling.sampler.control if sampling.sampler else None
            self._variables |= plugin_environment(sampling.directory, call.environ, control)
            self._variables |= option_variables(call.settings)
            self._variables["CI_GPU_TORCH_PEAK"] = str(int(call.settings.torch_peak))

    def _inject_selection(self) -> None:
        """Without it, each job of a plan would run all the tests whenever nothing is sampled."""
        call = self._call
        with call.surviving("cannot select the plan's group"):
            from ci_gpu.pytest_plugin.inject import selection_environment

            directory = directory_for(os.getpid(), call.settings, call.environ)
            self._variables |= selection_environment(directory, call.environ, call.settings)

    def _finish(self, sampling: Sampling, sidecar: Sidecar, status: int) -> None:
        # The summary reads the whole segment, be it long for its hours or for its tests.
        size_bytes = sum(os.path.getsize(segment.path) for segment in sampling.segments())
        if (baseline := self._call.settings.baseline) and os.path.isfile(baseline):
            size_bytes += _UNPACKED_TIMES * os.path.getsize(baseline)
        timeout_s = timeouts.SUMMARY_S + timeouts.SUMMARY_S_PER_MIB * size_bytes / MIB
        has_finished = sidecar.finish(status, timeout_s, self._job.was_told_to_end)
        if sidecar.has_warned:
            self._call.warnings.append("the sampler has given its own")
        if not has_finished:
            fate = "died" if "ended" in sidecar.stages else "did not finish in time"
            self._call.warn(
                f"the sampler {fate}; 'ci-gpu report {sampling.directory}' shows what it recorded"
            )


@command(
    "ci-gpu run -- pytest tests/",
    (*SAMPLER_GROUPS, "findings", "tests", "exit-on-node-fault"),
    _add_arguments,
    inside_jobs=True,
    samples=True,
)
def main(call: Invocation) -> int:
    return _Run(call).run()
