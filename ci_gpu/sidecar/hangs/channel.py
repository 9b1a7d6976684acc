"""Sends a process the signals of `inprocess/stack_dump.py`, and reads the file in which it answers.

A real-time signal kills a process that has no handler, so this is the only module that sends one.
"""

import os

from ci_gpu.inprocess.stack_dump import CANARY, DESCRIPTORS, FILE_PREFIX
from ci_gpu.system import procfs

_MAX_DUMP_BYTES = 1 << 22


class Channel:
    """The way to one process's stacks. Every use checks anew that the process is still prepared for it."""

    def __init__(self, process: procfs.Stat) -> None:
        self._pid = process.pid
        self._start_ticks = process.start_ticks
        self.taken_bytes = 0
        # A child that C code has forked inherits its parent's file, so the name must have the process's pid.
        pid_in_own_namespace, _, _ = procfs.identity(process).partition(":")
        self._file_name = f"/{os.path.basename(FILE_PREFIX)}{pid_in_own_namespace}-"

    def signal(self, tid: int, number: int) -> bool:
        """Sends a signal to one thread, if the process is sure to handle it. Returns whether it was sent."""
        if not procfs.shows_own_pid_namespace() or self._find_file() is None:
            return False
        process = procfs.running_stat(self._pid)
        if process is None or process.start_ticks != self._start_ticks:
            return False
        if not _handles(procfs.read_or_empty(self._pid, f"task/{tid}/status"), number):
            return False
        try:
            os.kill(tid, number)  # given a thread's id, the kernel prefers that thread
        except OSError:
            return False
        return True

    def peek(self) -> bytes:
        """Returns what the process has written."""
        return self._read(empties=False)

    def take(self) -> bytes:
        """Returns what the process has written, and empties the file."""
        return self._read(empties=True)

    def _read(self, *, empties: bool) -> bytes:
        path = self._find_file()
        if path is None:
            return b""
        try:
            # Pin the file without opening it, since the job may put another in its place at any moment.
            pinned = os.open(path, os.O_PATH)
            try:
                return self._read_pinned(f"/proc/self/fd/{pinned}", empties=empties)
            finally:
                os.close(pinned)
        except OSError:
            return b""

    def _read_pinned(self, path: str, *, empties: bool) -> bytes:
        if self._file_name not in os.readlink(path):
            return b""
        with open(path, "r+b") as file:
            text = file.read(min(os.fstat(file.fileno()).st_size, _MAX_DUMP_BYTES))
            if empties:
                file.truncate(0)
                self.taken_bytes += len(text)
        return text

    def _find_file(self) -> str | None:
        """The path to the process's file for stacks. None if that has been closed or replaced."""
        for descriptor in DESCRIPTORS:
            path = f"/proc/{self._pid}/fd/{descriptor}"
            try:
                if self._file_name in os.readlink(path):
                    return path
            except OSError:
                continue
        return None


def _handles(status: bytes, number: int) -> bool:
    """Whether a thread's status shows ci-gpu's handler, and that the signal would be taken at once."""
    fields = dict(line.split(b":", 1) for line in status.splitlines() if b":" in line)
    try:
        caught = int(fields[b"SigCgt"], 16)
        held_back = int(fields[b"SigBlk"], 16) | int(fields[b"ShdPnd"], 16)
        state = fields[b"State"].split()[0]
    except (KeyError, IndexError, ValueError):
        return False
    if state not in (b"R", b"S") or _has(held_back, number):
        return False
    return _has(caught, number) and not _has(caught, CANARY)


def _has(signals: int, number: int) -> bool:
    return bool(signals >> (number - 1) & 1)
