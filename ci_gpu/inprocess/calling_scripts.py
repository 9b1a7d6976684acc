"""Finds the shell scripts above a process that is failing, and asks whether any goes past it.

The process itself must ask, since a script that fails with it is gone a moment later. Only the answer is
recorded, and never a script or a command line.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .constants import INBOX_VARIABLE, TEST_PROCESS_VARIABLE
from .mailbox import read_bytes
from .shell_script import goes_past

_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_MAX_ANCESTORS = 32
_MAX_SCRIPT_BYTES = 256 << 10


def is_ignored_by_script() -> bool:
    """Whether a shell script of the job is seen to discard this process's failure."""
    with suppress(Exception):
        return _any_script_goes_past()
    return False


def _any_script_goes_past() -> bool:
    test_pid = os.environ.get(TEST_PROCESS_VARIABLE, "").partition(":")[0]
    child_argv = _argv(os.getpid())
    pid = os.getppid()
    for _ in range(_MAX_ANCESTORS):
        if pid == 0 or str(pid) == test_pid:
            break
        argv = _argv(pid)
        is_same_shell = argv == child_argv  # a subshell
        if _is_shell(argv) and not is_same_shell and _goes_past_child(pid, argv, child_argv):
            return True
        # The first process without the hook's variables has turned the hook on, so the job begins there.
        if not _has_hook(pid):
            break
        child_argv = argv
        pid = int(read_bytes(f"/proc/{pid}/stat").rpartition(b") ")[2].split()[1])
    return False


def _argv(pid: int) -> list[str]:
    return os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")[:-1]


def _is_shell(argv: list[str]) -> bool:
    return bool(argv) and os.path.basename(argv[0]).lstrip("-") in _SHELLS


def _has_hook(pid: int) -> bool:
    try:
        return f"\0{INBOX_VARIABLE}=".encode() in b"\0" + read_bytes(f"/proc/{pid}/environ")
    except OSError:  # another user's process, such as `sudo`
        return False


def _goes_past_child(pid: int, argv: list[str], child_argv: list[str]) -> bool:
    options: list[str] = []
    for word in argv[1:]:
        is_value_of_option = bool(options) and options[-1][0] in "-+" and options[-1][-1] in "oO"
        if not word.startswith(("-", "+")) and not is_value_of_option:
            is_inline = any("c" in option for option in options if option[0] == "-" and option[:2] != "--")
            return goes_past(word if is_inline else _open_script(pid, word), options, child_argv)
        options.append(word)
    return False  # The shell reads its commands from a pipe or a terminal.


def _open_script(pid: int, path: str) -> str:
    """The text of the script that a shell has open, whatever its directory is by now. Empty if unknown."""
    folder = f"/proc/{pid}/fd"
    for descriptor in os.listdir(folder):
        link = f"{folder}/{descriptor}"
        if not os.path.isfile(link) or os.path.getsize(link) > _MAX_SCRIPT_BYTES:
            continue
        real_path = os.path.realpath(os.path.join(f"/proc/{pid}/cwd", path))
        if os.path.basename(os.readlink(link)) in map(os.path.basename, (path, real_path)):
            return os.fsdecode(read_bytes(link))
    return ""
