"""`ci-gpu start`: samples in the background."""

import argparse
import shlex

from ci_gpu.command import no_effect
from ci_gpu.command.arguments import PID
from ci_gpu.command.background import start_in_background
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.sidecar.client import Sampling


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=PID, help="stop when this process ends (default: the caller; 0 for none)"
    )
    parser.add_argument(
        "--env",
        action="store_true",
        help="print the job's variables for the shell's eval, which --tests and --python-hook need",
    )


@command(
    "ci-gpu start\npytest tests/\nci-gpu stop --exit-status $?",
    (*SAMPLER_GROUPS, "baseline", "tests"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Starts a sampler unless the job already has one, and prints the recording's directory."""
    if not call.args.env:
        no_effect.tell_unused_test_settings(call, """it needs eval "$(ci-gpu start --env)", or 'run'""")
    no_effect.tell_unused_sampler_settings(call)
    sampling = start_in_background(call, call.args.pid, joins_enclosing=call.args.pid is None)
    has_joined = sampling.sidecar is None
    if has_joined:
        no_effect.tell_unheeded_settings(call, sampling.unheeded_settings())
    if call.args.env:
        _print_exports(call, sampling)
    else:
        print(sampling.directory)
    return call.exit_status()


def _print_exports(call: Invocation, sampling: Sampling) -> None:
    from ci_gpu.ci.integration.begin import hook_variables

    variables = {"CI_GPU_DIR": sampling.directory} | hook_variables(
        call, sampling, call.settings, call.environ
    )
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
