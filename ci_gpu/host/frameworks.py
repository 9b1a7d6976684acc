"""Detects which frameworks the job has loaded, whenever a device's memory suddenly becomes nearly full."""

import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import nlargest

from ci_gpu.host.job_process import JobProcess
from ci_gpu.model.metrics import Reading
from ci_gpu.system import procfs

# A jump is a rise by _JUMP_SHARE of a device's memory in one tick, to at least _FULL_SHARE. Both are below
# the thresholds of the `preallocated` finding, which uses the framework names.
_JUMP_SHARE = 0.3
_FULL_SHARE = 0.7
_MAX_PROCESSES = 32  # Only this many processes are scanned, largest first.
# A project's own folder may be called vllm, so only a library directly inside it counts.
_LIBRARIES = {
    "jax": re.compile(rb"/jaxlib/[^/\n]+\.so"),
    "tensorflow": re.compile(rb"/libtensorflow\w*\.so"),
    "torch": re.compile(rb"/libtorch\w*\.so"),
    "vllm": re.compile(rb"/vllm/[^/\n]+\.so"),
}


class LoadedFrameworks:
    """Scans the processes' memory maps for framework libraries after each jump in device memory.

    The scan runs on a separate thread, because a stuck process can block the read.
    """

    def __init__(self) -> None:
        self._used_bytes: dict[str, int] = {}  # by UUID, at the latest tick
        self._has_jumped = False
        self._reader: threading.Thread | None = None
        self._results: deque[tuple[str, ...]] = deque()

    def notice(self, readings: Iterable[Reading]) -> None:
        """Checks one tick's readings for a jump of memory."""
        for reading in readings:
            used_bytes = reading.memory_used_bytes
            earlier_bytes = self._used_bytes.get(reading.uuid)
            if used_bytes is None or used_bytes == earlier_bytes:
                continue
            self._used_bytes[reading.uuid] = used_bytes
            total_bytes = reading.memory_total_bytes
            if earlier_bytes is None or not total_bytes:
                continue
            is_full = used_bytes >= _FULL_SHARE * total_bytes
            if is_full and used_bytes - earlier_bytes >= _JUMP_SHARE * total_bytes:
                self._has_jumped = True

    def scan(self, processes: Iterable[JobProcess]) -> None:
        """Starts a scan, if memory has jumped and no earlier scan is still running."""
        if not self._has_jumped:
            return
        if self._reader and self._reader.is_alive():
            return
        self._has_jumped = False
        largest = nlargest(_MAX_PROCESSES, processes, key=lambda process: process.stat.resident_pages)
        pids = [process.stat.pid for process in largest]
        self._reader = threading.Thread(target=self._read_maps, args=(pids,), daemon=True)
        self._reader.start()

    def take_names(self) -> tuple[str, ...]:
        """Returns the frameworks that a finished scan found. Each scan's result is returned once."""
        return self._results.popleft() if self._results else ()

    def _read_maps(self, pids: Sequence[int]) -> None:
        names: set[str] = set()
        for pid in pids:
            names |= frameworks_in(procfs.read_or_empty(pid, "maps"))
        self._results.append(tuple(sorted(names)))


def frameworks_in(memory_map: bytes) -> set[str]:
    """Returns the frameworks whose libraries are in the text of a /proc/PID/maps."""
    return {name for name, library in _LIBRARIES.items() if library.search(memory_map)}
