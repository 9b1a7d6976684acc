"""One of the job's processes, and what it has used since it was last read."""

import math

from ci_gpu.model.units import KIB
from ci_gpu.system import procfs

_MOVED_PAGES = 256


class Counter:
    """A count that also takes in each child's once that is reaped, though the child's was counted before."""

    __slots__ = ("_may_lapse", "_repeated", "_value")

    def __init__(self) -> None:
        self._value = self._repeated = 0
        self._may_lapse = False

    def take_new(self, value: int) -> int:
        new = value - self._value
        self._value = value
        if not self._repeated:
            return new
        # What never arrives, as when SIGCHLD is ignored, must not hide later work.
        repeated = self._repeated
        self._repeated = 0 if self._may_lapse else max(0, self._repeated - new)
        self._may_lapse = bool(self._repeated)
        return max(0, new - repeated)

    def expect(self, child: "Counter", more: int = 0) -> None:
        self._repeated += child._value + child._repeated + more
        self._may_lapse = False


class Member:
    """Its own CPU time is read at each tick. Its files are read only after it has run."""

    def __init__(self, stat: procfs.Stat) -> None:
        self.stat = stat
        self.own_ns = 0
        self.urgency = math.inf  # of reading its files
        self.is_parent = False
        self.reaped_name: str | None = None  # of the descendant that was last seen at work...
        self.named_at_tick = 0  # ...at this tick
        self.reaped_ns = Counter()
        self.read_bytes = Counter()
        self.written_bytes = Counter()
        self.private_bytes = self.shared_bytes = 0
        self.namespace: int | None = None  # of its network
        self._inherited_bytes: int | None = None
        self._resident_pages = -_MOVED_PAGES

    def read_memory(self) -> None:
        """Without mapped files, which are page cache. A fork's pages are its parent's until it has more."""
        stat = self.stat
        if abs(stat.resident_pages - self._resident_pages) < _MOVED_PAGES:
            return
        self._resident_pages = stat.resident_pages
        status = procfs.read_page(f"/proc/{stat.pid}/status")
        self.private_bytes = _private_bytes(status)
        if stat.is_bare_fork:
            if self._inherited_bytes is None:
                parents_bytes = _private_bytes(procfs.read_page(f"/proc/{stat.parent_pid}/status"))
                self._inherited_bytes = min(self.private_bytes, parents_bytes)
            self.private_bytes = max(0, self.private_bytes - self._inherited_bytes)
        self.shared_bytes = (procfs.number(status, b"RssShmem:") or 0) * KIB

    def take_disk_bytes(self) -> tuple[int, int] | None:
        """Read and written, or None for another user's process."""
        words = procfs.read_page(f"/proc/{self.stat.pid}/io").split()
        if len(words) < 12:
            return None
        return self.read_bytes.take_new(int(words[9])), self.written_bytes.take_new(int(words[11]))

    def expect(self, child: "Member") -> None:
        """The child has ended, and its counts come to this process if it was this one that reaped it."""
        self.reaped_ns.expect(child.reaped_ns, child.own_ns)
        self.read_bytes.expect(child.read_bytes)
        self.written_bytes.expect(child.written_bytes)
        self.urgency = math.inf


def _private_bytes(status: bytes) -> int:
    return (procfs.number(status, b"RssAnon:" if b"RssAnon:" in status else b"VmRSS:") or 0) * KIB
