"""Finds the tests that a run skipped although they used the GPU in earlier runs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ci_gpu.baseline.addresses import shared_id
from ci_gpu.baseline.figures import Figures
from ci_gpu.report.types import Report

SKIPPED = "gpu_tests_skipped"  # The code of the finding about skipped GPU tests.
# Findings that are unreliable when GPU tests were skipped.
SIZING_ADVICE = ("unused_device", "mostly_idle", "fits_smaller")
_SEPARATOR = re.compile(r"/|::|\[")
# pytest uses NOTSET as the id of a test whose parameter list is empty.
_NO_PARAMETERS = re.compile(r"\[(?:.*-)?NOTSET(?:-.*)?\]$")
_ROOT_FOLDER = "."


class SkippedTests:
    """The tests that a run skipped. A skipped folder, file or class covers every test inside it."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.counts = Counter(map(shared_id, ids))
        self._parents = {_NO_PARAMETERS.sub("", name) for name in self.counts}

    def __contains__(self, name: str) -> bool:
        return shared_id(name) in self.counts or self.has_parent_of(name)

    def has_parent_of(self, name: str) -> bool:
        """Whether the test's folder, file or class was skipped, so that pytest never collected the test."""
        if _ROOT_FOLDER in self._parents:
            return True
        return any(name[: found.start()] in self._parents for found in _SEPARATOR.finditer(name))


def skipped_ids(report: Report) -> frozenset[str]:
    """Returns the ids of all tests that the run skipped."""
    return frozenset(test.id for test in report.tests if test.outcome == "skipped")


def has_skipped_finding(report: Report) -> bool:
    """Whether the report has a finding about skipped GPU tests, even an ignored finding."""
    return any(finding.code == SKIPPED for finding in (*report.findings, *report.ignored_findings))


def skipped_gpu_tests(
    skipped: Iterable[str], ran: Iterable[str], earlier: Iterable[Mapping[str, Figures]]
) -> list[str]:
    """Lists the tests in `skipped` that used the GPU in one of the `earlier` runs, and are not in `ran`.

    Ids are counted rather than put in a set, because tests can share an id once object addresses are removed.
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
