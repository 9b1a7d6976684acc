"""Selects the tests for a table, and formats their figures."""

from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain
from operator import itemgetter

from ci_gpu.model.units import GIB
from ci_gpu.report.names import quoted, shorten, word
from ci_gpu.report.sections.amounts import UNKNOWN, shown_of, size
from ci_gpu.report.types import FixtureReport, Report, TestReport

_LEAST_NAMED_KEPT_BYTES = GIB


def heaviest(report: Report, most: int) -> list[TestReport]:
    """The tests that use the most memory, ranked by own memory, or by need if own memory is unknown."""
    return [test for _, test in nlargest(most, _with_sort_keys(report.tests), key=itemgetter(0))]


def title(report: Report, shown_count: int) -> str:
    """The table's heading, which notes when only the heaviest tests are shown."""
    return "Tests" + shown_of(shown_count, len(report.tests), "heaviest")


def has_own_memory(tests: Iterable[TestReport]) -> bool:
    """Whether any of these tests has a known own memory, in which case the table needs that column."""
    return any(test.memory_own_bytes is not None for test in tests)


def outcome(test: TestReport) -> str:
    """The test's outcome, in one word."""
    if test.outcome:
        return word(test.outcome, 10)
    return UNKNOWN if test.finished else "unfinished"


def need_basis(test: TestReport) -> str:
    """The basis of the test's need, as "lower bound", or "" if the need is unknown."""
    return word(test.memory_need_basis).replace("_", " ") if test.memory_need_basis else ""


def most_kept(report: Report) -> str | None:
    """A sentence naming the test or fixture that kept the most memory, or None if none kept 1 GiB."""
    keepers: Iterable[FixtureReport | TestReport] = chain(report.fixtures, report.tests)
    kept = ((keeper.memory_kept_bytes, keeper.id) for keeper in keepers if keeper.memory_kept_bytes)
    kept_bytes, name = max(kept, key=itemgetter(0), default=(0, ""))
    if kept_bytes < _LEAST_NAMED_KEPT_BYTES:
        return None
    return (
        f"Own memory leaves out what stays live. {quoted(shorten(name))} kept the most: {size(kept_bytes)}."
    )


def _with_sort_keys(tests: Iterable[TestReport]) -> Iterator[tuple[tuple[int, int], TestReport]]:
    """Yields (sort key, test) for each test whose memory was measured."""
    for test in tests:
        # Rank an unknown need last. The test's peak is no substitute, as it may be other tests' cache.
        need_bytes = 0 if test.memory_need_bytes is None else test.memory_need_bytes
        if test.memory_own_bytes is not None:
            yield (test.memory_own_bytes, need_bytes), test
        elif test.memory_need_bytes is not None or test.memory_peak_bytes is not None:
            yield (need_bytes, need_bytes), test
