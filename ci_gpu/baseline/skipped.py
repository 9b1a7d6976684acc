"""Finds the tests that use the GPU in earlier runs, and that a run has skipped."""

from collections import Counter
from collections.abc import Iterable

from ci_gpu.analysis.report import Report
from ci_gpu.baseline.addresses import shared_id
from ci_gpu.baseline.figures import Figures

SKIPPED = "gpu_tests_skipped"
SIZING_ADVICE = ("unused_device", "mostly_idle", "fits_smaller")  # findings that the skipped could overturn


def skipped_ids(report: Report) -> frozenset[str]:
    """The ids of all tests that the run skipped."""
    return frozenset(test.id for test in report.tests if test.outcome == "skipped")


def has_skipped_finding(report: Report) -> bool:
    """Whether the report itself says that GPU tests were skipped, even if the user does not want to hear."""
    return any(finding.code == SKIPPED for finding in (*report.findings, *report.ignored_findings))


def skipped_gpu_tests(
    skipped: Iterable[str], ran: Iterable[str], earlier: Iterable[Iterable[tuple[str, Figures]]]
) -> list[str]:
    """Those of `skipped` that used the GPU in one of the `earlier` runs, and did not run after all.

    Tests are counted, since several can have one id once their addresses are gone.
    """
    skipped_counts = Counter(map(shared_id, skipped))
    if not skipped_counts:
        return []
    used_gpu = Counter[str]()
    for tests in earlier:
        used_gpu |= _counts_among(skipped_counts, (name for name, figures in tests if figures.uses_gpu))
    missing = used_gpu - _counts_among(skipped_counts, ran)
    return sorted((missing & skipped_counts).elements())


def _counts_among(wanted: Counter[str], names: Iterable[str]) -> Counter[str]:
    return Counter(name for name in map(shared_id, names) if name in wanted)
