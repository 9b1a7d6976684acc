"""The finding about memory that was never freed, in the cases where that does harm."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.analysis.evidence import Evidence, Statement, moment, usable_bytes
from ci_gpu.analysis.findings.kept_by_tests import (
    LEFT_BEHIND_BYTES,
    KeptByTest,
    TestProcess,
    may_have_kept,
    processes_of,
    repeated_growth,
    total_bytes,
)
from ci_gpu.analysis.findings.memory import fullest_first, held_by, nearly_full, nearly_full_bytes
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.analysis.running_tests import running_by_time
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, quoted
from ci_gpu.model.units import format_size
from ci_gpu.report.types import Stretch, TestReport


class _Shortage(NamedTuple):
    """A moment at which a test ran out of device memory, or nearly did."""

    test: TestReport
    uuid: str | None
    lacking_bytes: float  # how much more memory would have been enough
    harm: str  # what happened to the test, as a phrase that follows its name


def memory_left_behind(evidence: Evidence) -> Iterator[Statement]:
    """Memory grew test after test, or kept memory left too little for a later test or the next job."""
    processes = processes_of(evidence.report) if may_have_kept(evidence.report) else []
    about_tests = _leak(processes) or _shortage_by_kept_memory(evidence, processes)
    if about_tests:
        yield about_tests
    yield from _left_by_job(evidence)


def _leak(processes: Sequence[TestProcess]) -> Statement | None:
    leaked = [kept for process in processes for kept in repeated_growth(process)]
    if total_bytes(leaked) < LEFT_BEHIND_BYTES:
        return None
    return _blaming(leaked, "so memory grew test after test: free it in a teardown, before it runs out.")


def _shortage_by_kept_memory(evidence: Evidence, processes: Sequence[TestProcess]) -> Statement | None:
    if not any(process.kept for process in processes):
        return None
    for shortage in (*_out_of_memory_errors(evidence), *_tight_moments(evidence, processes)):
        in_the_way = _in_the_way(shortage, processes)
        if total_bytes(in_the_way) >= max(LEFT_BEHIND_BYTES, shortage.lacking_bytes):
            harm = f"and {quoted(shortage.test.id)} later {shortage.harm}"
            blame = _blaming(in_the_way, f"{harm}: free it in a teardown, so that later tests have it.")
            worst_id, *other_ids = blame.tests
            return blame._replace(tests=[worst_id, shortage.test.id, *other_ids])
    return None


def _blaming(all_kept: Sequence[KeptByTest], consequence: str) -> Statement:
    """A statement that names the test which kept the most, and goes on with the consequence."""
    largest_first = sorted(all_kept, key=attrgetter("size_bytes"), reverse=True)
    test, size_bytes = largest_first[0]
    message = f"Test {quoted(test.id)} ended holding {format_size(size_bytes)} that it did not start with"
    if len(all_kept) > 1:
        message += f" ({format_size(total_bytes(all_kept))} with {count(len(all_kept) - 1, 'other test')})"
    uuids = known(kept.test.uuid for kept in largest_first)
    ids = [kept.test.id for kept in largest_first]
    return Statement(f"{message}, {consequence}", uuids, Stretch(test.start_ns, test.end_ns), ids)


def _out_of_memory_errors(evidence: Evidence) -> Iterator[_Shortage]:
    """The times that a test ran out of a device's memory."""
    failures = [failure for failure in evidence.observed.failures if failure.error.failure == "out_of_memory"]
    failed_ids = {failure.error.test for failure in failures}
    attempts: dict[str, list[TestReport]] = {test_id: [] for test_id in failed_ids}
    for test in evidence.report.tests:
        if test.id in failed_ids:
            attempts[test.id].append(test)
    for failure in failures:
        lacking_bytes = _lacking_bytes(evidence, failure)
        if lacking_bytes is None:
            continue
        for test in attempts[failure.error.test]:
            if test.was_running_at(failure.error.time_ns):
                yield _Shortage(test, failure.uuid, lacking_bytes, "ran out of memory")


