"""Notices that a job keeps writing, although its stacks stand still.

A loop that spends nearly all its time in one wait has the same stack at every look. If the loop writes, it
may be reporting its steps, or that it still waits. Nothing tells which, so such a job is not known to hang.
"""

from collections.abc import Mapping

from ci_gpu.sidecar.hangs.members import Member
from ci_gpu.sidecar.hangs.stack_reader import StackReader
from ci_gpu.system import procfs

_WAKE_UP_BYTES = 2  # a look sends up to two signals, and each writes a byte to an event loop's socket


class WriteWatch:
    """Follows what the job's processes write, to the log or to any file. It sends no signal."""

    def __init__(self, readers: Mapping[tuple[int, int], StackReader], memory_ns: int) -> None:
        self._readers = readers
        self._memory_ns = memory_ns  # for how long a write counts
        self._written_bytes: dict[tuple[int, int], int] = {}
        self._read_ns = 0
        self._written_ns: int | None = None

    def read(self, members: list[Member], now_ns: int, still_since_ns: int) -> None:
        """Reads the processes' counters. Whatever they wrote before `still_since_ns` does not count."""
        earlier = self._written_bytes if self._read_ns >= still_since_ns else {}
        self._read_ns = now_ns
        self._written_bytes = {}
        for member in members:
            written_bytes = self._count_bytes(member)
            if written_bytes is None:
                continue
            self._written_bytes[member.key] = written_bytes
            if written_bytes > earlier.get(member.key, written_bytes) + _WAKE_UP_BYTES:
                self._written_ns = now_ns

    def has_written_lately(self) -> bool:
        """Whether the job wrote shortly before the latest reading."""
        return self._written_ns is not None and self._read_ns - self._written_ns <= self._memory_ns

    def _count_bytes(self, member: Member) -> int | None:
        """What a process has written, without the heartbeat threads and monitors that go on in a hang."""
        pid = member.stat.pid
        if member.hooked or member.holds_device:
            path = f"/proc/{pid}/task/{pid}/io"
        elif member.is_below_python:
            path = f"/proc/{pid}/io"
        else:
            return None
        reader = self._readers.get(member.key)
        stack_bytes = reader.main_thread_bytes if reader else 0
        written_bytes = procfs.number(procfs.read_page(path), b"wchar:")
        if written_bytes is None or (reader and reader.main_thread_bytes != stack_bytes):
            return None
        return written_bytes - stack_bytes
