"""`ci-gpu doctor`: checks the sources, masks, endpoint and devices."""

import argparse

from ci_gpu.cli.machine.checkup import examine
from ci_gpu.cli.machine.checkup_output import checkup_json, checkup_lines
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.plain_text import json_text

_EXIT_STATUSES = {"healthy": 0, "unhealthy": 1, "unknown": 3}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--capture", metavar="FILE", help="save what tools and sysfs give, for a bug report")


@command(
    "ci-gpu doctor && pytest tests/",
    (*SAMPLER_GROUPS, "findings"),
    _add_arguments,
    error_status=_EXIT_STATUSES["unknown"],
    exit_statuses="0 healthy, 1 unhealthy, 2 bad usage, 3 cannot tell",
)
def main(call: Invocation) -> int:
    """Prints what a sampler would find on this machine, and returns the verdict's exit status."""
    checkup = examine(call.settings, call.environ, call.warn)
    if call.args.json:
        print(json_text(checkup_json(checkup)))
    else:
        print("\n".join(checkup_lines(checkup, call.settings, call.environ)))
    if call.args.capture:
        from ci_gpu.devices.capture import write_capture

        write_capture(call.args.capture, call.environ, call.settings.sysroot)
    return _EXIT_STATUSES[checkup.verdict]
