"""Chooses the rows of a summary's table of tests. The ranks of a test share a row as far as they agree."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import nlargest
from typing import NamedTuple

from ci_gpu.report.sections.amounts import size
from ci_gpu.report.types import TestReport

_MOST_ROWS_OF_A_TEST = 4  # Beyond this, ranks with the same outcome share a row whatever their memory.


class TestRow(NamedTuple):
    """One row of the table."""

    test: TestReport  # the heaviest of the attempts in this row
    ranks: Sequence[int] = ()
    continues_test: bool = False  # the row above has other ranks of the same test
    is_uneven: bool = False  # its ranks differ in memory


def heaviest_rows(tests: Sequence[TestReport], most: int) -> list[TestRow]:
    """The rows of the `most` tests that use the most memory."""
    chosen = nlargest(most, _heaviest_rank_of_each(filter(is_measured, tests)), key=weight)
    attempts: dict[str, list[TestReport]] = {test.id: [] for test in chosen if test.rank is not None}
    if attempts:
        for test in tests:
            if test.rank is not None and test.id in attempts:
                attempts[test.id].append(test)
    rows = []
    for test in chosen:
        rows += [TestRow(test)] if test.rank is None else _rows_of_ranks(attempts[test.id])
    return rows


def is_measured(test: TestReport) -> bool:
    """Whether anything is known of the test's memory."""
    return (test.memory_own_bytes, test.memory_need_bytes, test.memory_peak_bytes) != (None, None, None)


def weight(test: TestReport) -> tuple[int, int]:
    """A key that orders tests by own memory, or by need if own memory is unknown."""
    # An unknown need comes last. The test's peak is no substitute, as it may be other tests' cache.
    need_bytes = 0 if test.memory_need_bytes is None else test.memory_need_bytes
    own_bytes = need_bytes if test.memory_own_bytes is None else test.memory_own_bytes
    return own_bytes, need_bytes


def _heaviest_rank_of_each(tests: Iterable[TestReport]) -> Iterator[TestReport]:
    by_id: dict[str, TestReport] = {}
    for test in tests:
        if test.rank is None:
            yield test
        else:
            by_id[test.id] = max(by_id.get(test.id, test), test, key=weight)
    yield from by_id.values()


def _rows_of_ranks(attempts: Sequence[TestReport]) -> list[TestRow]:
    groups = _grouped(attempts, _outcome_and_memory)
    if len(groups) > _MOST_ROWS_OF_A_TEST:
        groups = _grouped(attempts, _outcome)
    rows: list[TestRow] = []
    for group in groups:
        ranks = [test.rank for test in group if test.rank is not None]
        is_uneven = len(set(map(_outcome_and_memory, group))) > 1
        rows.append(TestRow(max(group, key=weight), ranks, continues_test=bool(rows), is_uneven=is_uneven))
    return rows


def _grouped(attempts: Sequence[TestReport], key: Callable[[TestReport], Hashable]) -> list[list[TestReport]]:
    """Groups a test's attempts. Failures come first, and then the heaviest."""
    groups: dict[Hashable, list[TestReport]] = {}
    for test in sorted(attempts, key=lambda test: (test.has_failed, weight(test)), reverse=True):
        groups.setdefault(key(test), []).append(test)
    return list(groups.values())


def _outcome(test: TestReport) -> Hashable:
    return test.outcome, test.finished


def _outcome_and_memory(test: TestReport) -> Hashable:
    """What a narrow table shows of an attempt, with sizes as they are rounded there."""
    return _outcome(test), size(test.memory_own_bytes), size(test.memory_need_bytes)
