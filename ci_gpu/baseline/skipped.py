"""Finds the tests that use the GPU in earlier runs, and that a run has skipped."""

import re
from collections import Counter
from collections.abc import Iterable

from ci_gpu.baseline.addresses import shared_id
from ci_gpu.baseline.figures import Figures
from ci_gpu.report.types import Report

SKIPPED = "gpu_tests_skipped"
SIZING_ADVICE = ("unused_device", "mostly_idle", "fits_smaller")  # findings that the skipped could overturn
_SEPARATOR = re.compile(r"/|::|\[")
_NO_PARAMETERS = re.compile(r"\[(?:.*-)?NOTSET(?:-.*)?\]$")  # pytest's id when a list of them is empty
_ROOT_FOLDER = "."


class SkippedTests:
    """What a run skipped. A folder, a file or a class that skips itself stands for all the tests in it."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.counts = Counter(map(shared_id, ids))
        self._parents = {_NO_PARAMETERS.sub("", name) for name in self.counts}

    def __contains__(self, name: str) -> bool:
        return shared_id(name) in self.counts or self.has_parent_of(name)

    def has_parent_of(self, name: str) -> bool:
        """Whether the test was skipped before pytest learned its id."""
        if _ROOT_FOLDER in self._parents:
            return True
        return any(name[: found.start()] in self._parents for found in _SEPARATOR.finditer(name))


def skipped_ids(report: Report) -> frozenset[str]:
    """The ids of all tests that the run skipped."""
    return frozenset(test.id for test in report.tests if test.outcome == "skipped")


def has_skipped_finding(report: Report) -> bool:
    """Whether the report itself says that GPU tests were skipped, even if the user does not want to hear."""
    return any(finding.code == SKIPPED for finding in (*report.findings, *report.ignored_findings))


def skipped_gpu_tests(
    skipped: Iterable[str], ran: Iterable[str], earlier: Iterable[Iterable[tuple[str, Figures]]]
) -> list[str]:
    """The tests in `skipped` that used the GPU in one of the `earlier` runs, and did not run after all.

    Tests are counted, since several can have one id once their addresses are gone.
    """
    wanted = SkippedTests(skipped)
    if not wanted.counts:
        return []
    used_gpu = Counter[str]()
    for tests in earlier:
        used_gpu |= _counts_among(wanted, (name for name, figures in tests if figures.uses_gpu))
    missing = used_gpu - _counts_among(wanted, ran)
    in_parents = Counter({name: number for name, number in missing.items() if wanted.has_parent_of(name)})
    return sorted((in_parents | (missing & wanted.counts)).elements())


def _counts_among(wanted: SkippedTests, names: Iterable[str]) -> Counter[str]:
    return Counter(name for name in map(shared_id, names) if name in wanted)