def _lacking_bytes(evidence: Evidence, failure: FailureReport) -> float | None:
    """How much more memory a failed request needed. Half the device is assumed if the error lacks sizes."""
    error = failure.error
    if error.requested_bytes and error.free_bytes is not None:
        return error.requested_bytes - error.free_bytes
    for device in evidence.devices:
        if device.uuid == failure.uuid:
            device_bytes = usable_bytes(device)
            return device_bytes / 2 if device_bytes else None
    return None


def _tight_moments(evidence: Evidence, processes: Sequence[TestProcess]) -> Iterator[_Shortage]:
    """The tests that nearly filled a device, according to its highest reading or to their counters."""
    full_peaks = {peak.device.uuid: peak for peak in nearly_full(evidence)}
    running = running_by_time(_tests_of(processes), (peak.time_ns for peak in full_peaks.values()))
    heaviest = _heaviest_by_device(evidence, _tests_of(processes))
    for device in evidence.devices:
        tight_bytes = nearly_full_bytes(device)
        if tight_bytes is None:
            continue
        harm = f"nearly filled {evidence.name(device.uuid)}"
        if peak := full_peaks.get(device.uuid):
            for test in running[peak.time_ns]:
                if test.uuid in (device.uuid, None):
                    yield _Shortage(test, device.uuid, peak.size_bytes - tight_bytes, harm)
        if device.uuid in heaviest:
            highest_bytes, test = heaviest[device.uuid]
            if highest_bytes >= tight_bytes:
                yield _Shortage(test, device.uuid, highest_bytes - tight_bytes, harm)


def _tests_of(processes: Sequence[TestProcess]) -> Iterator[TestReport]:
    return (test for process in processes for test in process.tests)


def _heaviest_by_device(evidence: Evidence, tests: Iterable[TestReport]) -> dict[str, tuple[int, TestReport]]:
    """By UUID: the highest peak that a framework counted, and its test. A test of no device may be on any."""
    all_uuids = [device.uuid for device in evidence.devices]
    heaviest: dict[str, tuple[int, TestReport]] = {}
    for test in tests:
        peak_bytes = test.framework_peak_bytes
        if not peak_bytes:
            continue
        for uuid in all_uuids if test.uuid is None else [test.uuid]:
            if uuid not in heaviest or peak_bytes > heaviest[uuid][0]:
                heaviest[uuid] = (peak_bytes, test)
    return heaviest


def _in_the_way(shortage: _Shortage, processes: Sequence[TestProcess]) -> list[KeptByTest]:
    """The memory kept on the device before the shortage, by the test's own process and parallel ones."""
    victim = shortage.test
    first_tests = [process.tests[0] for process in processes]
    own_starts_ns = [test.start_ns for test in first_tests if test.worker == victim.worker]
    session_start_ns = min(own_starts_ns, default=victim.start_ns)
    alive = [process for process in processes if process.tests[-1].end_ns >= session_start_ns]
    earlier = [kept for process in alive for kept in process.kept if kept.test.end_ns <= victim.start_ns]
    return [kept for kept in earlier if kept.test.uuid in (shortage.uuid, None)]


def _left_by_job(evidence: Evidence) -> Iterator[Statement]:
    growths = {
        device.uuid: device.left_by_job
        for device in evidence.devices
        if device.left_by_job and device.left_by_job.used_bytes >= LEFT_BEHIND_BYTES
    }
    if not growths:
        return
    uuids = fullest_first(growths)
    worst = growths[uuids[0]]
    message = (
        f"The job ended with {format_size(worst.used_bytes)} more in use on {evidence.name(uuids[0])} "
        f"than it began with{held_by(evidence, worst)}{evidence.likewise(uuids)}: "
        "stop what it started, or the next job will find that memory taken."
    )
    yield Statement(message, uuids, moment(evidence.report.duration_ns))
