"""Chooses the recorded errors that can have failed the job.

A job survives many errors: a test provokes one in a subprocess, a rerun passes, or a script goes on. So an
error in one process explains a failure in another only if something links the two.

- A test's error counts if the test failed, and did not pass in a rerun.
- An error in a test's subprocess or log counts if the test failed on that process's status, or lost a process
  whose failure it had not already gone past.
- A command's error counts unless its script ignored the failure, as `|| true`, a recipe's `-` or a Python
  driver's next command shows.
- An error in a log counts if a program ended on it, and nothing shows that the job went on.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.analysis.running_tests import running_by_time
from ci_gpu.inprocess.symptoms import STATUSES_OF_OTHER_COMMANDS, SYMPTOMS
from ci_gpu.model.records import Failure
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import TestReport

# A process that ended outside any test is blamed only if the job, or another of its processes, failed this
# soon after it. torchrun gives the other ranks 30 s to end.
_FAILS_WITHIN_NS = 60 * NS_PER_S
# Ranks fail with these errors when they give up waiting for another rank, which can take any time.
_AFTER_WAITING = ("collective_timeout", "peer_lost")


class JobFailure(NamedTuple):
    """When and how the job's work failed."""

    time_ns: int
    exit_status: int | None


def lasting_errors(
    evidence: Evidence, failures: Sequence[FailureReport], went_wrong: Sequence[TestReport], end: JobFailure
) -> list[FailureReport]:
    """The errors that the job did not survive, by time. Errors from logs have no time, and come last.

    `went_wrong` has the tests that failed or never finished.
    """
    by_place = defaultdict(list)
    for failure in failures:
        by_place[failure.error.seen_in].append(failure)
    lasting = _of_failed_tests(evidence, by_place["test"], went_wrong)
    in_tests, outside_tests = sort_exits(evidence, by_place["exit"], went_wrong)
    lasting += _not_survived_by_tests(evidence, in_tests, lasting, went_wrong)
    lasting += _not_survived(evidence, outside_tests, lasting, end)
    lasting.sort(key=lambda failure: failure.error.time_ns)
    seen_kinds = {failure.error.failure for failure in (*by_place["test"], *by_place["exit"])}
    lasting_kinds = {failure.error.failure for failure in lasting}
    own_errors = [failure.error for failure in lasting]
    for failure in by_place["log"]:
        error = failure.error
        if error.failure == "unrecognized" or error.may_be_caught:
            continue
        # An error that was seen in its process has been judged there, with more evidence than a log has.
        # But only a log knows that the process was one of CTest's tests, which CTest always goes past.
        judged_kinds = lasting_kinds if error.is_in_failed_test else seen_kinds
        if error.failure in judged_kinds:
            continue
        if error.is_in_failed_test or not (own_errors or error.is_ignored):
            lasting.append(failure)
        else:
            lasting += _linked_to(failure, own_errors)
    return lasting


def _linked_to(failure: FailureReport, others: Sequence[Failure]) -> list[FailureReport]:
    """A list with the failure, if any error of another process can be its effect, and else an empty list.

    The failure becomes a guess if those errors only tell of some process's silence, as a timeout does.
    """
    error = failure.error
    pids = _pids_of(error)
    if any(pids.intersection(other.survived_pids) for other in others):
        return []
    effects = [other for other in others if other.is_about_other_process or _reports(other, error)]
    if not effects:
        return []
    is_guess = not any(_reports(other, error) and not other.is_guess for other in effects)
    return [failure._replace(error=error._replace(is_guess=is_guess))]


def _reports(later: Failure, earlier: Failure) -> bool:
    """Whether the later error shows that a process which it depended on has failed."""
    pids = _pids_of(earlier)
    if later.checked_pid and pids and later.checked_pid not in pids:  # It has checked another process.
        return False
    if later.is_check_of_process or later.failure in SYMPTOMS or _are_peers(earlier, later):
        return True
    return later.failure == earlier.failure != "unrecognized"  # passed on, as by `mp.spawn`


def _are_peers(one: Failure, other: Failure) -> bool:
    return None not in (one.rank, other.rank) and one.rank != other.rank


def _not_survived_by_tests(
    evidence: Evidence,
    exits: Sequence[FailureReport],
    of_tests: Sequence[FailureReport],
    went_wrong: Sequence[TestReport],
) -> list[FailureReport]:
    """The errors that ended a process of a failed test, and that the test's own failure points to."""
    by_test = defaultdict(list)
    for failure in (*of_tests, *exits):
        by_test[failure.error.test].append(failure.error)
    runners = {test.process for test in went_wrong}
    commands = {test.id for test in went_wrong if test.runner in ("command", "bazel")}
    lasting = []
    for failure in exits:
        error = failure.error
        # A client can notice that its server is gone before the server has reported why.
        others = [other for other in by_test[error.test] if other is not error]
        own_errors = [other for other in others if _is_of_runner(other, runners)]
        if _is_of_runner(error, runners):
            lasting.append(failure)
        elif any(_is_of_next_command(evidence, other, error) for other in others):
            continue
        elif own_errors:
            lasting += _linked_to(failure, own_errors)
        elif error.test not in commands:
            # The test hung or died. It is sure to have waited only for a rank, since the other ranks do.
            if error.rank is not None:
                lasting.append(failure)
        else:
            later = [other for other in others if other.time_ns >= error.time_ns]
            lasting += _linked_to(failure, later) if later else _passed_on(evidence, failure)
    return lasting


