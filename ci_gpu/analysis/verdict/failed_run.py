"""The failed run, in the form that each of the verdict's causes examines."""

from collections.abc import Iterable, Sequence

from ci_gpu.analysis.evidence import Evidence, moment
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.analysis.verdict.crashed_children import place_crashes, without_harmless_crashes
from ci_gpu.analysis.verdict.first_cause import first_cause
from ci_gpu.analysis.verdict.lasting_errors import JobFailure, lasting_errors
from ci_gpu.inprocess.symptoms import SYMPTOMS
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.records import Failure
from ci_gpu.report.outcomes import lasting_failures
from ci_gpu.report.types import RunReport, Stretch, TestReport


class FailedRun:
    """A failed run, with the tests and errors that contributed to the failure."""

    def __init__(self, evidence: Evidence, run: RunReport) -> None:
        self.evidence = evidence
        self.report = evidence.report
        self.run = run
        self.end_ns = run.start_ns + run.duration_ns
        # The attempts that failed or never finished, by end time. An id occurs once for each rank.
        self.tests = lasting_failures(test for test in self.report.tests if self.covers(test.start_ns))
        self.failed_tests = [test for test in self.tests if test.has_failed]
        # Every error that was recorded, and those among them that the job did not survive.
        recorded = [each for each in evidence.observed.failures if self.covers(each.error.time_ns)]
        self.all_failures = place_crashes(evidence, recorded)
        end = JobFailure(self._failed_at_ns(), run.exit_status)
        lasting = lasting_errors(evidence, self.all_failures, self.tests, end)
        self.failures = without_harmless_crashes(lasting, end.time_ns)
        self.first_cause = first_cause(evidence, self.failures)
        self.oom_kills_ns = list(filter(self.covers, evidence.observed.host.oom_kills_ns))

    def covers(self, time_ns: int) -> bool:
        """Whether the time lies in this run."""
        return self.run.start_ns <= time_ns <= self.end_ns

    def caused_by(self, *kinds: str) -> list[FailureReport]:
        """The errors of the first cause's kind, if that is one of `kinds`. The first cause comes first."""
        cause = self.first_cause
        if cause is None or cause.error.failure not in kinds:
            return []
        alike = [failure for failure in self.failures if failure.error.failure == cause.error.failure]
        return [cause, *(failure for failure in alike if failure is not cause)]

    def tests_of(self, failures: Sequence[FailureReport]) -> tuple[str, ...]:
        """The ids of the tests that had these errors. An error outside tests gets the tests that died."""
        ids = distinct(failure.error.test for failure in failures if failure.error.test)
        return ids or distinct(test.id for test in self.tests if not test.finished)

    def victims_of(self, cause: Failure) -> list[str]:
        """The ids of the tests that failed because the error's process had failed or ended."""
        ids = []
        for error in (failure.error for failure in self.failures):
            is_of_peer = None not in (cause.rank, error.rank) and error.failure in SYMPTOMS
            if is_of_peer and error.time_ns >= cause.time_ns:
                ids.append(error.test)
        if cause.rank is not None:  # the launcher ends the other ranks
            ids += [test.id for test in self.tests if not test.finished and test.end_ns >= cause.time_ns]
        return ids

    def other_failures(self, explained_ids: Sequence[str]) -> str:
        """A sentence about the failed tests that a cause does not explain. It is empty if there are none."""
        explained = set(explained_ids)
        ids = distinct(test.id for test in self.failed_tests if test.id not in explained)
        if not ids:
            return ""
        names = listing(list(map(quoted, ids)), 2)
        if not explained:  # the cause was outside the tests, and may or may not have failed them
            return f" {count(len(ids), 'test')} failed: {names}."
        return f" {count(len(ids), 'more test')} failed for another reason: {names}."

    def _failed_at_ns(self) -> int:
        """When the job's work failed. The sampler may have run on for a while."""
        phases = [phase for phase in self.report.phases if phase.name == self.run.failed_phase]
        phase_ends_ns = [phase.end_ns for phase in phases if self.covers(phase.start_ns)]
        return min(known([self.end_ns, self.run.cancelled_ns, *phase_ends_ns[-1:]]))


def distinct(ids: Iterable[str]) -> tuple[str, ...]:
    """The ids in their order, without repeats."""
    return tuple(dict.fromkeys(ids))


def ranks_of(sources: Iterable[Failure | TestReport]) -> tuple[int, ...] | None:
    """The ranks of some errors or tests, in ascending order. None if they have none."""
    return tuple(sorted(set(known(source.rank for source in sources)))) or None


def time_of(error: Failure) -> Stretch | None:
    """When an error happened. That is unknown for an error from a log."""
    return None if error.seen_in == "log" else moment(error.time_ns)


def subject_of(error: Failure) -> str:
    """Says who had an error, to begin a sentence: 'Test "a" on rank 1', "Rank 1" or "A process"."""
    if error.seen_in == "test":
        test = f"Test {quoted(error.test)}"
        return test if error.rank is None else f"{test} on rank {error.rank}"
    who = "a process" if error.rank is None else f"rank {error.rank}"
    if error.seen_in == "log":
        return f"A log shows that {who}"
    return who.capitalize() + (f" of test {quoted(error.test)}" if error.test else "")
