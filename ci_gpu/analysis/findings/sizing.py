"""Findings about how large a device the job needs."""

from collections.abc import Iterator, Sequence

from ci_gpu.analysis.evidence import (
    Evidence,
    Statement,
    moment,
    shows_use,
    taken_before_job,
    uuids_of,
)
from ci_gpu.analysis.figures import exceeds
from ci_gpu.analysis.findings.memory import live_peak, read_peak
from ci_gpu.analysis.findings.workers import enough_for_all_bytes, workers_by_device
from ci_gpu.model.cards import NVIDIA_SIZES, Size
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, quoted
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_memory_known, ran_whole
from ci_gpu.report.types import DeviceReport, Stretch, TestReport
from ci_gpu.settings.thresholds import (
    HEADROOM_SHARE,
    MEMORY_NOISE_BYTES,
    RESERVATION_DRIFT_SHARE,
)

# The ranges of a device's share that frameworks preallocate by default: the first for JAX, and the second for
# vLLM and TensorFlow.
_RESERVATION_SHARES = ((0.74, 0.78), (0.88, 1.0))
_JAX_LIMIT_SHARE = 0.75  # JAX uses at most this share of a device, even when it does not preallocate
_SMALLER_SHARE = 0.9  # a size above this share of the current device is not worth moving to

# For each preallocating framework: its display name, and how to make it allocate only what it needs.
_CURES = {
    "jax": ("JAX", "set XLA_PYTHON_CLIENT_PREALLOCATE=false"),
    "tensorflow": ("TensorFlow", "set TF_FORCE_GPU_ALLOW_GROWTH=true"),
    "vllm": ("vLLM", "lower gpu_memory_utilization"),
}


def preallocated(evidence: Evidence) -> Iterator[Statement]:
    """A device was filled in one step, in a job that uses a framework which preallocates memory."""
    reserved = [device for device in evidence.devices if _is_preallocated(evidence, device)]
    if not reserved:
        return
    first = reserved[0]
    observed = evidence.observed_on(first)
    level_bytes = observed.memory_plateau_bytes
    assert level_bytes is not None
    assert first.memory_total_bytes
    frameworks = [framework for framework in _CURES if framework in observed.reserving_frameworks]
    names, cures = zip(*(_CURES[framework] for framework in frameworks), strict=True)
    uuids = uuids_of(reserved)
    message = (
        f"{evidence.name(first.uuid)} jumped to {format_size(level_bytes)}, "
        f"{level_bytes / first.memory_total_bytes:.0%} of its memory, and stayed there"
        f"{evidence.likewise(uuids)}, which looks like a reservation by {' or '.join(names)} "
        f"and not the need: to see what fits, {' or '.join(cures)}."
    )
    yield Statement(message, uuids, _moment_of_peak(evidence, first))


def _is_preallocated(evidence: Evidence, device: DeviceReport) -> bool:
    if _CURES.keys().isdisjoint(evidence.observed_on(device).reserving_frameworks):
        return False
    peak = read_peak(device)
    if peak is None or not _looks_reserved(evidence, device):
        return False
    return not evidence.is_filled_by_packing(peak.size_bytes, peak.time_ns)


def _looks_reserved(evidence: Evidence, device: DeviceReport) -> bool:
    """Whether the device's peak is a plateau at a share that some framework reserves."""
    observed = evidence.observed_on(device)
    level_bytes = observed.memory_plateau_bytes
    if level_bytes is None:
        return False
    if device.memory_peak_bytes is None or device.memory_total_bytes is None:
        return False
    drift_bytes = device.memory_total_bytes * RESERVATION_DRIFT_SHARE
    if device.memory_peak_bytes - level_bytes > drift_bytes:
        return False
    if observed.uncached and level_bytes - observed.uncached.torch_reserved_bytes <= drift_bytes:
        return False  # PyTorch does not preallocate, so a test really allocated that much
    share = level_bytes / device.memory_total_bytes
    return any(least <= share <= most for least, most in _RESERVATION_SHARES)


def fits_smaller(evidence: Evidence) -> Iterator[Statement]:
    """All that the job held, its caches included, fits a smaller device with headroom."""
    report = evidence.report
    used = list(filter(shows_use, evidence.devices))
    if not used or not _has_shown_its_need(evidence, used):
        return
    peak_bytes = max(_peak_bytes(evidence, device) for device in used)
    workers_bytes = map(enough_for_all_bytes, workers_by_device(report).values())
    held_bytes = max([peak_bytes, *workers_bytes])
    if held_bytes <= MEMORY_NOISE_BYTES:  # less than any context takes, so the work was not seen
        return
    total_bytes = max(known(device.memory_total_bytes for device in used))
    size = _smallest_fit(evidence, used, held_bytes, total_bytes)
    if size is None:
        return
    remark = ""
    if any(map(others_bytes, used)):
        remark = ", which may include memory that was not the job's,"
    elif held_bytes > peak_bytes and any(test.overlapped for test in report.tests):
        remark = ", which its workers could reach together,"
    target = "that" if len(used) == 1 else f"{len(used)} of those"
    unconfirmed = ", once a complete and passing run confirms the peak" if report.state == "running" else ""
    if _is_counted(evidence, used):
        subject = "The peak"
        basis = "Outside tests, memory was only sampled."
    else:
        subject = "The highest reading"
        basis = "Memory was only sampled, so a briefer peak may be higher."
    message = (
        f"{subject} of {format_size(held_bytes)} out of {format_size(total_bytes)}{remark} fits "
        f"{quoted(size.label)} ({format_size(size.usable_bytes)} usable) with at least "
        f"{HEADROOM_SHARE:.0%} to spare: try the job on {target}{unconfirmed}. "
        f"{basis}{unmeasured_remark(evidence)}"
    )
    yield Statement(message, uuids_of(used), _moment_of_peak(evidence, used[0]))


