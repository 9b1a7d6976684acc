"""`ci-gpu start`: samples in the background."""

import argparse

from ci_gpu.command import no_effect
from ci_gpu.command.arguments import PID
from ci_gpu.command.background import start_in_background
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=PID, help="stop when this process ends (default: the caller; 0 for none)"
    )


@command(
    "ci-gpu start\npytest tests/\nci-gpu stop --exit-status $?",
    (*SAMPLER_GROUPS, "baseline"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Starts a sampler unless the job already has one, and prints the recording's directory."""
    no_effect.tell_unused_test_settings(call, "start")
    no_effect.tell_unused_sampler_settings(call)
    sampling = start_in_background(call, call.args.pid, joins_enclosing=call.args.pid is None)
    has_joined = sampling.sidecar is None
    if has_joined:
        no_effect.tell_unheeded_settings(call, sampling.unheeded_settings())
    print(sampling.directory)
    return call.exit_status()
