"""What packing did for a run, against the baseline's run in a row."""

from collections.abc import Mapping

from ci_gpu.analysis.report import OutgrownReport, PackingReport, Report, TestReport
from ci_gpu.analysis.thresholds import HEADROOM_SHARE, MEMORY_NOISE_BYTES
from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.file import read_baseline
from ci_gpu.baseline.identity import device_kind, job_key
from ci_gpu.model import UserError
from ci_gpu.units import NS_PER_S

_MOST_LISTED = 100


def packing_report(report: Report, baseline_path: str | None) -> PackingReport:
    try:
        baseline = read_baseline(baseline_path) if baseline_path else None
        expected = expectations(baseline.shards(job_key(report), device_kind(report)) if baseline else [])
    except UserError:  # the changes against main tell of that
        expected = {}
    last: dict[str, TestReport] = {}
    outgrown: dict[str, OutgrownReport] = {}
    for test in report.tests:
        if test.packing:
            last[test.id] = test
            booked_bytes, need_bytes = test.booked_need_bytes, test.memory_need_bytes or 0
            if booked_bytes is not None and _has_outgrown(booked_bytes, need_bytes):
                outgrown[test.id] = OutgrownReport(test.id, booked_bytes, need_bytes)
    only_alone = [test.id for test in last.values() if test.packing == "again" and test.outcome == "passed"]
    times = [_time_in_a_row_ns(test, expected) for test in last.values()]
    return PackingReport(
        test_count=len(last),
        alone_count=sum(test.packing == "alone" for test in last.values()),
        duration_ns=_duration_ns(report),
        in_a_row_ns=sum(time_ns for time_ns, _ in times),
        is_estimate=not expected or not all(is_measured for _, is_measured in times),
        passed_only_alone=tuple(only_alone[:_MOST_LISTED]),
        passed_only_alone_count=len(only_alone),
        outgrown=tuple(sorted(outgrown.values(), key=lambda t: t.booked_bytes - t.need_bytes)[:_MOST_LISTED]),
        outgrown_count=len(outgrown),
    )


def _duration_ns(report: Report) -> int:
    """A pause that leads into another phase is the job's other work, and no cost of packing."""
    total_ns, last_ns = 0, None
    for start_ns, end_ns in sorted((test.start_ns, test.end_ns) for test in report.tests if test.packing):
        if last_ns is None or (start_ns > last_ns and report.phase_at(start_ns) != report.phase_at(last_ns)):
            last_ns = start_ns
        total_ns += max(0, end_ns - last_ns)
        last_ns = max(last_ns, end_ns)
    return total_ns


def _has_outgrown(booked_bytes: int, need_bytes: int) -> bool:
    return need_bytes - booked_bytes > max(booked_bytes * HEADROOM_SHARE, MEMORY_NOISE_BYTES)


def _time_in_a_row_ns(test: TestReport, expected: Mapping[str, Expectation]) -> tuple[int, bool]:
    """And whether that was measured. Beside others a test also shares the GPU's time."""
    if test.packing != "beside" or test.outcome == "skipped":
        return test.duration_ns or 0, True
    if (expectation := expected.get(test.id)) and expectation.is_timed_in_a_row:
        return round(expectation.duration_s * NS_PER_S), True
    return test.duration_ns or 0, False
