"""Findings about memory that ran short, or that someone did not give back."""

from ci_gpu.analysis import thresholds
from ci_gpu.analysis.findings.evidence import Evidence, Found, usable_bytes, uuids_of
from ci_gpu.analysis.names import count, quoted
from ci_gpu.analysis.report import DeviceReport, Leak, MemoryUse
from ci_gpu.units import format_size


def near_oom(evidence: Evidence) -> Found:
    tight = [d for d in evidence.devices if _free_share_at_peak(d) <= thresholds.NEAR_OOM_FREE_SHARE]
    tight = [device for device in tight if not evidence.is_filled_by_packing(*_live_peak(device))]
    if tight:
        tight.sort(key=_free_share_at_peak)
        worst, uuids = tight[0], uuids_of(tight)
        peak_bytes, time_ns = _live_peak(worst)
        during = evidence.during(time_ns, uuids[0], using_memory=True)
        yield (
            f"{evidence.name(uuids[0])} reached {format_size(peak_bytes)} of its "
            f"{format_size(worst.memory_total_bytes or 0)}{during}"
            f"{evidence.likewise(uuids)}, so a little more would run out of memory: "
            "shrink that work or use a larger device.",
            uuids,
        )


def _live_peak(device: DeviceReport) -> tuple[int, int]:
    """Its size and its time. A framework gives its cache back before it runs out."""
    if device.uncached:
        return device.uncached.least_bytes, device.uncached.time_ns
    return device.memory_peak_bytes or 0, device.memory_peak_time_ns or 0


def _free_share_at_peak(device: DeviceReport) -> float:
    usable, peak, total = usable_bytes(device), _live_peak(device)[0], device.memory_total_bytes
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
        uuids, worst = _fullest_first(dirty)
        yield (
            f"{format_size(worst.used_bytes)} of {evidence.name(uuids[0])} was taken before the job began"
            f"{_processes(evidence, worst)}{evidence.likewise(uuids)}: "
            "clean up after the previous job, or wait for the device with 'ci-gpu wait'.",
            uuids,
        )


def memory_left_behind(evidence: Evidence) -> Found:
    yield from _left_by_tests(evidence)
    left = {
        d.uuid: d.left_by_job
        for d in evidence.devices
        if d.left_by_job and d.left_by_job.used_bytes >= thresholds.LEFT_BEHIND_BYTES
    }
    if left:
        uuids, worst = _fullest_first(left)
        yield (
            f"The job ended with {format_size(worst.used_bytes)} more in use on {evidence.name(uuids[0])} "
            f"than it began with{_processes(evidence, worst)}{evidence.likewise(uuids)}: "
            "stop what it started, or the next job will find that memory taken.",
            uuids,
        )


def _left_by_tests(evidence: Evidence) -> Found:
    sampled = (Leak(t.id, t.uuid, t.memory_left_bytes) for t in evidence.report.tests if t.memory_left_bytes)
    leaks = [
        leak for leak in (*evidence.report.leaks, *sampled) if leak.size_bytes >= thresholds.LEFT_BEHIND_BYTES
    ]
    if leaks:
        worst, others = max(leaks, key=lambda leak: leak.size_bytes), len({leak.test for leak in leaks}) - 1
        more = f" ({count(others, 'other test')} left some too)" if others else ""
        yield (
            f"Test {quoted(worst.test)} ended holding {format_size(worst.size_bytes)} "
            f"that it did not start with{more}: free it in a teardown, so that later tests have it.",
            [leak.uuid for leak in leaks if leak.uuid],
        )


def _fullest_first(memory_uses: dict[str, MemoryUse]) -> tuple[list[str], MemoryUse]:
    uuids = sorted(memory_uses, key=lambda uuid: -memory_uses[uuid].used_bytes)
    return uuids, memory_uses[uuids[0]]


def _processes(evidence: Evidence, memory_use: MemoryUse) -> str:
    processes = sorted(memory_use.processes, key=lambda process: -(process.memory_bytes or 0))
    return f", held by {evidence.describe(processes, most=2)}" if processes else ""
