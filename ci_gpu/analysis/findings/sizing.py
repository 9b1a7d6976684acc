"""How much device the job needs."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, usable_bytes, uuids_of
from ci_gpu.analysis.findings.workers import enough_for_all_bytes, enough_for_one_bytes, workers_by_device
from ci_gpu.model.cards import NVIDIA_SIZES, Size
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_known, is_memory_known, ran_whole
from ci_gpu.report.names import count, quoted
from ci_gpu.report.types import DeviceReport, Report, TestReport
from ci_gpu.settings import thresholds

_CURES = {
    "jax": ("JAX", "set XLA_PYTHON_CLIENT_PREALLOCATE=false"),
    "tensorflow": ("TensorFlow", "set TF_FORCE_GPU_ALLOW_GROWTH=true"),
    "vllm": ("vLLM", "lower gpu_memory_utilization"),
}


def preallocated(evidence: Evidence) -> Found:
    """A device was filled in one step, in a job that has a framework which takes memory ahead."""
    reserved = [
        device
        for device in evidence.devices
        if _looks_reserved(device)
        and _CURES.keys() & device.reserving_frameworks
        and not evidence.is_filled_by_packing(device.memory_peak_bytes or 0, device.memory_peak_time_ns or 0)
    ]
    if reserved:
        first = reserved[0]
        uuids = uuids_of(reserved)
        level_bytes = first.memory_plateau_bytes or 0
        names, cures = zip(
            *(_CURES[name] for name in _CURES if name in first.reserving_frameworks), strict=True
        )
        yield (
            f"{evidence.name(uuids[0])} jumped to {format_size(level_bytes)}, "
            f"{level_bytes / (first.memory_total_bytes or 1):.0%} of its memory, and stayed there"
            f"{evidence.likewise(uuids)}, which looks like a reservation by {' or '.join(names)} "
            f"and not the need: to see what fits, {' or '.join(cures)}.",
            uuids,
        )


def _looks_reserved(device: DeviceReport) -> bool:
    level = device.memory_plateau_bytes
    peak = device.memory_peak_bytes
    total = device.memory_total_bytes
    if not (level and peak and total) or peak - level > total * thresholds.RESERVATION_DRIFT_SHARE:
        return False
    if (
        device.uncached
        and level - device.uncached.torch_reserved_bytes <= total * thresholds.RESERVATION_DRIFT_SHARE
    ):
        return False  # PyTorch reserves nothing ahead: a test did allocate that much
    return any(low <= level / total <= high for low, high in thresholds.RESERVATION_SHARES)


def fits_smaller(evidence: Evidence) -> Found:
    """All that the job held, its caches included, fits a smaller device with headroom."""
    report = evidence.report
    used = list(filter(shows_use, evidence.devices))
    if not used or not ran_whole(report) or not is_memory_known(report) or any(map(_hides_its_need, used)):
        return
    if any(d.spills_to_host or not d.memory_total_bytes for d in used) or _has_unknown_shares(report):
        return
    peak_bytes = max(map(_peak_bytes, used))
    held_bytes = max([peak_bytes, *map(enough_for_all_bytes, workers_by_device(report).values())])
    if held_bytes <= thresholds.MEMORY_NOISE_BYTES:  # less than any context takes, so the work was not seen
        return
    total_bytes = max(d.memory_total_bytes or 0 for d in used)
    least_bytes = held_bytes * (1 + thresholds.HEADROOM_SHARE)
    if any("jax" in device.reserving_frameworks for device in used):
        least_bytes /= thresholds.JAX_LIMIT_SHARE
    most_bytes = total_bytes * thresholds.SMALLER_SHARE
    fitting = [size for size in _sizes(evidence, used) if least_bytes <= size.usable_bytes <= most_bytes]
    if not fitting:
        return
    # Between equals, a slice of the card that the fleet already has.
    size = min(fitting, key=lambda each: (each.usable_bytes, each.slice_of is None))
    target = "that" if len(used) == 1 else f"{len(used)} of those"
    remark = ""
    if any(map(_others_bytes, used)):
        remark = ", which may include memory that was not the job's,"
    elif held_bytes > peak_bytes and any(test.overlapped for test in report.tests):
        remark = ", which its workers could reach together,"
    unconfirmed = ", once a complete and passing run confirms the peak" if report.state == "running" else ""
    yield (
        f"The peak of {format_size(held_bytes)} out of {format_size(total_bytes)}{remark} fits "
        f"{quoted(size.label)} ({format_size(size.usable_bytes)} usable) with at least "
        f"{thresholds.HEADROOM_SHARE:.0%} to spare: try the job on {target}{unconfirmed}."
        f"{_unmeasured(report)}",
        uuids_of(used),
    )


def _peak_bytes(device: DeviceReport) -> int:
    """The highest reading, or what the frameworks' counters show between two readings."""
    counted_bytes = 0
    if device.uncached:
        counted_bytes = max(device.uncached.least_bytes, device.uncached.torch_reserved_bytes)
    return max(device.memory_peak_bytes or 0, counted_bytes)


