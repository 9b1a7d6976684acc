"""What packing did for a run, against the baseline's run in a row."""

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.file import read_baseline
from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.identity import device_kind, job_key
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import OutgrownReport, PackingReport, Report, TestReport
from ci_gpu.settings.thresholds import HEADROOM_SHARE, MEMORY_NOISE_BYTES

_MOST_LISTED = 100


def packing_report(report: Report, baseline_path: str | None) -> PackingReport:
    """Sums up a run's packed tests."""
    last: dict[str, TestReport] = {}  # each test's last attempt
    only_alone = []
    outgrown: dict[str, OutgrownReport] = {}
    for test in report.tests:
        if not test.packing:
            continue
        had_passed = test.id in last and last[test.id].outcome == "passed"
        if test.packing == "again" and test.outcome == "passed" and not had_passed:
            only_alone.append(test.id)
        last[test.id] = test
        need_bytes = test.memory_need_bytes or 0
        if test.booked_need_bytes is not None and _has_outgrown(test.booked_need_bytes, need_bytes):
            outgrown[test.id] = OutgrownReport(test.id, test.booked_need_bytes, need_bytes)
    expected = _expectations(report, baseline_path)
    ran = [test for test in last.values() if test.outcome != "skipped"]
    times_ns = [_time_in_a_row_ns(test, expected.get(stable_key(test.id))) for test in ran]
    known_ns = [time_ns for time_ns in times_ns if time_ns is not None]
    return PackingReport(
        test_count=len(last),
        alone_count=sum(test.packing == "alone" for test in last.values()),
        duration_ns=_duration_ns(report),
        in_a_row_ns=sum(known_ns) if known_ns else None,
        is_estimate=not known_ns or None in times_ns,
        passed_only_alone=tuple(only_alone[:_MOST_LISTED]),
        passed_only_alone_count=len(only_alone),
        outgrown=tuple(sorted(outgrown.values(), key=lambda t: t.booked_bytes - t.need_bytes)[:_MOST_LISTED]),
        outgrown_count=len(outgrown),
    )


def _expectations(report: Report, baseline_path: str | None) -> dict[str, Expectation]:
    try:
        baseline = read_baseline(baseline_path) if baseline_path else None
    except UserError:  # the changes against main tell of that
        return {}
    shards = baseline.shards(job_key(report), device_kind(report)) if baseline else []
    return expectations([shard for shard in shards if not _is_of_packed_workers(shard)])


def _is_of_packed_workers(shard: Shard) -> bool:
    """Even if they took turns, each worker's first tests paid for a set-up that a run in a row has once."""
    return bool(shard.is_packed) and len({test.worker for test in shard.tests.values()}) > 1


def _duration_ns(report: Report) -> int:
    """From the workers' start on. A pause that leads into another phase is the job's other work."""
    spans = [(test.start_ns, test.end_ns) for test in report.tests if test.packing]
    spans += [(start_ns, start_ns) for start_ns in report.workers_starts_ns]
    total_ns = 0
    last_ns = None
    for start_ns, end_ns in sorted(spans):
        if last_ns is None or (start_ns > last_ns and report.phase_at(start_ns) != report.phase_at(last_ns)):
            last_ns = start_ns
        total_ns += max(0, end_ns - last_ns)
        last_ns = max(last_ns, end_ns)
    return total_ns


def _has_outgrown(booked_bytes: int, need_bytes: int) -> bool:
    return need_bytes - booked_bytes > max(booked_bytes * HEADROOM_SHARE, MEMORY_NOISE_BYTES)


def _time_in_a_row_ns(test: TestReport, expected: Expectation | None) -> int | None:
    """The baseline's, which is of a test that ran to its end. One that failed now may have been cut short."""
    if expected is None or not expected.is_timed_in_a_row or test.has_failed:
        return None
    return round(expected.duration_s * NS_PER_S)
