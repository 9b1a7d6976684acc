"""Finds which frameworks the job's processes have loaded, when a device's memory jumps to most of it."""

import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import nlargest

from ci_gpu.host.member import Member
from ci_gpu.model.metrics import Reading
from ci_gpu.system import procfs

# Both are below the thresholds of the finding `preallocated`, which is what the names are for.
_JUMP_SHARE = 0.3
_FULL_SHARE = 0.7
_MOST_PROCESSES = 32  # the largest ones
# A project's own folder may be called vllm, so only a library directly inside it counts.
_LIBRARIES = {
    "jax": re.compile(rb"/jaxlib/[^/\n]+\.so"),
    "tensorflow": re.compile(rb"/libtensorflow\w*\.so"),
    "torch": re.compile(rb"/libtorch\w*\.so"),
    "vllm": re.compile(rb"/vllm/[^/\n]+\.so"),
}


class LoadedFrameworks:
    """Reads the processes' memory maps on a thread of its own, since a stuck process can block that."""

    def __init__(self) -> None:
        self._used_shares: dict[str, float] = {}  # by UUID, at the latest tick
        self._has_jumped = False
        self._reader: threading.Thread | None = None
        self._answers: deque[tuple[str, ...]] = deque()

    def notice(self, readings: Iterable[Reading]) -> None:
        """Takes one tick's readings."""
        for reading in readings:
            if reading.memory_used_bytes is None or not reading.memory_total_bytes:
                continue
            share = reading.memory_used_bytes / reading.memory_total_bytes
            rise = share - self._used_shares.get(reading.uuid, share)
            self._has_jumped |= share >= _FULL_SHARE and rise >= _JUMP_SHARE
            self._used_shares[reading.uuid] = share

    def look(self, members: Iterable[Member]) -> None:
        """Starts to read, if memory has jumped and no earlier read is still going on."""
        if not self._has_jumped or (self._reader and self._reader.is_alive()):
            return
        self._has_jumped = False
        largest = nlargest(_MOST_PROCESSES, members, key=lambda member: member.stat.resident_pages)
        pids = [member.stat.pid for member in largest]
        self._reader = threading.Thread(target=self._read, args=(pids,), daemon=True)
        self._reader.start()

    def take_names(self) -> tuple[str, ...]:
        """The names that one read has found. Each read's are given once."""
        return self._answers.popleft() if self._answers else ()

    def _read(self, pids: Sequence[int]) -> None:
        names: set[str] = set()
        for pid in pids:
            names |= frameworks_in(procfs.read(pid, "maps") or b"")
        self._answers.append(tuple(sorted(names)))


def frameworks_in(memory_map: bytes) -> set[str]:
    """The frameworks whose libraries are in the text of a /proc/PID/maps."""
    return {name for name, library in _LIBRARIES.items() if library.search(memory_map)}
