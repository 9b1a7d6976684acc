"""Judges the crashes that a parent process has seen, such as tox's command or a worker of xdist.

A parent sees a crash only when it collects the child's status. That can be long after the crash, and the
parent may not mind it.
"""

from collections.abc import Sequence

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.model.records import Failure
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import TestReport

# A parent that gives up because of a crash does so at once.
_GIVES_UP_WITHIN_NS = 10 * NS_PER_S


def place_crashes(evidence: Evidence, failures: Sequence[FailureReport]) -> list[FailureReport]:
    """The errors, with each child's crash given its rank, and moved to the test that the child died in.

    A crash is left out if its parent then failed with an error that names the signal, and so says more.
    """
    if all(failure.error.child_pid is None for failure in failures):
        return list(failures)
    children = {(each.parent, _pid(each.process)): each for each in evidence.observed.python_processes}
    last_tests = {test.process: test for test in evidence.report.tests}
    workers = {test.process for test in evidence.report.tests if test.overlapped}
    next_errors: dict[str | None, Failure] = {}  # by process
    placed = []
    for failure in reversed(failures):
        error = failure.error
        if error.child_pid is None:
            next_errors[error.process] = error
            placed.append(failure)
            continue
        if error.process in next_errors and next_errors[error.process].signal == error.signal:
            continue
        if child := children.get((error.process, error.child_pid)):
            error = error._replace(rank=child.rank)
            last_test = last_tests.get(child.process)
            if last_test and not last_test.finished:
                error = _in_test(error, last_test)
            elif child.process in workers:
                continue  # xdist does not mind a worker that crashes after its tests
        placed.append(failure._replace(error=error))
    return placed[::-1]


def without_harmless_crashes(lasting: Sequence[FailureReport], end_ns: int) -> list[FailureReport]:
    """Leaves out the children that crashed outside tests, unless the job's failure began with that.

    Processes often crash while they shut down after an earlier error.
    """
    timed = [failure.error for failure in lasting if failure.error.seen_in != "log"]
    own_errors_ns = [error.time_ns for error in timed if not _is_crash_outside_tests(error)]
    failed_ns = min(own_errors_ns, default=end_ns)

    def is_harmless(error: Failure) -> bool:
        return _is_crash_outside_tests(error) and not 0 <= failed_ns - error.time_ns <= _GIVES_UP_WITHIN_NS

    return [failure for failure in lasting if not is_harmless(failure.error)]


def _is_crash_outside_tests(error: Failure) -> bool:
    return error.child_pid is not None and not error.test


def _in_test(crash: Failure, test: TestReport) -> Failure:
    time_ns = min(crash.time_ns, test.end_ns)
    return crash._replace(time_ns=time_ns, test=test.id, process=test.process, seen_in="test")


def _pid(identity: str) -> int | None:
    pid = identity.partition(":")[0]
    return int(pid) if pid.isdecimal() else None
