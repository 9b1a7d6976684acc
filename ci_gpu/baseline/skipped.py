"""Finds the tests that a run has skipped, though they used the GPU in earlier runs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ci_gpu.baseline.addresses import shared_id
from ci_gpu.baseline.figures import Figures
from ci_gpu.report.types import Report

SKIPPED = "gpu_tests_skipped"  # the code of the finding
SIZING_ADVICE = ("unused_device", "mostly_idle", "fits_smaller")  # findings that skipped tests put in doubt
_SEPARATOR = re.compile(r"/|::|\[")
_NO_PARAMETERS = re.compile(r"\[(?:.*-)?NOTSET(?:-.*)?\]$")  # pytest's id when a list of them is empty
_ROOT_FOLDER = "."


class SkippedTests:
    """The tests that a run skipped. A folder, a file or a class that skips itself stands for all in it."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.counts = Counter(map(shared_id, ids))
        self._parents = {_NO_PARAMETERS.sub("", name) for name in self.counts}

    def __contains__(self, name: str) -> bool:
        return shared_id(name) in self.counts or self.has_parent_of(name)

    def has_parent_of(self, name: str) -> bool:
        """Whether the test's folder, file or class was skipped, so that pytest never learned its id."""
        if _ROOT_FOLDER in self._parents:
            return True
        return any(name[: found.start()] in self._parents for found in _SEPARATOR.finditer(name))


def skipped_ids(report: Report) -> frozenset[str]:
    """Returns the ids of all tests that the run skipped."""
    return frozenset(test.id for test in report.tests if test.outcome == "skipped")


def has_skipped_finding(report: Report) -> bool:
    """Whether the report itself says that GPU tests were skipped, even in a finding that is ignored."""
    return any(finding.code == SKIPPED for finding in (*report.findings, *report.ignored_findings))


def skipped_gpu_tests(
    skipped: Iterable[str], ran: Iterable[str], earlier: Iterable[Mapping[str, Figures]]
) -> list[str]:
    """Lists the tests in `skipped` that used the GPU in one of the `earlier` runs, and are not in `ran`.

    Tests are counted, since several can have one id once their addresses are gone.
    """
    skipped_tests = SkippedTests(skipped)
    if not skipped_tests.counts:
        return []
    used_gpu = Counter[str]()
    for tests in earlier:
        used_gpu |= _counts_among(
            skipped_tests, (name for name, figures in tests.items() if figures.uses_gpu)
        )
    missing = used_gpu - _counts_among(skipped_tests, ran)
    with_parent = Counter(
        {name: number for name, number in missing.items() if skipped_tests.has_parent_of(name)}
    )
    by_own_id = missing & skipped_tests.counts
    return sorted((with_parent | by_own_id).elements())


def _counts_among(skipped_tests: SkippedTests, names: Iterable[str]) -> Counter[str]:
    return Counter(name for name in map(shared_id, names) if name in skipped_tests)
