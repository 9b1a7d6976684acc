"""`ci-gpu docker-args`: the flags that carry the pytest plugin into a container."""

import argparse
import os
import shlex

from ci_gpu.cli.common import JOB_GROUPS, Invocation, command
from ci_gpu.model.errors import UserError
from ci_gpu.pytest_plugin.inject import container_arguments
from ci_gpu.sidecar.location import directory_for, directory_to_control
from ci_gpu.system.messages import say


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pythonpath",
        default="",
        metavar="DIRS",
        help="the PYTHONPATH that the container needs, since these flags replace the image's",
    )


@command(
    "ci-gpu start --container tests\ndocker run --name tests --gpus all $(ci-gpu docker-args) IMAGE pytest",
    (*JOB_GROUPS, "torch-peak", "plan", "plan-group"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """On an error it prints no flags, and the container runs as it would have."""
    settings = call.settings
    if settings.disabled and not settings.plan_group:
        return 0
    directory = directory_to_control(settings, call.environ)
    if settings.disabled and not directory:
        directory = directory_for(os.getppid(), settings, call.environ)
    if not directory:
        raise UserError("no sampler is running for this job; call 'ci-gpu start' first, or set CI_GPU_DIR")
    words = container_arguments(directory, call.environ, call.args.pythonpath, settings)
    line = shlex.join(words)
    if line != " ".join(words):
        say("a path needed quotes, so pass these flags through the shell's eval")
    print(line)
    return call.status()
