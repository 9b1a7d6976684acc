"""Tells a hang from a rest, which looks the same until it has ended well."""

from collections.abc import Callable
from operator import attrgetter

from ci_gpu.analysis.hangs.detector import StallDetector
from ci_gpu.analysis.running_tests import running_by_time
from ci_gpu.model.meters import known
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import Report, RunReport, Stall, TestReport

_MAX_EXIT_DELAY_NS = 15 * NS_PER_S  # the longest that a hung test or job may take to exit after its stall


class AllStalls:
    """The stalls of all runs, in Report time."""

    def __init__(self) -> None:
        self._stalls: list[Stall] = []
        self._possible_stalls: list[Stall] = []
        self._standstills: list[Stall] = []

    def add_run(self, detector: StallDetector, as_reported: Callable[[Stall], Stall]) -> None:
        """Adds what the detector of a finished run has found."""
        self._stalls += map(as_reported, detector.stalls)
        self._possible_stalls += map(as_reported, detector.possible_stalls)
        self._standstills += map(as_reported, known([detector.standstill]))

    def added_to(self, report: Report) -> Report:
        """Returns the report with the stalls that were no rests, and with the stacks of the latest."""
        hangs = _without_rests(report, self._stalls)
        possible_hangs = _without_rests(report, self._possible_stalls)
        final = [standstill for standstill in self._standstills if _ended_in_failure(report, standstill)]
        stacks = known(stall.stacks for stall in [*final, *hangs])
        return report._replace(
            stall=max(hangs, key=attrgetter("duration_ns"), default=None),
            latest_stall=max(hangs, key=attrgetter("end_ns"), default=None),
            possible_stall=max(possible_hangs, key=attrgetter("duration_ns"), default=None),
            stacks=max(stacks, key=attrgetter("time_ns")).groups if stacks else (),
        )


def lasted_until(stall: Stall, end_ns: int, interval_ns: int) -> bool:
    """Whether the stall lasted until `end_ns`, allowing time to exit. Later work means it was a pause."""
    exit_delay_ns = min(_MAX_EXIT_DELAY_NS, stall.duration_ns // 2)
    return end_ns - stall.end_ns <= exit_delay_ns + 2 * interval_ns


def _without_rests(report: Report, stalls: list[Stall]) -> list[Stall]:
    running = running_by_time(report.tests, (stall.when.middle_ns for stall in stalls))
    return [stall for stall in stalls if not _was_a_rest(report, stall, running[stall.when.middle_ns])]


def _was_a_rest(report: Report, stall: Stall, during: list[TestReport]) -> bool:
    """Whether the tests `during` it or the job succeeded or, if no result is known, the job went on."""
    if any(test.has_failed for test in during):
        return False
    if during and all(test.outcome == "passed" for test in during):
        return True
    run = _run_at(report, stall.start_ns)
    if run.has_failed:
        return False
    if run.exit_status == 0 or run.job_status == "success":
        return True
    if report.has_failed_command:
        return False
    return not lasted_until(stall, run.start_ns + run.duration_ns, run.interval_ns)


def _ended_in_failure(report: Report, standstill: Stall) -> bool:
    """Whether the job stood still until it failed or was killed, as by its time limit."""
    run = _run_at(report, standstill.start_ns)
    if not run.has_failed and run.end_reason is not None:
        return False
    end_ns = min(known([run.cancelled_ns, run.start_ns + run.duration_ns]))
    return lasted_until(standstill, end_ns, run.interval_ns)


def _run_at(report: Report, time_ns: int) -> RunReport:
    """The latest run that had begun by that time."""
    return next((run for run in reversed(report.runs) if run.start_ns <= time_ns), report.runs[0])
