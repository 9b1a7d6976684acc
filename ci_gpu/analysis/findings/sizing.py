"""How much device the job needs."""

from ci_gpu.analysis import thresholds
from ci_gpu.analysis.coverage import is_known, is_memory_known, ran_whole
from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, usable_bytes, uuids_of
from ci_gpu.analysis.names import count, quoted
from ci_gpu.analysis.report import DeviceReport, Report
from ci_gpu.analysis.sizes import NVIDIA_SIZES, Size
from ci_gpu.units import format_size


def preallocated(evidence: Evidence) -> Found:
    reserved = [
        device
        for device in evidence.devices
        if _looks_reserved(device)
        and not evidence.is_filled_by_packing(device.memory_peak_bytes or 0, device.memory_peak_time_ns or 0)
    ]
    if reserved:
        first, uuids = reserved[0], uuids_of(reserved)
        level_bytes = first.memory_plateau_bytes or 0
        yield (
            f"{evidence.name(uuids[0])} jumped to {format_size(level_bytes)}, "
            f"{level_bytes / (first.memory_total_bytes or 1):.0%} of its memory, and stayed there"
            f"{evidence.likewise(uuids)}, which looks like a framework's reservation and not the need: "
            "to see what fits, lower vLLM's gpu_memory_utilization, or turn off preallocation in JAX or "
            "TensorFlow.",
            uuids,
        )


def _looks_reserved(device: DeviceReport) -> bool:
    level, peak, total = device.memory_plateau_bytes, device.memory_peak_bytes, device.memory_total_bytes
    if not (level and peak and total) or peak - level > total * thresholds.RESERVATION_DRIFT_SHARE:
        return False
    if (
        device.uncached
        and level - device.uncached.torch_reserved_bytes <= total * thresholds.RESERVATION_DRIFT_SHARE
    ):
        return False  # PyTorch reserves nothing ahead: a test did allocate that much
    return any(low <= level / total <= high for low, high in thresholds.RESERVATION_SHARES)


def fits_smaller(evidence: Evidence) -> Found:
    report = evidence.report
    used = list(filter(shows_use, evidence.devices))
    if not used or not ran_whole(report) or not is_memory_known(report) or any(map(_looks_reserved, used)):
        return
    if any(d.spills_to_host or not d.memory_total_bytes for d in used):
        return
    peak_bytes = max(
        *(d.memory_peak_bytes or 0 for d in used),
        max((test.memory_held_bytes or 0 for test in report.tests), default=0),
    )
    if peak_bytes <= thresholds.MEMORY_NOISE_BYTES:  # less than any context takes, so the work was not seen
        return
    total_bytes = max(d.memory_total_bytes or 0 for d in used)
    least_bytes, most_bytes = (
        peak_bytes * (1 + thresholds.HEADROOM_SHARE),
        total_bytes * thresholds.SMALLER_SHARE,
    )
    fitting = [size for size in _sizes(evidence, used) if least_bytes <= size.usable_bytes <= most_bytes]
    if not fitting:
        return
    # Between equals, a slice of the card that the fleet already has.
    size = min(fitting, key=lambda s: (s.usable_bytes, not s.is_slice_of(used[0].name)))
    target = "that" if len(used) == 1 else f"{len(used)} of those"
    without_cache = ", without what frameworks had cached," if any(d.uncached for d in used) else ""
    unconfirmed = ", once a complete and passing run confirms the peak" if report.state == "running" else ""
    shared = ", which may include memory that was not the job's," if any(map(_others_bytes, used)) else ""
    yield (
        f"The peak of {format_size(peak_bytes)} out of {format_size(total_bytes)}"
        f"{shared or without_cache} fits "
        f"{quoted(size.label)} ({format_size(size.usable_bytes)} usable) with at least "
        f"{thresholds.HEADROOM_SHARE:.0%} to spare: try the job on {target}"
        f"{unconfirmed}."
        f"{_unmeasured(report)}",
        uuids_of(used),
    )


def _unmeasured(report: Report) -> str:
    """A sentence, to follow advice that such tests could overturn."""
    number = report.unmeasured_tests
    return f" The need of {count(number, 'test')} could not be measured." if number else ""


def _others_bytes(device: DeviceReport) -> int:
    """The most that is known to have been taken by others, before the job or beside it."""
    before_bytes = device.before_job.used_bytes if device.before_job else 0
    return max(
        before_bytes if before_bytes > thresholds.idle_use_bytes(device) else 0,
        sum(process.memory_bytes or 0 for process in device.foreign_processes),
    )


def _sizes(evidence: Evidence, used: list[DeviceReport]) -> list[Size]:
    if evidence.settings.sizes:
        return [Size(*size) for size in evidence.settings.sizes]
    if any(d.vendor not in ("nvidia", "simulated") for d in used):
        return []
    # Slices cannot talk to one another, as the devices of a job that uses several may need to.
    needs_cards = len(used) > 1 and not all(d.parent_uuid for d in used)
    return [size for size in NVIDIA_SIZES if not (needs_cards and size.slice_of)]


def with_xdist_workers(report: Report) -> Report:
    """How many of the heaviest test fit on its device at once."""
    heaviest = max(report.tests, key=lambda test: test.memory_need_bytes or 0, default=None)
    if not heaviest or not (need_bytes := heaviest.memory_need_bytes) or not ran_whole(report):
        return report
    if report.devices_outside_mask:
        return report
    device = next((d for d in report.devices if d.uuid == heaviest.fullest_uuid), None)
    if not device or any(t.memory_peak_bytes and t.memory_need_bytes is None for t in report.tests):
        return report  # a test whose share of a device is unknown may be heavier
    room_bytes = usable_bytes(device)
    if not room_bytes or not is_known(device, "memory") or not shows_use(device) or _looks_reserved(device):
        return report
    others_bytes = _others_bytes(device)
    if others_bytes and (heaviest.memory_basis, heaviest.memory_need_basis) == ("device", "sampled"):
        return report  # its figure may have a part of theirs in it
    beside = f", beside the {format_size(others_bytes)} that others held" if others_bytes else ""
    fitting = int((room_bytes - others_bytes) / (need_bytes * (1 + thresholds.HEADROOM_SHARE)))
    workers = min(max(fitting, 1), thresholds.MAX_XDIST_WORKERS)
    if report.is_packed:  # the advice would be to give up the workers that packing makes safe
        return report._replace(xdist_workers=workers)
    return report._replace(
        xdist_workers=workers,
        xdist_advice=f"At the heaviest test's {format_size(need_bytes)} each, a device has room for "
        f"{count(workers, 'xdist worker')} (pytest -n {workers}){beside}.{_unmeasured(report)}",
    )
