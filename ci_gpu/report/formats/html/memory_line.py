"""Works out a device's line of used memory, so that it reaches every peak that the page marks or names."""

from bisect import bisect_right
from collections.abc import Iterable, MutableSequence, Sequence
from itertools import compress, count
from operator import gt

from ci_gpu.report.series import Series
from ci_gpu.report.types import DeviceReport, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES


class MemoryLine:
    """The highest memory use during each of a device's samples.

    A hole shorter than `jitter_ns` is a late tick, and belongs to the sample before it.
    """

    def __init__(self, device: DeviceReport, jitter_ns: int) -> None:
        self._device = device
        self._series = Series() if device.series is None else device.series
        self._jitter_ns = jitter_ns
        self.used_bytes: MutableSequence[float] = self._series.column("memory_used_bytes")
        self._add_peaks_between_ticks()
        self._add_devices_peak()

    def add_peak(self, time_ns: int, size_bytes: int) -> None:
        """Raises the sample that covers the time. A time in a gap has no sample, and stays unknown."""
        index = self._index_at(time_ns)
        if index is not None:
            self.used_bytes[index] = max(self.used_bytes[index], size_bytes)

    def add_counted_peak(self, test: TestReport, size_bytes: int) -> None:
        """Adds a peak that a framework counted, at the test's middle, unless a reading has shown it."""
        if self._device.memory_peak_bytes is None:
            return
        size_bytes = min(size_bytes, self._device.memory_peak_bytes)
        starts_ns = self._series.starts_ns
        first = max(bisect_right(starts_ns, test.start_ns) - 1, 0)
        during_bytes = self.used_bytes[first : bisect_right(starts_ns, test.end_ns)]
        if size_bytes > max(during_bytes, default=0) + MEMORY_NOISE_BYTES:
            self.add_peak((test.start_ns + test.end_ns) // 2, size_bytes)

    def _index_at(self, time_ns: int) -> int | None:
        index = bisect_right(self._series.starts_ns, time_ns) - 1
        if index < 0:
            return None
        is_last = index == len(self.used_bytes) - 1  # the job's last read comes after its last tick
        return index if is_last or time_ns < self._series.ends_ns[index] + self._jitter_ns else None

    def _add_peaks_between_ticks(self) -> None:
        series = self._series
        peaks_bytes = series.column("memory_peak_bytes")
        for index in list(compress(count(), map(gt, peaks_bytes, self.used_bytes))):
            # A sample's peak was read before the sample's time, so it belongs to the previous sample, unless
            # a gap separates the two.
            follows_another = (
                index > 0 and series.starts_ns[index] - series.ends_ns[index - 1] < self._jitter_ns
            )
            target = index - 1 if follows_another else index
            self.used_bytes[target] = max(self.used_bytes[target], peaks_bytes[index])

    def _add_devices_peak(self) -> None:
        time_ns = self._device.memory_peak_time_ns
        size_bytes = self._device.memory_peak_bytes
        if time_ns is None or size_bytes is None:
            return
        # A peak that only a sample reports has that sample's time, and is already on the sample before.
        just_before = self._index_at(time_ns - 1)
        if just_before is None or self.used_bytes[just_before] < size_bytes:
            self.add_peak(time_ns, size_bytes)


def memory_lines(
    devices: Sequence[DeviceReport], tests: Iterable[TestReport], jitter_ns: int
) -> dict[str, MemoryLine]:
    """Each device's line, by UUID."""
    lines = {device.uuid: MemoryLine(device, jitter_ns) for device in devices}
    for test in tests:
        line = lines.get(test.uuid) if test.uuid else None
        if line is None:
            continue
        if test.memory_peak_bytes is not None and test.memory_peak_time_ns is not None:
            line.add_peak(test.memory_peak_time_ns, test.memory_peak_bytes)
        counted_bytes = _counted_bytes(test)
        if counted_bytes:
            line.add_counted_peak(test, counted_bytes)
    return lines


def _counted_bytes(test: TestReport) -> int | None:
    """The memory that the counters show the test to have had on its device.

    A failed test's need may include a request that was refused, so it proves nothing.
    """
    if test.outcome != "passed" or test.memory_need_basis == "sampled":
        return None
    if test.memory_needs_bytes and test.uuid:
        return test.memory_needs_bytes.get(test.uuid)
    return test.memory_need_bytes