def hides_its_need(evidence: Evidence, device: DeviceReport) -> bool:
    """Whether a framework preallocated a share of this device, which hides what the job really needs."""
    if "vllm" in evidence.observed_on(device).reserving_frameworks:
        return True
    return _looks_reserved(evidence, device)


def has_unknown_share(test: TestReport) -> bool:
    """Whether memory was in use during the test, but the part held by the test's process is unknown."""
    return bool(test.memory_peak_bytes) and test.memory_held_bytes is None


def is_sampled(test: TestReport) -> bool:
    """Whether the test took memory that only the driver's readings show, which can miss a brief peak."""
    return test.memory_need_basis == "sampled" and exceeds(test.memory_need_bytes, MEMORY_NOISE_BYTES)


def others_bytes(device: DeviceReport) -> int:
    """The most that other processes are known to have held on the device, before or during the job."""
    beside_bytes = sum(known(process.memory_bytes for process in device.foreign_processes))
    before_job = taken_before_job(device)
    return max(beside_bytes, before_job.used_bytes) if before_job else beside_bytes


def unmeasured_remark(evidence: Evidence) -> str:
    """A sentence about the tests that were not measured, to follow advice that they could overturn."""
    number = evidence.observed.unmeasured_tests
    return f" The need of {count(number, 'test')} could not be measured." if number else ""


def _has_shown_its_need(evidence: Evidence, used: Sequence[DeviceReport]) -> bool:
    """Whether the memory that the job held on these devices predicts what it would hold on others."""
    report = evidence.report
    if not ran_whole(report) or not is_memory_known(report):
        return False
    for device in used:
        if device.memory_total_bytes is None:
            return False
        if evidence.observed_on(device).spills_to_host or hides_its_need(evidence, device):
            return False
    return not any(has_unknown_share(test) for test in report.tests if test.overlapped)


def _is_counted(evidence: Evidence, used: Sequence[DeviceReport]) -> bool:
    """Whether a framework's counters, which miss no peak, measured all the tests on all these devices."""
    if not all(device.has_counters for device in used):
        return False
    return not any(map(is_sampled, evidence.report.tests))


def _peak_bytes(evidence: Evidence, device: DeviceReport) -> int:
    """The device's highest reading, or a higher peak that the counters show between readings."""
    peaks_bytes = [device.memory_peak_bytes]
    uncached = evidence.observed_on(device).uncached
    if uncached:
        peaks_bytes += [uncached.least_bytes, uncached.torch_reserved_bytes]
    return max(known(peaks_bytes))


def _smallest_fit(
    evidence: Evidence, used: Sequence[DeviceReport], held_bytes: int, total_bytes: int
) -> Size | None:
    """The smallest size that has room for `held_bytes`, if it is notably smaller than `total_bytes`."""
    least_bytes = held_bytes * (1 + HEADROOM_SHARE)
    if any("jax" in evidence.observed_on(device).reserving_frameworks for device in used):
        least_bytes /= _JAX_LIMIT_SHARE
    most_bytes = total_bytes * _SMALLER_SHARE
    fitting = [size for size in _sizes(evidence, used) if least_bytes <= size.usable_bytes <= most_bytes]
    # On a tie, prefer a slice of the card that the fleet already has.
    return min(fitting, key=lambda size: (size.usable_bytes, size.slice_of is None), default=None)


def _sizes(evidence: Evidence, used: Sequence[DeviceReport]) -> list[Size]:
    """The cards and slices that the job could move to."""
    if evidence.settings.sizes:
        return [Size(*size) for size in evidence.settings.sizes]
    if any(device.vendor not in ("nvidia", "simulated") for device in used):
        return []
    cards = [size for size in NVIDIA_SIZES if not size.slice_of]
    # Offer no slices to a job that uses several whole devices: they may need to communicate, and slices
    # cannot.
    if len(used) > 1 and not all(device.parent_uuid for device in used):
        return cards
    return cards + [size for size in NVIDIA_SIZES if size.is_slice_of(used[0].name)]


def _moment_of_peak(evidence: Evidence, device: DeviceReport) -> Stretch | None:
    peak = live_peak(evidence, device)
    return moment(peak.time_ns) if peak else None
