"""Finds the shell or program that invoked a command, skipping subshells and wrappers such as `timeout`."""

import os
from collections.abc import Iterator
from itertools import pairwise

from ci_gpu.system import procfs

_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")


def is_shell(pid: int) -> bool:
    """Whether the process runs one of the usual shells."""
    return procfs.program_name(pid) in _SHELLS


def is_subshell(process: procfs.Stat) -> bool:
    """Whether the process is a copy that a shell has made of itself, as for `( )` or `$( )`."""
    if not process.is_bare_fork:
        return False
    program = procfs.program_name(process.pid)
    return program in _SHELLS and procfs.program_name(process.parent_pid) == program


def is_wrapper(parent: procfs.Stat, child: procfs.Stat) -> bool:
    """Whether the parent only wraps the child, judging by their command lines ending in the same words."""
    last_words = _last_words(child.pid)
    if not last_words or is_shell(parent.pid):
        return False
    return _last_words(parent.pid) == last_words


def callers(pid: int) -> Iterator[procfs.Stat]:
    """Yields the wrappers and subshells above a process, nearest first, and finally the real caller."""
    for child, parent in pairwise(procfs.ancestry(pid)):
        yield parent
        if not is_subshell(parent) and not is_wrapper(parent, child):
            return


def _last_words(pid: int) -> list[bytes]:
    """Returns the last two words of a process's command line.

    Directories are stripped, because a program that was found on PATH may appear with its full path.
    """
    words = procfs.read_or_empty(pid, "cmdline").split(b"\0")[:-1]
    return [os.path.basename(word) for word in words[-2:]]
