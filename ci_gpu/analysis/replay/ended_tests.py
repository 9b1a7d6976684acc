"""Where the reports of a run's tests go."""

from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.report.types import FixtureReport, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_UNREMARKABLE = ("passed", "skipped", "xfailed", "xpassed")
_MAX_NOTABLE = 2000
_MAX_FOR_MEMORY = 5000
_MAX_FIXTURES = 50_000


class EndedTests:
    """A sidecar that sends no test spans keeps only those that a verdict or a finding may name or weigh."""

    def __init__(self, tally: Tally, stall_after_ns: int) -> None:
        self.reports = tally.tests
        self._tally = tally
        self._stall_after_ns = stall_after_ns
        self._workers: dict[str, int] = {}
        self._failed: set[str] = set()
        self._memory_count = 0  # of the reports that are kept only for their memory

    def worker_of(self, process: str | None) -> int | None:
        """The number of a process that runs tests."""
        if process is None:
            return None
        if process not in self._workers:
            self._workers[process] = self._tally.worker_count
            self._tally.worker_count += 1
        return self._workers[process]

    def add_fixture(self, fixture: FixtureReport) -> None:
        """Of a fixture that one process sets up several times, the largest is kept."""
        fixtures = self._tally.fixtures
        key = (fixture.id, fixture.worker)
        if key in fixtures:
            fixtures[key] = max(fixtures[key], fixture, key=lambda each: each.memory_kept_bytes)
        elif self._tally.keeps_all_tests and len(fixtures) < _MAX_FIXTURES:
            fixtures[key] = fixture

    def add(self, report: TestReport, *, is_measured: bool) -> int | None:
        """Returns its place among the `reports`, if it is kept."""
        self._tally.unmeasured_tests += not is_measured and report.outcome != "skipped"
        self._tally.skipped_tests += report.outcome == "skipped"
        if not self._tally.keeps_all_tests and not self._is_notable(report):
            # The findings on sizes and on leaks weigh all tests that took memory.
            if not is_measured or _took_nothing(report) or self._memory_count >= _MAX_FOR_MEMORY:
                return None
            self._memory_count += 1
        self.reports.append(report)
        return len(self.reports) - 1

    def _is_notable(self, report: TestReport) -> bool:
        if len(self.reports) - self._memory_count >= _MAX_NOTABLE:
            return False
        if report.outcome not in _UNREMARKABLE:
            self._failed.add(report.id)
        return self._may_be_named(report)

    def _may_be_named(self, report: TestReport) -> bool:
        return (
            report.id in self._failed
            or (report.duration_ns or 0) >= self._stall_after_ns
            or (report.memory_left_bytes or 0) > MEMORY_NOISE_BYTES
            or self._tally.has_hardware_fault
        )


def _took_nothing(report: TestReport) -> bool:
    """False too for a test whose figures are yet to be settled."""
    if report.memory_need_bytes and report.memory_need_basis != "sampled":
        return False  # its counters show that it allocated, however little
    return report.memory_need_bytes is not None and report.memory_need_bytes <= MEMORY_NOISE_BYTES
