"""Reads of memory between ticks: their records, and the peak that each sample carries."""

from collections.abc import Callable

from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import MemoryReads
from ci_gpu.model.units import NS_PER_S


class Peaks:
    """A change is recorded at once. Reads that only repeat it share a record, which keeps files small."""

    def __init__(self, emit: Callable[[MemoryReads], None]) -> None:
        self._emit = emit
        self._used_bytes: dict[str, int] = {}
        self._repeats: dict[tuple[str, ...], MemoryReads] = {}  # by the devices that were read together
        self._highest_bytes: dict[str, int] = {}

    def add(self, reads: MemoryReads, *, has_new_processes: bool) -> None:
        time_ns, used_bytes, _, duration_ns = reads
        for uuid, used in used_bytes.items():
            if used >= self._highest_bytes.get(uuid, 0):
                self._highest_bytes[uuid] = used
        if has_new_processes or not used_bytes.items() <= self._used_bytes.items():
            self._used_bytes.update(used_bytes)
            self.flush()
            self._emit(reads)
            return
        if earlier := self._repeats.get(key := tuple(used_bytes)):
            repeats_ns = (*earlier.repeats_ns, time_ns)
            reads = MemoryReads(
                earlier.time_ns, used_bytes, repeats_ns, max(duration_ns, earlier.duration_ns)
            )
        self._repeats[key] = reads
        if time_ns - reads.time_ns >= 2 * NS_PER_S:  # at a long interval, no tick takes it along
            self._emit(self._repeats.pop(key))

    def flush(self) -> None:
        while self._repeats:
            self._emit(self._repeats.popitem()[1])

    def take_peak(self, reading: Reading) -> int | None:
        """For the device's reading at a tick, if memory was read since the last."""
        peak_bytes = self._highest_bytes.pop(reading.uuid, None)
        return None if peak_bytes is None else max(peak_bytes, reading.memory_used_bytes or 0)
