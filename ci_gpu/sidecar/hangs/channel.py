"""Sends a process the signals of `inprocess/stack_dump.py`, and reads the files in which it answers.

A real-time signal kills a process that has no handler, so this is the only module that sends one.
"""

import os
from contextlib import suppress
from pathlib import Path

from ci_gpu.inprocess.stack_dump import ANSWER_PREFIX, AT_ONCE, BETWEEN_BYTECODES, CANARY, answer_path
from ci_gpu.inprocess.stack_file import DESCRIPTORS, FILE_PREFIX
from ci_gpu.sidecar.hangs.threads import Thread, is_unchanged
from ci_gpu.system import procfs

_MAX_DUMP_BYTES = 1 << 22


class AnswerFile:
    """The file in the inbox that takes the answer to BETWEEN_BYTECODES. It exists while one is awaited."""

    def __init__(self, process: procfs.Stat, inbox: str) -> None:
        self._path = answer_path(inbox, procfs.identity(process))
        self.taken_bytes = 0

    def prepare(self) -> bool:
        """Makes the file, unless it is there. Returns whether the process can answer."""
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            return isinstance(error, FileExistsError)
        with suppress(OSError):
            os.fchmod(descriptor, 0o622)  # like the inbox's messages, for any user of a container
        os.close(descriptor)
        return True

    def peek(self) -> bytes:
        """Returns what the process has written."""
        try:  # A container's root may have put anything in the file's place.
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                return os.read(descriptor, min(os.fstat(descriptor).st_size, _MAX_DUMP_BYTES))
            finally:
                os.close(descriptor)
        except OSError:
            return b""

    def take(self) -> bytes:
        """Returns what the process has written, and removes the file."""
        text = self.peek()
        self.taken_bytes += len(text)
        with suppress(OSError):
            os.unlink(self._path)
        return text


def remove_answer_files(inbox: str) -> None:
    """Removes the files of the answers that are still awaited, since a late answer is not redacted."""
    with suppress(OSError):
        for path in Path(inbox).glob(f"{ANSWER_PREFIX}*"):
            path.unlink(missing_ok=True)


class HeldFile:
    """The file of `inprocess/stack_file.py`, which takes the answer to AT_ONCE. Most processes have none."""

    def __init__(self, process: procfs.Stat) -> None:
        self._pid = process.pid
        self.taken_bytes = 0
        # A child that C code has forked inherits its parent's file, so the name must have the process's pid.
        pid_in_own_namespace, _, _ = procfs.identity(process).partition(":")
        self._file_name = f"/{os.path.basename(FILE_PREFIX)}{pid_in_own_namespace}-"

    def exists(self) -> bool:
        """Whether the process holds the file now."""
        return self._find_file() is not None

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


class Channel:
    """The way to one process's stacks. Every use checks anew that the process is still prepared for it."""

    def __init__(self, process: procfs.Stat, inbox: str) -> None:
        self._pid = process.pid
        self._start_ticks = process.start_ticks
        self.answer = AnswerFile(process, inbox)
        self.held = HeldFile(process)

    def signal(self, thread: Thread, number: int) -> bool:
        """Sends a signal to one thread, if the process is sure to handle it. Returns whether it was sent."""
        has_file = self.held.exists() if number == AT_ONCE else self.answer.prepare()
        if not has_file or not procfs.shows_own_pid_namespace():
            return False
        process = procfs.running_stat(self._pid)
        if process is None or process.start_ticks != self._start_ticks:
            return False
        if not _handles(procfs.read_or_empty(self._pid, f"task/{thread.tid}/status"), number):
            return False
        # The thread was chosen for what it did a while ago. This check comes last, to keep that time short.
        if not is_unchanged(self._pid, thread):
            return False
        try:
            os.kill(thread.tid, number)  # given a thread's id, the kernel prefers that thread
        except OSError:
            return False
        return True


def _handles(status: bytes, number: int) -> bool:
    """Whether a thread's status shows ci-gpu's handler, and that the thread would take the signal now."""
    fields = dict(line.split(b":", 1) for line in status.splitlines() if b":" in line)
    try:
        caught = int(fields[b"SigCgt"], 16)
        blocked = int(fields[b"SigBlk"], 16)
        pending = int(fields[b"ShdPnd"], 16)
    except (KeyError, ValueError):
        return False
    # The kernel passes over a thread that has yet to take an earlier signal, and disturbs any other.
    if _has(blocked, number) or _has(pending, BETWEEN_BYTECODES) or _has(pending, AT_ONCE):
        return False
    return _has(caught, number) and not _has(caught, CANARY)


def _has(signals: int, number: int) -> bool:
    return bool(signals >> (number - 1) & 1)
