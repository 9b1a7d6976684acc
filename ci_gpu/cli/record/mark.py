"""`ci-gpu mark`: begins a named phase."""

import argparse

from ci_gpu.command.definition import JOB_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import UserError
from ci_gpu.recording import inbox
from ci_gpu.sidecar.location import control_directory, directory_to_control, future_control_directory


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="+", help="the phase's name")


@command("ci-gpu mark 'unit tests'", JOB_GROUPS, _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    """Sends the phase's name, with secrets redacted, to the sampler's inbox."""
    if call.settings.disabled:
        return 0
    name = Redactor(call.environ).redact(" ".join(call.args.name)).strip()
    if not name:
        raise UserError("a phase needs a name that is not empty")
    directory = directory_to_control(call.settings, call.environ)
    control = control_directory(directory, call.environ) if directory else None
    if directory:
        # Send the mark even if no sampler is running yet, so that a sampler that is starting receives it.
        inbox.send(control or future_control_directory(directory, call.environ), "phase", name=name)
    if not control:
        raise UserError("no sampler is running for this job, so the mark may not be recorded")
    return call.exit_status()
