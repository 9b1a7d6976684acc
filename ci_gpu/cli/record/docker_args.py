"""`ci-gpu docker-args`: prints the `docker run` flags that load the start-up hook in a container."""

import argparse
import os
import shlex

from ci_gpu.command.definition import JOB_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.pytest_plugin.inject import container_arguments
from ci_gpu.settings.given import resolve_settings
from ci_gpu.sidecar.location import directory_for, directory_to_control
from ci_gpu.system.messages import say

_SETTINGS = (*JOB_GROUPS, "tests")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pythonpath",
        default="",
        metavar="DIRS",
        help="the PYTHONPATH that the container needs, since these flags replace the image's",
    )


@command(
    "ci-gpu start --container tests\ndocker run --name tests --gpus all $(ci-gpu docker-args) IMAGE pytest",
    _SETTINGS,
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Prints the flags for `docker run`. After an error it prints nothing, so the container still runs."""
    if call.settings.disabled and not call.settings.plan_group:
        return 0
    # These flags have no other purpose than tests and the hook, so both are on unless turned off.
    environ = {"CI_GPU_TESTS": "1", **call.environ}
    settings = resolve_settings(environ, vars(call.args), _SETTINGS, lambda _: None)
    words = container_arguments(_directory(call), call.environ, call.args.pythonpath, settings)
    line = shlex.join(words)
    if line != " ".join(words):
        say("a path needed quotes, so pass these flags through the shell's eval")
    print(line)
    return call.exit_status()


def _directory(call: Invocation) -> str:
    """Returns the recording's directory, into which the plugin is copied."""
    if directory := directory_to_control(call.settings, call.environ):
        return directory
    if call.settings.disabled:  # the plugin must still select the plan's group
        return directory_for(os.getppid(), call.settings, call.environ)
    raise UserError("no sampler is running for this job; call 'ci-gpu start' first, or set CI_GPU_DIR")
