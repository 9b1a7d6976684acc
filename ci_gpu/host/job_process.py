"""One of the job's processes, and what it has used since it was last read.

`smaps` is never read, since reading it can hang. So pages that a fork has copied on writing are not
counted, nor is shared memory that is each worker's own, and the figure can be too low.
"""

import math

from ci_gpu.model.units import KIB
from ci_gpu.system import procfs

_LEAST_CHANGE_PAGES = 256  # a smaller change of its memory is not worth a read
# Positions among the words of /proc/PID/io.
_READ_BYTES_WORD = 9
_WRITE_BYTES_WORD = 11


class InheritingCounter:
    """Follows a process's counter to which the kernel adds each child's total when it reaps that child.

    What was counted while the child lived is not counted again when it arrives in the parent.
    """

    __slots__ = ("_expected", "_is_overdue", "_value")

    def __init__(self) -> None:
        self._value = 0
        self._expected = 0  # counted already, and yet to arrive from children that have ended
        self._is_overdue = False  # the last read did not bring all of that

    def take_new(self, value: int) -> int:
        """Takes the counter's current value, and returns the part of its growth that is not yet counted."""
        growth = value - self._value
        self._value = value
        expected = self._expected
        if not expected:
            return growth
        # What never arrives, as when SIGCHLD is ignored, must not hide later work.
        self._expected = 0 if self._is_overdue else max(0, expected - growth)
        self._is_overdue = self._expected > 0
        return max(0, growth - expected)

    def expect(self, child: "InheritingCounter", more: int = 0) -> None:
        """Notes that a child has ended, so that its total, and `more`, will arrive in this counter."""
        self._expected += child._value + child._expected + more
        self._is_overdue = False


class JobProcess:
    """What is known of one process. Its CPU clock is read at each tick, and its files once it has run."""

    def __init__(self, stat: procfs.Stat) -> None:
        self.stat = stat
        self.own_cpu_ns = 0
        self.urgency = math.inf  # of reading its files; infinite if that cannot wait for a turn
        self.is_parent = False
        self.working_descendant: str | None = None  # the name of the one that was last seen at work...
        self.working_descendant_tick = 0  # ...at this tick
        self.reaped_ns = InheritingCounter()
        self.read_bytes = InheritingCounter()
        self.written_bytes = InheritingCounter()
        self.private_bytes = 0
        self.shared_bytes = 0
        self.network_namespace: int | None = None
        self._inherited_bytes: int | None = None  # what it shares with its parent since a fork
        self._pages_at_last_read = -_LEAST_CHANGE_PAGES

    def read_memory(self) -> None:
        """Updates `private_bytes` and `shared_bytes`. Mapped files are page cache, and are left out."""
        stat = self.stat
        if abs(stat.resident_pages - self._pages_at_last_read) < _LEAST_CHANGE_PAGES:
            return
        self._pages_at_last_read = stat.resident_pages
        status = procfs.read_page(f"/proc/{stat.pid}/status")
        self.private_bytes = _private_bytes(status)
        self.shared_bytes = _resident_bytes(status, b"RssShmem:")
        if not stat.is_bare_fork:
            return
        # A fork's pages are its parent's, so only what it gains counts as its own.
        if self._inherited_bytes is None:
            parent_bytes = _private_bytes(procfs.read_page(f"/proc/{stat.parent_pid}/status"))
            self._inherited_bytes = min(self.private_bytes, parent_bytes)
        self.private_bytes = max(0, self.private_bytes - self._inherited_bytes)

    def take_disk_bytes(self) -> tuple[int, int] | None:
        """Returns the bytes read and written since the last call, or None for another user's process."""
        words = procfs.read_page(f"/proc/{self.stat.pid}/io").split()
        if len(words) <= _WRITE_BYTES_WORD:
            return None
        read_bytes = self.read_bytes.take_new(int(words[_READ_BYTES_WORD]))
        written_bytes = self.written_bytes.take_new(int(words[_WRITE_BYTES_WORD]))
        return read_bytes, written_bytes

    def expect(self, child: "JobProcess") -> None:
        """Notes that a child has ended. Its counts will arrive in this process, if this one reaps it."""
        self.reaped_ns.expect(child.reaped_ns, child.own_cpu_ns)
        self.read_bytes.expect(child.read_bytes)
        self.written_bytes.expect(child.written_bytes)
        self.urgency = math.inf


def _private_bytes(status: bytes) -> int:
    key = b"RssAnon:" if b"RssAnon:" in status else b"VmRSS:"  # some kernels give only the total
    return _resident_bytes(status, key)


def _resident_bytes(status: bytes, key: bytes) -> int:
    """Returns a size from the text of /proc/PID/status. A process that has ended has none, and no memory."""
    size_kib = procfs.number(status, key)
    return 0 if size_kib is None else size_kib * KIB