def _is_of_runner(error: Failure, runners: set[str | None]) -> bool:
    """Whether an error is a test's own, or has ended the process that runs the test."""
    return error.seen_in == "test" or (error.process in runners and error.child_pid is None)


def _of_failed_tests(
    evidence: Evidence, failures: Sequence[FailureReport], went_wrong: Sequence[TestReport]
) -> list[FailureReport]:
    """The errors of a kind that recurred in a test's last attempt, and errors from collecting modules."""
    if not failures:
        return []
    attempts = defaultdict(list)
    for test in went_wrong:
        attempts[test.id].append(test)
    errors = [failure.error for failure in failures]
    # A module that could not be collected has an error, and never ran.
    never_ran = {error.test for error in errors}.difference(test.id for test in evidence.report.tests)
    lasting = set()
    for error in errors:
        if error.test in never_ran or any(
            test.was_running_at(error.time_ns) for test in attempts[error.test]
        ):
            lasting.add(_key(error))
    return [failure for failure in failures if _key(failure.error) in lasting]


def _key(error: Failure) -> object:
    return error.test, error.failure, error.rank


def sort_exits(
    evidence: Evidence, exits: Sequence[FailureReport], went_wrong: Sequence[TestReport]
) -> tuple[list[FailureReport], list[FailureReport]]:
    """Returns the errors that ended a process of a failed test, and those that belong to no test.

    The errors of a test that passed are dropped.
    """
    if not exits:
        return [], []
    by_time = running_by_time(evidence.report.tests, (failure.error.time_ns for failure in exits))
    wrong_attempts = {(test.process, test.start_ns) for test in went_wrong}
    in_tests = []
    outside_tests = []
    for failure in exits:
        error = failure.error
        process = evidence.observed.python_processes.get(error.process)
        runner = process.test_process if process and process.test_process else error.process
        running = [test for test in by_time[error.time_ns] if test.process == runner]
        if not running:
            outside_tests.append(failure._replace(error=error._replace(test="")))
        elif (running[-1].process, running[-1].start_ns) in wrong_attempts:
            in_tests.append(failure._replace(error=error._replace(test=running[-1].id)))
    return in_tests, outside_tests


def _not_survived(
    evidence: Evidence, exits: Sequence[FailureReport], of_tests: Sequence[FailureReport], end: JobFailure
) -> list[FailureReport]:
    """The errors outside tests that the job's failure followed, directly or through other errors."""
    if not exits:
        return []
    passed = (test for test in evidence.report.tests if test.outcome == "passed")
    last_pass_ns = max((test.start_ns for test in passed), default=-1)
    lasting: list[FailureReport] = []
    for failure in reversed(exits):
        error = failure.error
        later = [other.error for other in (*of_tests, *lasting) if other.error.time_ns >= error.time_ns]
        # Other ranks may pass a few more tests before they need the rank that has ended.
        has_gone_on = error.rank is None and last_pass_ns > error.time_ns
        if has_gone_on or any(_is_of_next_command(evidence, other, error) for other in later):
            continue
        next_failure_ns = min((other.time_ns for other in later), default=end.time_ns)
        was_waited_for = any(other.failure in _AFTER_WAITING for other in later)
        if not was_waited_for and next_failure_ns - error.time_ns > _FAILS_WITHIN_NS:
            continue
        if later:
            lasting += _linked_to(failure, later)
        elif not _may_have_been_ignored(evidence, error, end):
            lasting += _passed_on(evidence, failure)
    return lasting


def _passed_on(evidence: Evidence, failure: FailureReport) -> list[FailureReport]:
    """A list with the failure, if the scripts above its process may have failed with it. Else an empty list.

    A Python program may have, if it has exited without collecting another child. That is only a guess, since
    `sys.exit(1)` looks like `sys.exit(child.returncode)`, unless the program is tox.
    """
    if failure.error.is_ignored:
        return []
    pids = _pids_of(failure.error)
    if not pids:  # This saves a pass over the processes.
        return [failure]
    drivers = [process for process in evidence.observed.python_processes if process.last_failed_pid in pids]
    if pids != {driver.last_failed_pid for driver in drivers}:
        return []
    is_guess = not all(driver.is_tox for driver in drivers)
    return [failure._replace(error=failure.error._replace(is_guess=is_guess))]


def _pids_of(error: Failure) -> set[int]:
    """The pids by which the Python programs above a failed process know of its failure."""
    return set(error.pids_under_python) if error.child_pid is None else {error.child_pid}


def _may_have_been_ignored(evidence: Evidence, error: Failure, end: JobFailure) -> bool:
    """Whether the job's script may have gone past a failed process, as with `|| true`."""
    if error.rank is not None:
        return False
    process = evidence.observed.python_processes.get(error.process)
    if process and process.has_script_gone_on:
        return True
    is_exception = error.failure not in ("signal", "killed")
    return is_exception and end.exit_status in STATUSES_OF_OTHER_COMMANDS


def _is_of_next_command(evidence: Evidence, later: Failure, earlier: Failure) -> bool:
    """Whether the later error is in a process that the job started after the earlier error."""
    process = evidence.observed.python_processes.get(later.process)
    return not _are_peers(later, earlier) and process is not None and process.time_ns > earlier.time_ns
