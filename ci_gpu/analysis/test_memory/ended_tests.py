"""Collects the reports of the tests that have ended."""

from operator import attrgetter

from ci_gpu.analysis.figures import exceeds, reaches
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.model.records import Mark
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import FixtureReport, KeptTensors, Leak, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_UNREMARKABLE_OUTCOMES = ("passed", "skipped", "xfailed", "xpassed")
_MAX_NOTABLE_TESTS = 2000
_MAX_TESTS_FOR_MEMORY = 5000
_MAX_FIXTURES = 50_000
_MAX_KEPT_TENSORS = 20_000  # tests and fixtures


class TalliedTests:
    """The test results of all runs. If `keeps_all` is false, only selected tests' reports are kept."""

    def __init__(self, *, keeps_all: bool, plain_up_to: int) -> None:
        self.keeps_all = keeps_all
        self.reports = PackedList(TestReport, plain_up_to=plain_up_to)  # in the order of their adding
        self.fixtures: dict[tuple[str, int], FixtureReport] = {}  # by id and worker
        self.leaks: list[Leak] = []
        self.kept_tensors: list[KeptTensors] = []
        self.failures: list[FailureReport] = []
        self.worker_count = 0
        self.skipped_count = 0
        self.unmeasured_count = 0  # tests that ran, but were not measured
        self.is_packed = False
        self.workers_starts_ns: list[int] = []
        # After such a fault the verdict may depend on any test, so all are kept.
        self.has_seen_hardware_fault = False


class EndedTests:
    """Adds one run's tests to the tally.

    A sidecar that sends no test spans keeps only the reports that a verdict or a finding may need.
    """

    def __init__(self, tallied: TalliedTests, stall_after_ns: int) -> None:
        self.reports = tallied.reports
        self._tallied = tallied
        self._stall_after_ns = stall_after_ns
        self._workers: dict[str, int] = {}  # by process
        self._failed_ids: set[str] = set()
        self._kept_for_memory_count = 0
        self._counted_on_ranks: set[int] = set()  # hashes, which take far less memory than ids

    def worker_of(self, process: str | None) -> int | None:
        """The worker number of a process that runs tests. A new process gets the next free number."""
        if process is None:
            return None
        if process not in self._workers:
            self._workers[process] = self._tallied.worker_count
            self._tallied.worker_count += 1
        return self._workers[process]

    def add_fixture(self, fixture: FixtureReport) -> None:
        """Records a shared fixture's set-up. If a process repeats it, the one that kept most is recorded."""
        if not self._tallied.keeps_all:
            return
        fixtures = self._tallied.fixtures
        key = (fixture.id, fixture.worker)
        if key in fixtures:
            fixtures[key] = max(fixtures[key], fixture, key=attrgetter("memory_kept_bytes"))
        elif len(fixtures) < _MAX_FIXTURES:
            fixtures[key] = fixture

    def add_tensors(self, name: str, worker: int | None, mark: Mark) -> None:
        """Records the tensors that a test or a shared fixture left allocated, and what it released."""
        if not mark.counters:
            return
        recorded = self._tallied.kept_tensors
        if worker is None or not self._tallied.keeps_all or len(recorded) >= _MAX_KEPT_TENSORS:
            return
        tensors = [pair for counters in mark.counters for pair in counters.kept_tensors if pair]
        released_bytes = max((counters.released_bytes for counters in mark.counters), default=0)
        if tensors or released_bytes:
            sizes_bytes = tuple(pair[0] for pair in tensors)
            counts = tuple(pair[-1] for pair in tensors)
            recorded.append(KeptTensors(name, worker, sizes_bytes, counts, released_bytes))

    def add(self, report: TestReport, *, is_measured: bool) -> None:
        """Counts a test, and keeps its report if that is needed."""
        if report.outcome == "skipped":
            self._tallied.skipped_count += self._is_first_rank_to("skip", report)
        elif not is_measured:
            self._tallied.unmeasured_count += self._is_first_rank_to("go unmeasured", report)
        if self._tallied.keeps_all or self._chooses(report, is_measured=is_measured):
            self.reports.append(report)

    def _is_first_rank_to(self, event: str, report: TestReport) -> bool:
        """Whether no other rank has been counted for this test and event, so that the test counts once."""
        if report.rank is None:
            return True
        key = hash((event, report.id))
        is_first = key not in self._counted_on_ranks
        self._counted_on_ranks.add(key)
        return is_first

    def _chooses(self, report: TestReport, *, is_measured: bool) -> bool:
        """Decides whether to keep a report when `keeps_all` is false."""
        if self._is_notable(report):
            return True
        # The findings about sizing and leaks need every test that used memory.
        if not is_measured or _took_nothing(report):
            return False
        if self._kept_for_memory_count >= _MAX_TESTS_FOR_MEMORY:
            return False
        self._kept_for_memory_count += 1
        return True

    def _is_notable(self, report: TestReport) -> bool:
        """Whether a verdict or a finding may name the test."""
        if len(self.reports) - self._kept_for_memory_count >= _MAX_NOTABLE_TESTS:
            return False
        if report.outcome not in _UNREMARKABLE_OUTCOMES:
            self._failed_ids.add(report.id)
        if report.id in self._failed_ids:  # keep reruns of a failed test too, since a rerun may have passed
            return True
        if self._tallied.has_seen_hardware_fault:
            return True
        may_have_stalled = reaches(report.duration_ns, self._stall_after_ns)
        return may_have_stalled or exceeds(report.memory_left_bytes, MEMORY_NOISE_BYTES)


def _took_nothing(report: TestReport) -> bool:
    """Whether the test is known to have taken no memory."""
    if report.memory_need_bytes is None:
        return False
    if report.memory_need_basis == "sampled":
        return report.memory_need_bytes <= MEMORY_NOISE_BYTES
    return report.memory_need_bytes == 0  # counters show any allocation, however small
