"""`ci-gpu test`: records a command as one test, for any runner."""

import argparse
import contextlib
import os
import signal
from collections.abc import Mapping

from ci_gpu import packing
from ci_gpu.command.arguments import add_command_argument
from ci_gpu.command.definition import JOB_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.inprocess.constants import DIED, TEST_PROCESS_VARIABLE
from ci_gpu.inprocess.ranks import current_rank
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import UserError
from ci_gpu.recording import inbox
from ci_gpu.sidecar.job_command import program_name
from ci_gpu.system import procfs

_BAZEL_SANDBOX_INIT = "linux-sandbox"
_PID_LIMIT = 1 << 22  # Linux gives out only smaller pids


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", default="", help="the test's name (default: Bazel's or nextest's, else the program's)"
    )
    add_command_argument(parser)


@command("ci-gpu test --name matmul -- ./matmul_test", JOB_GROUPS, _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    """Runs the command between a test's start and end marks, and exits with the command's status or signal.

    If the job has no sampler, it only runs the command.
    """
    inbox_folder = None if call.settings.disabled else _find_inbox(call)
    own_process = procfs.stat(os.getpid())
    if not inbox_folder or not own_process:
        call.job.become(call.job_argv, call.environ)
    test = _MarkedCommand(call, inbox_folder, _unique_identity(own_process))
    is_packing = os.path.exists(os.path.join(inbox_folder, packing.FOLDER))
    if is_packing:
        from ci_gpu.packing.outside.command import run_packed

        status = run_packed(inbox_folder, test)
    else:
        status = test.run({})
    test.mark_end()
    call.job.follow_death()
    return status


class _MarkedCommand:
    """The job's command, marked as a test. Packing may run it more than once."""

    def __init__(self, call: Invocation, inbox_folder: str, process: str) -> None:
        self._call = call
        self._inbox_folder = inbox_folder
        self._status = 0
        self.process = process
        self.name = _test_name(call)

    def run(self, variables: Mapping[str, str], **booking: str | int | None) -> int:
        """Marks the test's start, and runs the command with `variables` added to its environment."""
        job = self._call.job
        job.follow_ending()
        runner = "bazel" if self._call.environ.get("TEST_TARGET") else "command"
        self._send("test_start", rank=current_rank(), runner=runner, **booking)
        environ = {**self._call.environ, **variables, TEST_PROCESS_VARIABLE: self.process}
        self._status = job.run(self._call.job_argv, environ)
        return self._status

    def mark_end(self, outcome: str | None = None) -> None:
        """Marks the test's end, by default with the outcome of its last run."""
        self._send("test_end", outcome=self._last_outcome() if outcome is None else outcome)

    def was_told_to_end(self) -> bool:
        """Whether a signal has asked the test to end."""
        return self._call.job.was_told_to_end()

    def _last_outcome(self) -> str:
        if self._status == 0:
            return "passed"
        return DIED if self._call.job.died_of == signal.SIGKILL else "failed"

    def _send(self, kind: str, **fields: str | int | None) -> None:
        with contextlib.suppress(OSError):  # stay silent, because the test runner may check the test's output
            inbox.send_to(self._inbox_folder, kind, name=self.name, process=self.process, **fields)


def _unique_identity(process: procfs.Stat) -> str:
    """Returns the identity by which the test's marks and processes are known.

    All of Bazel's sandboxes give out the same pids, so two tests that start within one clock tick would have
    one identity. There the pid is made up, and the test's processes are known by their variable alone.
    """
    init = procfs.stat(1)
    if init and init.name == _BAZEL_SANDBOX_INIT:
        made_up_pid = _PID_LIMIT + int.from_bytes(os.urandom(4), "big")
        return f"{made_up_pid}:{process.start_ticks}"
    return procfs.identity(process)


def _find_inbox(call: Invocation) -> str | None:
    """Returns the inbox folder in which the job's sampler receives marks, or None if there is no sampler."""
    if folder := call.environ.get(inbox.VARIABLE):  # a container or sandbox may get only this variable
        return folder if os.path.isdir(folder) else None
    # Imported here, since the CI systems that it loads would add an eighth to each test's start.
    from ci_gpu.sidecar.location import control_directory, enclosing_directory

    try:
        directory = enclosing_directory(call.settings, call.environ)
        control = control_directory(directory, call.environ) if directory else None
    except (OSError, UserError):
        return None
    return os.path.join(control, inbox.INBOX) if control else None


def _test_name(call: Invocation) -> str:
    """Returns the test's redacted id: from --name, else the test runner, else the program's name."""
    redactor = Redactor(call.environ)
    if given := call.args.name.strip():
        return redactor.redact(given)
    found_name = _runners_name(call.environ) or program_name(call.job_argv, call.environ)
    return redactor.redact_test_id(found_name)


def _runners_name(environ: Mapping[str, str]) -> str:
    """Returns the test's name according to nextest or Bazel, or "" under other runners."""
    if test := environ.get("NEXTEST_TEST_NAME"):
        return f"{environ.get('NEXTEST_BINARY_ID', '')} {test}".strip()
    target = environ.get("TEST_TARGET", "")
    shard = environ.get("TEST_SHARD_INDEX")
    return f"{target} (shard {shard})" if target and shard else target
