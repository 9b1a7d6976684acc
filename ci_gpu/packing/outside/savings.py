"""Summarizes what packing did in a run, and how much time it saved compared with a serial baseline run."""

from collections.abc import Sequence

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.identity import device_kind, job_key
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import OutgrownReport, PackingReport, Report, TestReport
from ci_gpu.settings.thresholds import HEADROOM_SHARE, MEMORY_NOISE_BYTES

_MAX_LISTED = 100
# If the tests take less than this share of their time in the baseline, the tests themselves have become
# faster. Packing must not be credited with that.
_MIN_SHARE_OF_BASELINE_TIME = 0.9


def packing_report(report: Report, baseline_path: str | None) -> PackingReport:
    """Sums up a run's packed tests."""
    last_attempts: dict[tuple[int | None, str], TestReport] = {}  # by worker and id
    passed_only_alone = []
    outgrown: dict[str, OutgrownReport] = {}
    for test in report.tests:
        if not test.packing:
            continue
        key = (test.worker, test.id)  # a job may run the same test under several settings
        if _has_passed_only_alone(test, last_attempts.get(key)):
            passed_only_alone.append(test.id)
        last_attempts[key] = test
        if growth := _growth_past_booking(test):
            outgrown[test.id] = growth
    most_outgrown = sorted(outgrown.values(), key=lambda test: test.booked_bytes - test.need_bytes)
    tests = list(last_attempts.values())
    serial_ns, is_estimate = _total_serial_ns(tests, _expectations(report, baseline_path))
    return PackingReport(
        test_count=len(tests),
        alone_count=sum(test.packing == "alone" for test in tests),
        duration_ns=_duration_ns(report),
        in_a_row_ns=serial_ns,
        is_estimate=is_estimate,
        passed_only_alone=tuple(passed_only_alone[:_MAX_LISTED]),
        passed_only_alone_count=len(passed_only_alone),
        outgrown=tuple(most_outgrown[:_MAX_LISTED]),
        outgrown_count=len(outgrown),
    )


def _has_passed_only_alone(attempt: TestReport, earlier: TestReport | None) -> bool:
    """Whether this is a second attempt that passed after the first attempt did not."""
    if attempt.packing != "again" or attempt.outcome != "passed":
        return False
    return earlier is None or earlier.outcome != "passed"


def _growth_past_booking(test: TestReport) -> OutgrownReport | None:
    """Describes a test whose need exceeded its booking's headroom. None if it did not, or that is unknown."""
    booked_bytes = test.booked_need_bytes
    need_bytes = test.memory_need_bytes
    if booked_bytes is None or need_bytes is None:
        return None
    if need_bytes - booked_bytes <= max(booked_bytes * HEADROOM_SHARE, MEMORY_NOISE_BYTES):
        return None
    return OutgrownReport(test.id, booked_bytes, need_bytes)


def _expectations(report: Report, baseline_path: str | None) -> dict[str, Expectation]:
    """What the baseline says of this job's tests, leaving out the runs that packed several workers."""
    if not baseline_path:
        return {}
    try:
        baseline = read_baseline(baseline_path)
    except UserError:  # The report's comparison with main already reports this error.
        return {}
    shards = baseline.shards(job_key(report), device_kind(report))
    return expectations([shard for shard in shards if not _has_packed_workers(shard)])


def _has_packed_workers(shard: Shard) -> bool:
    """Whether several workers ran the shard's tests under packing.

    Such a run's times are not serial times, even if no tests overlapped: each worker's first tests paid for
    set-up work that a serial run does only once.
    """
    if not shard.is_packed:
        return False
    return len({test.worker for test in shard.tests.values()}) > 1


def _duration_ns(report: Report) -> int:
    """The time from the workers' start to the last packed test's end.

    A pause between tests is left out if the job's phase changes during it, since the job was doing other
    work.
    """
    spans = [(test.start_ns, test.end_ns) for test in report.tests if test.packing]
    spans += [(start_ns, start_ns) for start_ns in report.workers_starts_ns]
    if not spans:
        return 0
    spans.sort()
    total_ns = 0
    counted_until_ns = spans[0][0]
    for start_ns, end_ns in spans:
        is_after_a_pause = start_ns > counted_until_ns
        if is_after_a_pause and report.phase_at(start_ns) != report.phase_at(counted_until_ns):
            counted_until_ns = start_ns
        total_ns += max(0, end_ns - counted_until_ns)
        counted_until_ns = max(counted_until_ns, end_ns)
    return total_ns


def _total_serial_ns(
    tests: Sequence[TestReport], expected: dict[str, Expectation]
) -> tuple[int | None, bool]:
    """Returns how long the tests would take serially, and whether that figure is only a lower bound.

    The figure is None if the baseline has a serial time for none of the tests.
    """
    ran = [test for test in tests if test.outcome != "skipped"]
    timed_count = 0
    baseline_ns = 0
    this_run_ns = 0
    for test in ran:
        time_ns = _serial_duration_ns(test, expected.get(stable_key(test.id)))
        if time_ns is not None:
            timed_count += 1
            baseline_ns += time_ns
            this_run_ns += test.end_ns - test.start_ns
    if not timed_count:
        return None, True
    if this_run_ns < baseline_ns * _MIN_SHARE_OF_BASELINE_TIME:
        return this_run_ns, True
    return baseline_ns, timed_count < len(ran)


def _serial_duration_ns(test: TestReport, expected: Expectation | None) -> int | None:
    if test.has_failed:  # A failed test may have stopped early, whereas the baseline timed the whole test.
        return None
    if expected is None or not expected.is_timed_in_a_row:
        return None
    return round(expected.duration_s * NS_PER_S)
