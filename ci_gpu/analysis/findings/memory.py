"""Findings about memory that ran short, or that was taken before the job."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

from ci_gpu.analysis.evidence import (
    Evidence,
    Statement,
    largest_first,
    moment,
    taken_before_job,
    usable_bytes,
)
from ci_gpu.model.units import format_size
from ci_gpu.report.types import DeviceReport, MemoryUse

_NEAR_OOM_FREE_SHARE = 0.05  # a device is nearly full if at most this share of its total is free


class DevicePeak(NamedTuple):
    """The most memory that a device had in use, and when."""

    device: DeviceReport
    size_bytes: int
    time_ns: int


def near_oom(evidence: Evidence) -> Iterator[Statement]:
    """A device had next to no memory free."""
    peaks = nearly_full(evidence)
    if not peaks:
        return
    device, size_bytes, time_ns = peaks[0]
    assert device.memory_total_bytes  # or it would not be known to be nearly full
    uuids = [peak.device.uuid for peak in peaks]
    during = evidence.during(time_ns, device.uuid, using_memory=True)
    message = (
        f"{evidence.name(device.uuid)} reached {format_size(size_bytes)} of its "
        f"{format_size(device.memory_total_bytes)}{during}{evidence.likewise(uuids)}, "
        "so a little more would run out of memory: shrink that work or use a larger device."
    )
    tests = evidence.tests_at(time_ns, device.uuid, using_memory=True)
    yield Statement(message, uuids, moment(time_ns), tests)


def nearly_full(evidence: Evidence) -> list[DevicePeak]:
    """The peaks of the devices that were nearly full, the fullest first.

    Devices that packed tests filled on purpose are excluded.
    """
    tight = []
    for device in evidence.devices:
        peak = live_peak(evidence, device)
        if peak is None:
            continue
        free_share = _free_share(evidence, peak)
        if free_share is None or free_share > _NEAR_OOM_FREE_SHARE:
            continue
        if not evidence.is_filled_by_packing(peak.size_bytes, peak.time_ns):
            tight.append((free_share, peak))
    return [peak for _, peak in sorted(tight, key=itemgetter(0))]


def nearly_full_bytes(device: DeviceReport) -> float | None:
    """The usage at which the device counts as nearly full, or None if its size is unknown."""
    room_bytes = usable_bytes(device)
    if not room_bytes or not device.memory_total_bytes:
        return None
    return room_bytes - device.memory_total_bytes * _NEAR_OOM_FREE_SHARE


def live_peak(evidence: Evidence, device: DeviceReport) -> DevicePeak | None:
    """The device's peak excluding the frameworks' caches, which are released before memory runs out.

    Without counters to show the caches, this is the highest reading.
    """
    uncached = evidence.observed_on(device).uncached
    if uncached:
        return DevicePeak(device, uncached.least_bytes, uncached.time_ns)
    return read_peak(device)


def read_peak(device: DeviceReport) -> DevicePeak | None:
    """The device's highest reading, caches included. None if it was never read."""
    if device.memory_peak_bytes is None or device.memory_peak_time_ns is None:
        return None
    return DevicePeak(device, device.memory_peak_bytes, device.memory_peak_time_ns)


def _free_share(evidence: Evidence, peak: DevicePeak) -> float | None:
    """The share of the device that was free at the peak, or None if that is unknown."""
    device = peak.device
    # Release 0.1.0 recorded only an APU's carve-out, which is nearly always full.
    if evidence.observed_on(device).spills_to_host and not device.inventory.get("unified_memory"):
        return None
    room_bytes = usable_bytes(device)
    if not room_bytes or not device.memory_total_bytes:
        return None
    return (room_bytes - peak.size_bytes) / device.memory_total_bytes


def dirty_start(evidence: Evidence) -> Iterator[Statement]:
    """Some of a device's memory was taken before the job began."""
    taken = {device.uuid: use for device in evidence.devices if (use := taken_before_job(device))}
    if not taken:
        return
    uuids = fullest_first(taken)
    worst = taken[uuids[0]]
    message = (
        f"{format_size(worst.used_bytes)} of {evidence.name(uuids[0])} was taken before the job began"
        f"{held_by(evidence, worst)}{evidence.likewise(uuids)}: "
        "clean up after the previous job, or wait for the device with 'ci-gpu wait'."
    )
    yield Statement(message, uuids, moment(0))


def fullest_first(memory_uses: Mapping[str, MemoryUse]) -> list[str]:
    """Sorts devices' UUIDs by used memory, the fullest first."""
    return sorted(memory_uses, key=lambda uuid: -memory_uses[uuid].used_bytes)


def held_by(evidence: Evidence, memory_use: MemoryUse) -> str:
    """A clause that names the largest holders of the memory. It is empty if none is known."""
    if not memory_use.processes:
        return ""
    return f", held by {evidence.describe(largest_first(memory_use.processes), most=2)}"
