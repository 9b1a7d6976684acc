"""Tracks one of the job's processes, and what it has used since it was last read.

`smaps` is never read, because reading it can hang. The memory total is therefore a lower bound: it misses
pages that a fork has copied on write, and shared memory that only one worker maps.
"""

import math

from ci_gpu.host.open_files import OpenFiles
from ci_gpu.model.units import KIB
from ci_gpu.system import procfs

_LEAST_CHANGE_PAGES = 256  # Memory is reread only after the resident size changes by this much.
# Positions among the words of /proc/PID/io.
_READ_BYTES_WORD = 9
_WRITE_BYTES_WORD = 11
_USED_STAT_FIELDS = 22  # those after the name, up to the resident size


class InheritingCounter:
    """Tracks a per-process counter that also receives each child's total when the child is reaped.

    Usage that was counted while the child was alive is not counted again when it reaches the parent.
    """

    __slots__ = ("_expected", "_is_overdue", "_value")

    def __init__(self) -> None:
        self._value = 0
        # Usage of exited children that is counted already, but has not reached this counter.
        self._expected = 0
        self._is_overdue = False  # Whether some of `_expected` was still missing at the last read.

    @property
    def is_settled(self) -> bool:
        """Whether no exited child's usage is still to arrive."""
        return not self._expected

    def take_new(self, value: int) -> int:
        """Given the counter's current value, returns the part of its growth that is not yet counted."""
        growth = value - self._value
        self._value = value
        expected = self._expected
        if not expected:
            return growth
        # Stop expecting an amount after two reads. It may never arrive, as when SIGCHLD is ignored, and must
        # not hide later work.
        self._expected = 0 if self._is_overdue else max(0, expected - growth)
        self._is_overdue = self._expected > 0
        return max(0, growth - expected)

    def expect(self, child: "InheritingCounter", more: int = 0) -> None:
        """Notes that a child has exited, so its total plus `more` will be added to this counter."""
        self._expected += child._value + child._expected + more
        self._is_overdue = False


class JobProcess:
    """The tracked state of one process.

    Its CPU clock is read at every tick, and its /proc files only after it has used CPU time.
    """

    def __init__(self, stat: procfs.Stat) -> None:
        self.stat = stat
        self.cpu_clock = procfs.cpu_clock(stat.pid)
        self.own_cpu_ns = 0
        self.urgency = math.inf  # The priority of reading its /proc files. Infinity means at the next tick.
        self.is_parent = False
        self.only_polls = False  # whether it used next to no CPU time when it last ran
        # The name of the descendant that was last seen busy, and the tick at which it was seen.
        self.working_descendant: str | None = None
        self.working_descendant_tick = 0
        self.reaped_ns = InheritingCounter()
        self.read_bytes = InheritingCounter()
        self.written_bytes = InheritingCounter()
        self.private_bytes = 0
        self.shared_bytes = 0
        self.network_namespace: int | None = None
        # The memory that it has shared with its parent since the fork.
        self._inherited_bytes: int | None = None
        self._pages_at_last_read = -_LEAST_CHANGE_PAGES
        self._stat_path = f"/proc/{stat.pid}/stat"
        self._io_path = f"/proc/{stat.pid}/io"
        self._stat_text = b""
        self._io_text = b""
        # The start of `stat` and the end of `io`, which hold all that is used. None if they must be parsed.
        self.known_texts: tuple[bytes, bytes] | None = None

    def is_unchanged(self, files: OpenFiles) -> bool:
        """Whether its files still have the `known_texts`, as is usual for a process that only polls.

        That saves parsing them, and everything that follows from a change.
        """
        if self.known_texts is None or not self.only_polls:
            return False
        stat_start, io_end = self.known_texts
        if not files.read_page(self._stat_path).startswith(stat_start):
            return False
        return files.read_page(self._io_path).endswith(io_end)

    def remember_texts(self) -> None:
        """Sets `known_texts` from the latest reads, unless one failed or a counter needs another."""
        counters = (self.reaped_ns, self.read_bytes, self.written_bytes)
        if not all(counter.is_settled for counter in counters):
            return
        _, _, after_name = self._stat_text.rpartition(b") ")
        unused_fields = after_name.split(None, _USED_STAT_FIELDS)[_USED_STAT_FIELDS:]
        _, key, counts = self._io_text.partition(b"read_bytes:")
        if unused_fields and key:
            self.known_texts = (self._stat_text.removesuffix(unused_fields[0]), key + counts)

    def read_stat(self, files: OpenFiles) -> None:
        """Updates `stat`, unless the process has gone."""
        self._stat_text = files.read_page(self._stat_path)
        self.stat = procfs.parse_stat(self.stat.pid, self._stat_text) or self.stat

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
        # A fork starts out sharing its parent's pages, so count only its growth.
        if self._inherited_bytes is None:
            parent_bytes = _private_bytes(procfs.read_page(f"/proc/{stat.parent_pid}/status"))
            self._inherited_bytes = min(self.private_bytes, parent_bytes)
        self.private_bytes = max(0, self.private_bytes - self._inherited_bytes)

    def take_disk_bytes(self, files: OpenFiles) -> tuple[int, int] | None:
        """Returns the bytes read and written since the last call, or None for another user's process."""
        self._io_text = files.read_page(self._io_path)
        words = self._io_text.split()
        if len(words) <= _WRITE_BYTES_WORD:
            return None
        read_bytes = self.read_bytes.take_new(int(words[_READ_BYTES_WORD]))
        written_bytes = self.written_bytes.take_new(int(words[_WRITE_BYTES_WORD]))
        return read_bytes, written_bytes

    def expect(self, child: "JobProcess") -> None:
        """Notes that a child has exited. If this process reaps it, the child's counts will appear here."""
        self.reaped_ns.expect(child.reaped_ns, child.own_cpu_ns)
        self.read_bytes.expect(child.read_bytes)
        self.written_bytes.expect(child.written_bytes)
        self.urgency = math.inf
        self.known_texts = None


def _private_bytes(status: bytes) -> int:
    key = b"RssAnon:" if b"RssAnon:" in status else b"VmRSS:"  # some kernels give only the total
    return _resident_bytes(status, key)


def _resident_bytes(status: bytes, key: bytes) -> int:
    """Returns a size from the text of /proc/PID/status, or 0 if it is missing, as for an exited process."""
    size_kib = procfs.number(status, key)
    return 0 if size_kib is None else size_kib * KIB
