"""Finds the scripts above a process that is failing, and asks whether a shell or make goes past it.

The process itself must ask, since a script that fails with it is gone a moment later. Only the answer is
recorded, and never a script or a command line.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterator, NamedTuple

from . import makefile, shell_script
from .constants import INBOX_VARIABLE, TEST_PROCESS_VARIABLE
from .mailbox import read_bytes

_MAX_ANCESTORS = 32


class _Call(NamedTuple):
    """A process of the job, and its child that is this process or an ancestor of it."""

    pid: int
    child_pid: int


def is_ignored_by_script() -> bool:
    """Whether a shell script or a makefile of the job is seen to discard this process's failure."""
    with suppress(Exception):
        return any(map(_goes_past_child, _calls()))
    return False


def pids_under_python() -> list[int]:
    """Those among this process and its ancestors whose parent is a Python program of the job."""
    pids = []
    with suppress(Exception):
        for call in _calls():
            is_python = os.path.basename(os.readlink(f"/proc/{call.pid}/exe")).startswith(("python", "pypy"))
            is_of_job = _is_test_process(call.pid) or _has_hook(call.pid)
            if is_python and is_of_job and not _is_ci_gpu(_argv(call.pid)):
                pids.append(call.child_pid)
    return pids


def _is_ci_gpu(argv: list[str]) -> bool:
    """Whether a command line is one of ci-gpu's, perhaps after an interpreter and its options."""
    return any(os.path.basename(word) in ("ci-gpu", "ci_gpu") for word in argv[:4])


def _calls() -> Iterator[_Call]:
    """Yields the calls that have led to this process, up to its test or to the start of the job."""
    call = _Call(os.getppid(), os.getpid())
    for _ in range(_MAX_ANCESTORS):
        if call.pid == 0:
            return
        yield call
        # The first process without the hook's variables has turned the hook on, so the job begins there.
        if _is_test_process(call.pid) or not _has_hook(call.pid):
            return
        parent_pid = int(read_bytes(f"/proc/{call.pid}/stat").rpartition(b") ")[2].split()[1])
        call = _Call(parent_pid, call.pid)


def _is_test_process(pid: int) -> bool:
    return str(pid) == os.environ.get(TEST_PROCESS_VARIABLE, "").partition(":")[0]


def _argv(pid: int) -> list[str]:
    return os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")[:-1]


def _has_hook(pid: int) -> bool:
    return _variable(pid, INBOX_VARIABLE) is not None


def _variable(pid: int, name: str) -> str | None:
    """A variable that a process was started with."""
    try:
        variables = os.fsdecode(b"\0" + read_bytes(f"/proc/{pid}/environ"))
    except OSError:  # another user's process, such as `sudo`
        return None
    _, found, rest = variables.partition(f"\0{name}=")
    return rest.partition("\0")[0] if found else None


def _goes_past_child(call: _Call) -> bool:
    argv = _argv(call.pid)
    child_argv = _argv(call.child_pid)
    if not argv or argv == child_argv:  # a subshell
        return False
    if os.path.basename(argv[0]) in ("make", "gmake"):
        text = makefile.read_makefiles(f"/proc/{call.pid}/cwd", argv)
        return makefile.goes_past(text, _variable(call.child_pid, "MAKEFLAGS") or "", child_argv)
    shell = shell_script.shell_call(argv)
    if shell is None:
        return False
    script = shell.operand if shell.is_inline else _open_script(call.pid, shell.operand)
    return shell_script.goes_past(script, shell.options, child_argv)


def _open_script(pid: int, path: str) -> str:
    """The text of the script that a shell has open, whatever its directory is by now. Empty if unknown."""
    folder = f"/proc/{pid}/fd"
    for descriptor in os.listdir(folder):
        link = f"{folder}/{descriptor}"
        if not os.path.isfile(link) or os.path.getsize(link) > shell_script.MAX_SCRIPT_BYTES:
            continue
        real_path = os.path.realpath(os.path.join(f"/proc/{pid}/cwd", path))
        if os.path.basename(os.readlink(link)) in map(os.path.basename, (path, real_path)):
            return os.fsdecode(read_bytes(link))
    return ""
