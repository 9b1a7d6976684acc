"""Tells the devices on which a test itself allocated from those that only hold its fixtures."""

from collections.abc import Sequence

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.estimate import MemoryEstimate
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES


def own_uuids(estimates: Sequence[MemoryEstimate], readings: DriverReadings) -> tuple[str, ...]:
    """The devices on which the test allocated, the one with the most first. Empty if none is known."""
    sizes_bytes = {device.uuid: _allocated_bytes(device, readings) for device in estimates if device.uuid}
    most_first = sorted(sizes_bytes, key=sizes_bytes.__getitem__, reverse=True)
    if not any(sizes_bytes.values()):
        return ()
    others = [uuid for uuid in most_first[1:] if sizes_bytes[uuid] > MEMORY_NOISE_BYTES]
    return (most_first[0], *others)


def _allocated_bytes(device: MemoryEstimate, readings: DriverReadings) -> int:
    """What the counters say that the test allocated on a device, or else by how much the device filled."""
    counted_bytes = lower_bound(device.kept_bytes)
    if device.own_bytes is not None:
        return counted_bytes + device.own_bytes
    if device.uuid not in readings.peaks:
        return counted_bytes
    peaks = readings.peaks[device.uuid]
    first_bytes = peaks.first_view.used_bytes
    before_bytes = readings.before.used_bytes.get(device.uuid, first_bytes)
    growth_bytes = peaks.fullest_bytes - min(before_bytes, first_bytes)
    return max(counted_bytes, growth_bytes) if growth_bytes > MEMORY_NOISE_BYTES else counted_bytes
