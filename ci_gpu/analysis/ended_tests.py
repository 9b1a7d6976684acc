"""Where the reports of a run's tests go."""

from ci_gpu.analysis.report import TestReport
from ci_gpu.analysis.tally import Tally
from ci_gpu.analysis.thresholds import MEMORY_NOISE_BYTES

_UNREMARKABLE = ("passed", "skipped", "xfailed", "xpassed")
_MAX_NOTABLE = 2000


class EndedTests:
    """A sidecar that sends no test spans keeps only those that a verdict or a finding may name."""

    def __init__(self, tally: Tally, stall_after_ns: int) -> None:
        self.reports = tally.tests
        self._tally, self._stall_after_ns = tally, stall_after_ns
        self._failed: set[str] = set()

    def add(self, report: TestReport, *, is_measured: bool) -> int | None:
        """Returns its place among the `reports`, if it is kept."""
        self._tally.unmeasured_tests += not is_measured and report.outcome != "skipped"
        self._tally.skipped_tests += report.outcome == "skipped"
        if not self._tally.keeps_all_tests:
            if len(self.reports) >= _MAX_NOTABLE:
                return None
            if report.outcome not in _UNREMARKABLE:
                self._failed.add(report.id)
            elif not self._may_be_named(report):
                return None
        self.reports.append(report)
        return len(self.reports) - 1

    def _may_be_named(self, report: TestReport) -> bool:
        return (
            report.id in self._failed
            or (report.duration_ns or 0) >= self._stall_after_ns
            or (report.memory_left_bytes or 0) > MEMORY_NOISE_BYTES
            or self._tally.has_hardware_fault
        )
