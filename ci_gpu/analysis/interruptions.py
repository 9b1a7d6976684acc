"""Decides whether a run ran out of time, and which of its tests were only interrupted."""

import signal
from collections.abc import Sequence

from ci_gpu.model.job import GIVEN_BY_USER, TimeLimit
from ci_gpu.model.records import Task
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import RunReport, TestReport

TIMEOUT_EXIT_STATUS = 124  # from the command `timeout`
_STATUSES_AFTER_A_SIGNAL = (128 + signal.SIGINT, 128 + signal.SIGKILL, 128 + signal.SIGTERM)
# The start of a limit is not known exactly, so a job may seem to be ended a little before its deadline.
_EARLY_SHARE = 0.02
_LEAST_EARLY_NS = NS_PER_S
_MOST_EARLY_NS = 60 * NS_PER_S
# A CI system checks its limits only every minute or two. A job that lives much longer had another limit.
_MOST_LATE_NS = 300 * NS_PER_S
_SIGNAL_TO_MARK_NS = NS_PER_S  # a signal can kill a test before `ci-gpu run` has recorded the cancel
_DEATH_TO_END_NS = 15 * NS_PER_S  # from a test's death to the hook that stops the sampler


def has_timed_out(run: RunReport) -> bool:
    """Whether the run was ended because its time was up. A cancel at any other time is no timeout."""
    if run.terminated_ns is not None:
        return False
    if run.job_status == "timed_out" or run.exit_status == TIMEOUT_EXIT_STATUS:
        return True
    return _was_ended_from_outside(run) and is_at_limit(run)


def is_at_limit(run: RunReport) -> bool:
    """Whether the run ended, or was asked to, when its time limit was reached."""
    if run.time_limit is None:
        return False
    early_ns = min(max(run.time_limit.duration_ns * _EARLY_SHARE, _LEAST_EARLY_NS), _MOST_EARLY_NS)
    if run.end_reason is None:  # the last record may be an interval old
        early_ns += run.interval_ns
    return -early_ns <= _time_past_limit_ns(run, run.time_limit) <= _MOST_LATE_NS


def interruption_ns(run: RunReport) -> int:
    """When the run was asked to end, or else its end."""
    for time_ns in (run.terminated_ns, run.cancelled_ns):
        if time_ns is not None:
            return time_ns
    return run.start_ns + run.duration_ns


def with_enforced_limit(run: RunReport) -> RunReport:
    """Marks a run as timed out if it has no status because the limit ended the sampler along with the job."""
    limit = run.time_limit
    if limit is None or limit.origin == GIVEN_BY_USER:
        return run
    if run.exit_status is not None or run.job_status is not None:
        return run
    is_abrupt = run.end_reason in ("signal", "process_ended")
    if is_abrupt and -_LEAST_EARLY_NS <= _time_past_limit_ns(run, limit) <= _MOST_LATE_NS:
        return run._replace(job_status="timed_out")
    return run


def with_failed_task(run: RunReport, task: Task) -> RunReport:
    """Gives a run the status of its first task to fail. A later cancel is only the scheduler's answer."""
    run = run._replace(exit_status=task.exit_status)
    if run.cancelled_ns is None or run.cancelled_ns <= task.time_ns:
        return run
    if task.exit_status == 128 + signal.SIGTERM:  # the cancel has reached this task first
        return run
    return run._replace(cancelled_ns=None, job_status=None)


def without_collateral(runs: Sequence[RunReport]) -> list[RunReport]:
    """Leaves out each run that was cancelled because another had failed, as on a job's other node."""
    failed = [run for run in runs if run.exit_status and not run.was_cancelled]

    def is_collateral(run: RunReport) -> bool:
        return any(run.job.id == other.job.id and other.start_ns <= interruption_ns(run) for other in failed)

    return [run for run in runs if not (run.was_cancelled and is_collateral(run))]


def with_given_limit(run: RunReport, duration_s: float) -> RunReport:
    """Replaces the recorded time limit with the one that the reader of a recording gives."""
    limit = run.time_limit
    used_before_ns = limit.used_before_ns if limit and limit.origin == GIVEN_BY_USER else 0
    return run._replace(time_limit=TimeLimit(round(duration_s * NS_PER_S), used_before_ns, GIVEN_BY_USER))


def acquit_interrupted_tests(run: RunReport, tests: PackedList[TestReport]) -> None:
    """Turns the tests that died because the run was ended into unfinished tests, which have not failed."""
    if run.terminated_ns is not None or run.cancelled_ns is not None:
        since_ns = interruption_ns(run) - _SIGNAL_TO_MARK_NS
    elif run.was_cancelled or has_timed_out(run):
        # A process that died while later tests still started has crashed.
        last_start_ns = max((test.start_ns for test in tests), default=0)
        since_ns = max(interruption_ns(run) - _DEATH_TO_END_NS, last_start_ns)
    else:
        return
    for index, test in enumerate(tests):
        if test.died and test.start_ns >= run.start_ns and test.end_ns >= since_ns:
            tests[index] = test._replace(died=False)


def _time_past_limit_ns(run: RunReport, limit: TimeLimit) -> int:
    return interruption_ns(run) - run.start_ns - limit.left_ns


def _was_ended_from_outside(run: RunReport) -> bool:
    if run.was_cancelled or run.exit_status in _STATUSES_AFTER_A_SIGNAL:
        return True
    if run.exit_status is not None:
        return False
    return run.end_reason in (None, "process_ended")  # the sampler or `ci-gpu run` was killed
