"""`ci-gpu start`: samples in the background."""

import argparse

from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, command, parse_pid
from ci_gpu.cli.no_effect import tell_unheeded
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, find_sampler, start_sampler
from ci_gpu.sidecar.location import directory_for, named_directory
from ci_gpu.sidecar.watched import calling_shell_pid, find_running


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=parse_pid, help="stop when this process ends (default: the caller; 0 for none)"
    )


def start_in_background(call: Invocation, pid: int | None, *, joins_enclosing: bool) -> Sampling:
    """`pid` is the process to watch: 0 for none, and None for the caller."""
    settings = call.settings
    watched = find_running(calling_shell_pid() if pid is None else pid)
    if not joins_enclosing and not named_directory(settings, call.environ):
        settings = settings._replace(
            directory=directory_for(pid or calling_shell_pid(), settings, call.environ)
        )
    sampling = find_sampler(settings, call.environ, watched, pid or calling_shell_pid())
    if settings.disabled or sampling.sampler:
        return sampling
    timeout_s = timeouts.FIRST_SAMPLE_IF_STRICT_S if settings.strict else timeouts.FIRST_SAMPLE_IN_START_S
    sampling = start_sampler(sampling.plan, call.warn, first_sample_s=timeout_s)
    if sampling.sidecar and "locked" not in sampling.sidecar.stages and not sampling.sidecar.has_warned:
        call.warn("the sampler did not start")
    return sampling


@command(
    "ci-gpu start\npytest tests/\nci-gpu stop --exit-status $?",
    (*SAMPLER_GROUPS, "baseline"),
    _add_arguments,
    inside_jobs=True,
    samples=True,
)
def main(call: Invocation) -> int:
    sampling = start_in_background(call, call.args.pid, joins_enclosing=call.args.pid is None)
    if not sampling.sidecar:
        tell_unheeded(call, sampling)
    print(sampling.directory)
    return call.status()
