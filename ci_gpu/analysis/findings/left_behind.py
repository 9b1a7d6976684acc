"""The finding about memory that was not given back, where that does harm."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.analysis.findings.evidence import Evidence, Found, usable_bytes
from ci_gpu.analysis.findings.kept_by_tests import (
    Kept,
    TestProcess,
    processes_of,
    repeated_growth,
    total_bytes,
)
from ci_gpu.analysis.findings.memory import fullest_first, held_by, live_peak, nearly_full
from ci_gpu.model.units import format_size
from ci_gpu.report.names import count, quoted
from ci_gpu.report.types import TestReport
from ci_gpu.settings import thresholds


class _Shortage(NamedTuple):
    """A moment at which a test had too little of a device."""

    test: TestReport
    uuid: str | None
    lacking_bytes: float  # with so much more, it would have had enough
    harm: str  # what befell it, to follow its name


def memory_left_behind(evidence: Evidence) -> Found:
    """Memory grew again and again, or what was kept made a later test or the next job short."""
    processes = processes_of(evidence.report)
    of_tests = _leak(processes) or _shortage_by_kept_memory(evidence, processes)
    if of_tests:
        yield of_tests
    yield from _left_by_job(evidence)


def _leak(processes: Sequence[TestProcess]) -> tuple[str, list[str]] | None:
    kept = [each for process in processes for each in repeated_growth(process)]
    if total_bytes(kept) < thresholds.LEFT_BEHIND_BYTES:
        return None
    return (
        f"{_name_keepers(kept)}, so memory grew test after test: free it in a teardown, before it runs out.",
        _uuids(kept),
    )


def _shortage_by_kept_memory(
    evidence: Evidence, processes: Sequence[TestProcess]
) -> tuple[str, list[str]] | None:
    if not any(process.kept for process in processes):
        return None
    for shortage in (*_refusals(evidence), *_tight_moments(evidence, processes)):
        kept = _in_the_way(shortage, processes)
        if total_bytes(kept) >= max(thresholds.LEFT_BEHIND_BYTES, shortage.lacking_bytes):
            return (
                f"{_name_keepers(kept)}, and {quoted(shortage.test.id)} later {shortage.harm}: "
                "free it in a teardown, so that later tests have it.",
                _uuids(kept),
            )
    return None


def _refusals(evidence: Evidence) -> Iterator[_Shortage]:
    report = evidence.report
    failures = [failure for failure in report.failures if failure.error.failure == "out_of_memory"]
    failed_ids = {failure.error.test for failure in failures}
    failed = [test for test in report.tests if test.id in failed_ids]
    totals_bytes = {device.uuid: usable_bytes(device) for device in evidence.devices}
    for failure in failures:
        error = failure.error
        lacking_bytes: float
        if error.requested_bytes and error.free_bytes is not None:
            lacking_bytes = error.requested_bytes - error.free_bytes
        elif device_bytes := totals_bytes.get(failure.uuid or ""):
            lacking_bytes = device_bytes / 2  # without figures, only a holder of half the device is blamed
        else:
            continue
        for test in failed:
            if test.id == error.test and test.start_ns <= error.time_ns <= test.end_ns:
                yield _Shortage(test, failure.uuid, lacking_bytes, "ran out of memory")


def _tight_moments(evidence: Evidence, processes: Sequence[TestProcess]) -> Iterator[_Shortage]:
    """For each device, the test at its fullest reading, and the one with the highest peak by its counters."""
    tests = [test for process in processes for test in process.tests]
    full_uuids = {device.uuid for device in nearly_full(evidence)}
    for device in evidence.devices:
        margin_bytes = (device.memory_total_bytes or 0) * thresholds.NEAR_OOM_FREE_SHARE
        tight_bytes = (usable_bytes(device) or 0) - margin_bytes
        harm = f"nearly filled {evidence.name(device.uuid)}"
        on_device = [test for test in tests if test.uuid in (device.uuid, None)]
        if device.uuid in full_uuids:
            peak_bytes, time_ns = live_peak(device)
            for test in on_device:
                if test.start_ns <= time_ns <= test.end_ns:
                    yield _Shortage(test, device.uuid, peak_bytes - tight_bytes, harm)
        highest = max(on_device, key=lambda test: test.framework_peak_bytes or 0, default=None)
        if highest and 0 < tight_bytes <= (highest.framework_peak_bytes or 0):
            yield _Shortage(highest, device.uuid, (highest.framework_peak_bytes or 0) - tight_bytes, harm)


def _in_the_way(shortage: _Shortage, processes: Sequence[TestProcess]) -> list[Kept]:
    """What had been kept on that device by then, in the test's own process and in those beside it."""
    victim = shortage.test
    own_starts_ns = [each.tests[0].start_ns for each in processes if each.tests[0].worker == victim.worker]
    session_start_ns = min(own_starts_ns, default=victim.start_ns)
    alive = [process for process in processes if process.tests[-1].end_ns >= session_start_ns]
    earlier = [each for process in alive for each in process.kept if each.test.end_ns <= victim.start_ns]
    return [each for each in earlier if each.test.uuid in (shortage.uuid, None)]


def _name_keepers(kept: Sequence[Kept]) -> str:
    largest = max(kept, key=lambda each: each.size_bytes)
    text = f"Test {quoted(largest.test.id)} ended holding {format_size(largest.size_bytes)}"
    text += " that it did not start with"
    if len(kept) > 1:
        text += f" ({format_size(total_bytes(kept))} with {count(len(kept) - 1, 'other test')})"
    return text


def _uuids(kept: Sequence[Kept]) -> list[str]:
    return [each.test.uuid for each in kept if each.test.uuid]


def _left_by_job(evidence: Evidence) -> Found:
    left = {
        device.uuid: device.left_by_job
        for device in evidence.devices
        if device.left_by_job and device.left_by_job.used_bytes >= thresholds.LEFT_BEHIND_BYTES
    }
    if left:
        uuids, worst = fullest_first(left)
        yield (
            f"The job ended with {format_size(worst.used_bytes)} more in use on {evidence.name(uuids[0])} "
            f"than it began with{held_by(evidence, worst)}{evidence.likewise(uuids)}: "
            "stop what it started, or the next job will find that memory taken.",
            uuids,
        )