def _hides_its_need(device: DeviceReport) -> bool:
    """What a framework takes as a share of this device says nothing of another device."""
    return _looks_reserved(device) or "vllm" in device.reserving_frameworks


def _has_unknown_shares(report: Report) -> bool:
    """Whether a test ran beside others, and it is not known what its own process held."""
    return any(
        test.overlapped and test.memory_peak_bytes and test.memory_held_bytes is None for test in report.tests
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
    cards = [size for size in NVIDIA_SIZES if not size.slice_of]
    # Slices cannot talk to one another, as the devices of a job that uses several may need to.
    if len(used) > 1 and not all(d.parent_uuid for d in used):
        return cards
    return cards + [size for size in NVIDIA_SIZES if size.is_slice_of(used[0].name)]


def with_xdist_workers(report: Report) -> Report:
    """Adds how many workers fit on a device, if each holds as much as the fullest process did."""
    # Packed tests start from an emptied cache, so they do not show what a plain worker would hold.
    if report.is_packed or report.devices_outside_mask or not ran_whole(report):
        return report
    if any(test.memory_peak_bytes and test.memory_held_bytes is None for test in report.tests):
        return report  # a test whose share of a device is unknown may be heavier
    devices = {device.uuid: device for device in report.devices if shows_use(device)}
    rooms = []
    for uuid, workers in workers_by_device(report).items():
        # A test that no reading fell in may name no device.
        device = devices.get(uuid or "") if len(devices) > 1 else next(iter(devices.values()), None)
        room = _room(report, device, enough_for_one_bytes(workers)) if device else None
        if room is None:
            return report
        rooms.append(room)
    if not rooms:
        return report
    worker_count, advice = min(rooms)
    return report._replace(xdist_workers=worker_count, xdist_advice=advice)


def _room(report: Report, device: DeviceReport, held_bytes: int) -> tuple[int, str] | None:
    """How many workers that hold so much fit on the device, and a sentence that says so."""
    if thresholds.is_exclusive(device):
        return 1, "A device takes one process at a time, so it has room for 1 xdist worker (pytest -n 1)."
    room_bytes = usable_bytes(device)
    if not room_bytes or not is_known(device, "memory") or _hides_its_need(device):
        return None
    others_bytes = _others_bytes(device)
    if others_bytes and any(map(_is_read_from_whole_device, report.tests)):
        return None  # its figure may have a part of theirs in it
    fitting = int((room_bytes - others_bytes) / (held_bytes * (1 + thresholds.HEADROOM_SHARE)))
    workers = min(max(fitting, 1), thresholds.MAX_XDIST_WORKERS)
    beside = f", beside the {format_size(others_bytes)} that others held" if others_bytes else ""
    return workers, (
        f"At {format_size(held_bytes)} each, cache included, a device has room for "
        f"{count(workers, 'xdist worker')} (pytest -n {workers}){beside}.{_unmeasured(report)}"
    )


def _is_read_from_whole_device(test: TestReport) -> bool:
    return test.memory_basis == "device" and test.memory_need_basis == "sampled"
