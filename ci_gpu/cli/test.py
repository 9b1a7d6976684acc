"""`ci-gpu test`: records a command as one test, for any runner."""

import argparse
import contextlib
import os
import signal
from collections.abc import Mapping

from ci_gpu import packing
from ci_gpu.cli.common import JOB_GROUPS, Invocation, add_command_argument, command
from ci_gpu.inprocess.constants import DIED, TEST_PROCESS_VARIABLE
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import UserError
from ci_gpu.recording import inbox
from ci_gpu.sidecar.job_command import program_name
from ci_gpu.sidecar.location import control_directory, enclosing_directory
from ci_gpu.system import procfs


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the test's name (default: Bazel's or nextest's, else the program's)")
    add_command_argument(parser)


@command("ci-gpu test --name matmul -- ./matmul_test", JOB_GROUPS, _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    folder = None if call.settings.disabled else _find_inbox(call)
    own = procfs.stat(os.getpid())
    if not folder or not own:
        call.job.become(call.args.command, call.environ)
    test = _TestCommand(call, folder, procfs.identity(own))
    if os.path.exists(os.path.join(folder, packing.FOLDER)):
        from ci_gpu.packing.outside.command import run_packed

        status = run_packed(folder, test)
    else:
        status = test.run({})
    test.mark_end()
    call.job.follow_death()
    return status


class _TestCommand:
    """Runs the command, and marks it as a test. Packing's `TestCommand` describes the methods."""

    def __init__(self, call: Invocation, folder: str, process: str) -> None:
        self._call = call
        self._folder = folder
        self._status = 0
        self.process = process
        self.name = _test_name(call)

    def run(self, variables: Mapping[str, str], **booking: str | int | None) -> int:
        job = self._call.job
        job.follow_ending()
        self._send("test_start", **booking)
        environ = {**self._call.environ, **variables, TEST_PROCESS_VARIABLE: self.process}
        self._status = job.run(self._call.args.command, environ)
        return self._status

    def mark_end(self, outcome: str | None = None) -> None:
        if outcome is None and self._status == 0:
            outcome = "passed"
        elif outcome is None:
            outcome = DIED if self._call.job.died_of == signal.SIGKILL else "failed"
        self._send("test_end", outcome=outcome)

    def was_told_to_end(self) -> bool:
        return self._call.job.was_told_to_end()

    def _send(self, kind: str, **fields: str | int | None) -> None:
        with contextlib.suppress(OSError):  # a test's output is its runner's to judge, so nothing is printed
            inbox.send_to(self._folder, kind, name=self.name, process=self.process, **fields)


def _find_inbox(call: Invocation) -> str | None:
    if folder := call.environ.get(inbox.VARIABLE):  # all that a container or a sandbox may be given
        return folder if os.path.isdir(folder) else None
    try:
        directory = enclosing_directory(call.settings, call.environ)
        control = control_directory(directory, call.environ) if directory else None
    except (OSError, UserError):
        return None
    return os.path.join(control, inbox.INBOX) if control else None


def _test_name(call: Invocation) -> str:
    """The test's id, without secrets: the given name, else the runner's, else the program's."""
    redactor = Redactor(call.environ)
    given = (call.args.name or "").strip()
    if given:
        return redactor.redact(given)
    from_source = _runners_name(call.environ) or program_name(call.args.command, call.environ)
    return redactor.redact_test_id(from_source)


def _runners_name(environ: Mapping[str, str]) -> str:
    if test := environ.get("NEXTEST_TEST_NAME"):
        return f"{environ.get('NEXTEST_BINARY_ID', '')} {test}".strip()
    target = environ.get("TEST_TARGET", "")
    shard = environ.get("TEST_SHARD_INDEX")
    return f"{target} (shard {shard})" if target and shard else target
