"""Works out which failures of tests last, and which were replaced by a rerun.

A report has a `TestReport` for each attempt of a test on each rank. A later attempt with the same id is not
always a rerun: it may belong to another rank, or to another command that runs the test with other settings.
"""

from collections.abc import Iterable
from operator import attrgetter

from ci_gpu.inprocess.constants import RERUNS
from ci_gpu.report.types import TestReport


def lasting_failures(tests: Iterable[TestReport]) -> list[TestReport]:
    """Returns the attempts that failed or never finished, and that no rerun replaced, in order of their ends.

    `tests` must be in order of their starts. An id occurs once for each rank or command in which it failed.
    """
    went_wrong = _Attempts()
    # Packed tests that ran out of memory in parallel, and whose rerun never happened.
    never_run_again = _Attempts()
    for test in tests:
        never_run_again.drop_those_repeated_by(test)
        if test.outcome not in ("skipped", "rerun"):
            went_wrong.drop_those_repeated_by(test)
        if test.has_failed or not test.finished:
            went_wrong.add(test)
        elif test.packing and test.outcome == "rerun":
            never_run_again.add(test)
    lasting = went_wrong.as_list()
    # Count these as failed only if no other test failed. Otherwise the session may have stopped early, as
    # with -x, before their reruns.
    if not any(test.has_failed for test in lasting):
        lasting += [test._replace(outcome="failed") for test in never_run_again.as_list()]
    return sorted(lasting, key=attrgetter("end_ns"))


class _Attempts:
    """Attempts of tests that a rerun may yet replace."""

    def __init__(self) -> None:
        self._by_id_and_rank: dict[tuple[str, int | None], list[TestReport]] = {}

    def add(self, attempt: TestReport) -> None:
        self._by_id_and_rank.setdefault((attempt.id, attempt.rank), []).append(attempt)

    def drop_those_repeated_by(self, later: TestReport) -> None:
        if attempts := self._by_id_and_rank.get((later.id, later.rank)):
            attempts[:] = [earlier for earlier in attempts if not _is_rerun(later, earlier)]

    def as_list(self) -> list[TestReport]:
        return [attempt for attempts in self._by_id_and_rank.values() for attempt in attempts]


def _is_rerun(later: TestReport, earlier: TestReport) -> bool:
    """Whether an attempt repeats an earlier attempt that has the same id and rank."""
    if later.session in (None, RERUNS):
        # Two attempts that ran at the same time are no rerun. An unfinished attempt has no true end.
        return later.start_ns >= earlier.end_ns or not earlier.finished
    # A runner that repeats a test calls the earlier attempt "rerun", unless that attempt's process died.
    return later.session == earlier.session and earlier.outcome in ("rerun", None)
