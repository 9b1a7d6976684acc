"""The failed run, in the form that each of the verdict's causes examines."""

from collections.abc import Sequence
from math import inf
from operator import attrgetter

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import RunReport, TestReport


class FailedRun:
    """A failed run, with the tests and errors that contributed to the failure."""

    def __init__(self, evidence: Evidence, run: RunReport) -> None:
        self.evidence = evidence
        self.report = evidence.report
        self.run = run
        self.end_ns = run.start_ns + run.duration_ns
        self.tests = self._last_attempts()  # the tests that failed or never finished, by end time
        self.failed_tests = [test for test in self.tests if test.has_failed]
        self.failures = self._lasting_failures()
        self.oom_kills_ns = list(filter(self.covers, evidence.observed.host.oom_kills_ns))

    def covers(self, time_ns: int) -> bool:
        """Whether the time lies in this run."""
        return self.run.start_ns <= time_ns <= self.end_ns

    def other_failures(self, explained_ids: Sequence[str]) -> str:
        """A sentence about the failed tests that a cause does not explain. It is empty if there are none."""
        explained = set(explained_ids)
        names = [quoted(test.id) for test in self.failed_tests if test.id not in explained]
        if not names:
            return ""
        return f" {count(len(names), 'more test')} failed for another reason: {listing(names, 2)}."

    def _last_attempts(self) -> list[TestReport]:
        """The last attempt of each test that failed or never finished, unless a rerun passed."""
        went_wrong: dict[str, TestReport] = {}
        # Packed tests that ran out of memory in parallel, and whose rerun never happened.
        never_run_again: dict[str, TestReport] = {}
        for test in self.report.tests:
            if not self.covers(test.start_ns):
                continue
            never_run_again.pop(test.id, None)
            if test.packing and test.outcome == "rerun":
                never_run_again[test.id] = test._replace(outcome="failed")
            elif test.has_failed or not test.finished:
                went_wrong[test.id] = test
            elif test.outcome == "passed":
                went_wrong.pop(test.id, None)
        # Count these as failed only if no other test failed. Otherwise the session may have stopped early, as
        # with -x, before their reruns.
        if not any(test.has_failed for test in went_wrong.values()):
            went_wrong |= never_run_again
        return sorted(went_wrong.values(), key=attrgetter("end_ns"))

    def _lasting_failures(self) -> list[FailureReport]:
        """The errors of a kind that recurred in a test's last attempt, and errors from collecting modules."""
        failures = [
            failure for failure in self.evidence.observed.failures if self.covers(failure.error.time_ns)
        ]
        if not failures:
            return []
        errors = [failure.error for failure in failures]
        last_starts_ns = {test.id: test.start_ns for test in self.tests}
        # A module that could not be collected has an error, and never ran.
        never_ran = {error.test for error in errors}.difference(test.id for test in self.report.tests)
        lasting = set()
        for error in errors:
            is_of_last_attempt = error.time_ns >= last_starts_ns.get(error.test, inf)
            if is_of_last_attempt or error.test in never_ran:
                lasting.add((error.test, error.failure))
        return [failure for failure in failures if (failure.error.test, failure.error.failure) in lasting]
