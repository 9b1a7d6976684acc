"""Findings about memory that ran short, or that was taken before the job."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, usable_bytes, uuids_of
from ci_gpu.model.units import format_size
from ci_gpu.report.types import DeviceReport, MemoryUse
from ci_gpu.settings import thresholds


def near_oom(evidence: Evidence) -> Found:
    if tight := nearly_full(evidence):
        worst = tight[0]
        uuids = uuids_of(tight)
        peak_bytes, time_ns = live_peak(worst)
        during = evidence.during(time_ns, uuids[0], using_memory=True)
        yield (
            f"{evidence.name(uuids[0])} reached {format_size(peak_bytes)} of its "
            f"{format_size(worst.memory_total_bytes or 0)}{during}"
            f"{evidence.likewise(uuids)}, so a little more would run out of memory: "
            "shrink that work or use a larger device.",
            uuids,
        )


def nearly_full(evidence: Evidence) -> list[DeviceReport]:
    """The devices that had next to nothing free, the fullest first. Packed tests fill one on purpose."""
    tight = [d for d in evidence.devices if _free_share_at_peak(d) <= thresholds.NEAR_OOM_FREE_SHARE]
    tight = [device for device in tight if not evidence.is_filled_by_packing(*live_peak(device))]
    return sorted(tight, key=_free_share_at_peak)


def live_peak(device: DeviceReport) -> tuple[int, int]:
    """Its size and its time. A framework gives its cache back before it runs out."""
    if device.uncached:
        return device.uncached.least_bytes, device.uncached.time_ns
    return device.memory_peak_bytes or 0, device.memory_peak_time_ns or 0


def _free_share_at_peak(device: DeviceReport) -> float:
    usable = usable_bytes(device)
    peak = live_peak(device)[0]
    total = device.memory_total_bytes
    # Release 0.1.0 recorded only an APU's carve-out, which is nearly always full.
    is_carve_out = device.spills_to_host and not device.inventory.get("unified_memory")
    return (usable - peak) / total if usable and peak and total and not is_carve_out else 1.0


def dirty_start(evidence: Evidence) -> Found:
    dirty = {
        d.uuid: d.before_job
        for d in evidence.devices
        if d.before_job and d.before_job.used_bytes > thresholds.idle_use_bytes(d)
    }
    if dirty:
        uuids, worst = fullest_first(dirty)
        yield (
            f"{format_size(worst.used_bytes)} of {evidence.name(uuids[0])} was taken before the job began"
            f"{held_by(evidence, worst)}{evidence.likewise(uuids)}: "
            "clean up after the previous job, or wait for the device with 'ci-gpu wait'.",
            uuids,
        )


def fullest_first(memory_uses: dict[str, MemoryUse]) -> tuple[list[str], MemoryUse]:
    """The devices' UUIDs in that order, and the use of the first."""
    uuids = sorted(memory_uses, key=lambda uuid: -memory_uses[uuid].used_bytes)
    return uuids, memory_uses[uuids[0]]


def held_by(evidence: Evidence, memory_use: MemoryUse) -> str:
    """A clause that names the largest holders, if any are known."""
    processes = sorted(memory_use.processes, key=lambda process: -(process.memory_bytes or 0))
    return f", held by {evidence.describe(processes, most=2)}" if processes else ""
