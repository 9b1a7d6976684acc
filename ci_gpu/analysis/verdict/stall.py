"""The cause `stall`: the job hung until something ended it."""

from collections.abc import Sequence

from ci_gpu.analysis.evidence import in_tests
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.model.meters import known
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.report.types import Stall, TestReport, Verdict

_MAX_EXIT_DELAY_NS = (
    15 * NS_PER_S
)  # the longest that a hung test or job may take to exit after its stall ends


def verdict(failed: FailedRun) -> Verdict | None:
    """Blames the latest stall, or else the longest, if it lasted until a test or the job was ended."""
    for stall in known([failed.report.latest_stall, failed.report.stall]):
        if not failed.covers(stall.end_ns):
            continue
        hung = [test for test in failed.tests if test.was_running_at(stall.when.middle_ns)]
        if failed.failed_tests and not hung:
            continue  # tests failed outside the stall, and none in it
        if _lasted_until(stall, _end_of_hang_ns(failed, hung), failed.run.interval_ns):
            return _blaming(failed, stall, hung)
    return None


def _end_of_hang_ns(failed: FailedRun, hung: Sequence[TestReport]) -> int:
    if hung:
        return min(test.end_ns for test in hung)
    return failed.end_ns if failed.run.cancelled_ns is None else failed.run.cancelled_ns


def _lasted_until(stall: Stall, end_ns: int, interval_ns: int) -> bool:
    """Whether the stall lasted until `end_ns`, allowing time to exit. Later work means it was a pause."""
    exit_delay_ns = min(_MAX_EXIT_DELAY_NS, stall.duration_ns // 2)
    return end_ns - stall.end_ns <= exit_delay_ns + 2 * interval_ns


def _blaming(failed: FailedRun, stall: Stall, hung: Sequence[TestReport]) -> Verdict:
    ids = tuple(test.id for test in hung)
    message = (
        f"The job hung{in_tests(ids)}: nothing changed for {format_duration_ns(stall.duration_ns)} "
        f"while {failed.evidence.name(stall.uuid)} held {format_size(stall.memory_used_bytes)} "
        f"at {stall.utilization:.0f}% utilization. "
        f"Dump the stacks with --on-stall.{failed.other_failures(ids)}"
    )
    return Verdict("stall", retry=False, message=message, tests=ids, uuids=(stall.uuid,))
