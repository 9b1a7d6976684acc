"""What the causes look at."""

from collections.abc import Sequence

from ci_gpu.analysis.findings.evidence import Evidence
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import FailureReport, RunReport, TestReport


class FailedRun:
    """A run that failed, and the tests and errors that had a part in that."""

    def __init__(self, evidence: Evidence, run: RunReport) -> None:
        self.evidence = evidence
        self.report = evidence.report
        self.run = run
        self.name = evidence.name
        self.start_ns = run.start_ns
        self.end_ns = run.start_ns + run.duration_ns
        self.tests = self._last_attempts()  # those that failed or never ended, in the order of their ends
        self.errors = self._errors()

    @property
    def failed_tests(self) -> list[TestReport]:
        return [test for test in self.tests if test.has_failed]

    def covers(self, time_ns: int) -> bool:
        return self.start_ns <= time_ns <= self.end_ns

    def besides(self, explained: Sequence[str]) -> str:
        """A sentence about the failed tests that a cause does not explain."""
        known = set(explained)
        others = [quoted(test.id) for test in self.failed_tests if test.id not in known]
        return f" {count(len(others), 'more test')} failed for another reason: {listing(others, 2)}." * bool(
            others
        )

    def _last_attempts(self) -> list[TestReport]:
        """A test that passed when it was run again is not why the job failed."""
        latest: dict[str, TestReport] = {}
        withheld: dict[str, TestReport] = {}  # refused memory beside others, and never run alone
        for test in self.report.tests:
            if self.covers(test.start_ns):
                withheld.pop(test.id, None)
                if test.packing and test.outcome == "rerun":
                    withheld[test.id] = test._replace(outcome="failed")
                elif test.has_failed or not test.finished:
                    latest[test.id] = test
                elif test.outcome == "passed":
                    latest.pop(test.id, None)
        # After a failure that counted, as under -x, they are merely not run.
        if not any(test.has_failed for test in latest.values()):
            latest |= withheld
        return sorted(latest.values(), key=lambda test: test.end_ns)

    def _errors(self) -> list[FailureReport]:
        """Those of the failed tests, and of modules that could not be collected."""
        errors = [each for each in self.report.failures if self.covers(each.error.time_ns)]
        if not errors:
            return []
        starts_ns = {test.id: test.start_ns for test in self.tests}
        named = {each.error.test for each in errors}
        were_run = {test.id for test in self.report.tests if test.id in named}
        lasting = {
            (error.test, error.failure)
            for error, *_ in errors
            if error.test not in were_run or error.time_ns >= starts_ns.get(error.test, self.end_ns + 1)
        }
        return [each for each in errors if (each.error.test, each.error.failure) in lasting]


def in_tests(ids: Sequence[str]) -> str:
    """To end a clause."""
    return f" in test{'s' * (len(ids) > 1)} {listing(list(map(quoted, ids)), most=2)}" if ids else ""
