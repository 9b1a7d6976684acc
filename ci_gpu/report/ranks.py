"""Presents a test that ran on several ranks as one test, although each rank has its own `TestReport`."""

from collections.abc import Iterable
from itertools import groupby

from ci_gpu.report.types import TestReport


def on_rank(rank: int | None) -> str:
    """Names a rank after a test's name, as " on rank 2". It is empty if there is none."""
    return "" if rank is None else f" on rank {rank}"


def rank_ranges(ranks: Iterable[int]) -> str:
    """Lists ranks briefly, as "0-2, 5"."""
    ranges = []
    # Consecutive ranks have the same distance from their positions in the list.
    for _, pairs in groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0]):
        first, *others = (rank for _, rank in pairs)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return ", ".join(ranges)


def has_ranks(tests: Iterable[TestReport]) -> bool:
    """Whether any of the tests ran on a rank."""
    return any(test.rank is not None for test in tests)


def distinct_test_count(tests: Iterable[TestReport]) -> int:
    """The number of tests, where all ranks of one test count once."""
    unranked_count = 0
    ranked_ids = set()
    for test in tests:
        if test.rank is None:
            unranked_count += 1
        else:
            ranked_ids.add(test.id)
    return unranked_count + len(ranked_ids)
