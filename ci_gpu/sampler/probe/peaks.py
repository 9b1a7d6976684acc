"""Records the memory reads between ticks, and tracks the peak that each sample reports."""

from collections.abc import Callable, Mapping

from ci_gpu.devices.source import MetricValues
from ci_gpu.model.records import MemoryReads
from ci_gpu.model.units import NS_PER_S

_MAX_HOLD_NS = 2 * NS_PER_S  # Flush repeats after this long, in case the tick interval is longer.


class Peaks:
    """Turns memory reads into records, and tracks each device's peak since the last tick.

    A change is recorded immediately. Reads that repeat the same value share one record, to keep files small.
    """

    def __init__(self, emit: Callable[[MemoryReads], None]) -> None:
        self.has_reads = False  # Until it has, a tick can save the calls to `add_to` and `flush`.
        self._emit = emit
        self._recorded_bytes: dict[str, int] = {}  # by UUID
        self._held_repeats: dict[tuple[str, ...], MemoryReads] = {}  # by the UUIDs that were read together
        self._highest_bytes: dict[str, int] = {}  # by UUID

    def add(self, reads: MemoryReads, *, has_new_processes: bool) -> None:
        """Adds one read of some devices. With `has_new_processes`, even a repeat is recorded at once."""
        self.has_reads = True
        for uuid, used_bytes in reads.used_bytes.items():
            if used_bytes >= self._highest_bytes.get(uuid, 0):
                self._highest_bytes[uuid] = used_bytes
        is_repeat = reads.used_bytes.items() <= self._recorded_bytes.items()
        if is_repeat and not has_new_processes:
            self._hold_repeat(reads)
            return
        self._recorded_bytes.update(reads.used_bytes)
        self.flush()
        self._emit(reads)

    def flush(self) -> None:
        """Records the repeats that are being held."""
        while self._held_repeats:
            _, repeats = self._held_repeats.popitem()
            self._emit(repeats)

    def add_to(self, metrics: Mapping[str, MetricValues]) -> None:
        """Gives each device of a tick its peak since its last tick, if its memory was read in between."""
        for uuid in self._highest_bytes.keys() & metrics.keys():
            values = metrics[uuid]
            peak_bytes = self._highest_bytes.pop(uuid)
            used_bytes = values["memory_used_bytes"]
            values["memory_peak_bytes"] = peak_bytes if used_bytes is None else max(peak_bytes, used_bytes)

    def _hold_repeat(self, reads: MemoryReads) -> None:
        uuids = tuple(reads.used_bytes)
        merged = reads
        if earlier := self._held_repeats.get(uuids):
            repeats_ns = (*earlier.repeats_ns, reads.time_ns)
            longest_ns = max(reads.duration_ns, earlier.duration_ns)
            merged = MemoryReads(earlier.time_ns, reads.used_bytes, repeats_ns, longest_ns)
        self._held_repeats[uuids] = merged
        if reads.time_ns - merged.time_ns >= _MAX_HOLD_NS:
            self._emit(self._held_repeats.pop(uuids))
