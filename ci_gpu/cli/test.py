"""`ci-gpu test`: records a command as one test, for any runner."""

import argparse
import contextlib
import os
import signal
from collections.abc import Callable, Mapping

from ci_gpu import procfs
from ci_gpu.cli.common import JOB_GROUPS, Invocation, add_command_argument, command
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model import DIED, TEST_PROCESS_VARIABLE, UserError
from ci_gpu.recording import inbox
from ci_gpu.sidecar.job_command import program_name
from ci_gpu.sidecar.location import control_directory, enclosing_directory


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the test's name (default: Bazel's or nextest's, else the program's)")
    add_command_argument(parser)


@command("ci-gpu test --name matmul -- ./matmul_test", JOB_GROUPS, _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    job = call.job
    argv = call.args.command
    folder = None if call.settings.disabled else _find_inbox(call)
    own = procfs.stat(os.getpid())
    if not folder or not own:
        job.become(argv, call.environ)
    process = procfs.identity(own)
    name = (call.args.name or "").strip() or _runners_name(call.environ) or program_name(argv, call.environ)
    name = Redactor(call.environ).redact(name)

    def send(kind: str, **fields: str | int | None) -> None:
        with contextlib.suppress(OSError):  # a test's output is its runner's to judge, so nothing is printed
            inbox.send_to(folder, kind, name=name, process=process, **fields)

    def attempt(
        variables: Mapping[str, str], excuses: Callable[[], bool], **booking: str | int | None
    ) -> int:
        send("test_start", **booking)
        status = job.run(argv, {**call.environ, **variables, TEST_PROCESS_VARIABLE: process})
        failure = DIED if job.died_of == signal.SIGKILL else "failed"
        send("test_end", outcome="passed" if not status else "rerun" if excuses() else failure)
        return status

    if os.path.exists(os.path.join(folder, inbox.PACK)):
        from ci_gpu.cli.packed_test import run_packed

        status = run_packed(folder, name, process, job, attempt)
    else:
        status = attempt({}, bool)
    job.follow_death()
    return status


def _find_inbox(call: Invocation) -> str | None:
    if folder := call.environ.get(inbox.VARIABLE):  # all that a container or a sandbox may be given
        return folder if os.path.isdir(folder) else None
    try:
        directory = enclosing_directory(call.settings, call.environ)
        control = control_directory(directory, call.environ) if directory else None
    except (OSError, UserError):
        return None
    return os.path.join(control, inbox.INBOX) if control else None


def _runners_name(environ: Mapping[str, str]) -> str:
    if test := environ.get("NEXTEST_TEST_NAME"):
        return f"{environ.get('NEXTEST_BINARY_ID', '')} {test}".strip()
    target, shard = environ.get("TEST_TARGET", ""), environ.get("TEST_SHARD_INDEX")
    return f"{target} (shard {shard})" if target and shard else target
