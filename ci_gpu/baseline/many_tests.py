"""Holds the figures of half a million tests in little memory."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ci_gpu.baseline.figures import Figures, by_name, joined
from ci_gpu.report.compact_list import MOST_PLAIN_TESTS
from ci_gpu.report.compression import CompressedList, RowCompressor


def are_many(test_count: int) -> bool:
    """Whether a run has so many tests that its comparison must save memory, at some cost in time."""
    return test_count > MOST_PLAIN_TESTS


def tests_by_name(named: Iterable[tuple[str, Figures]], count: int) -> Mapping[str, Figures]:
    """`by_name` for about `count` tests. Very many tests are compressed."""
    return CompressedTests(named) if are_many(count) else by_name(named)


class CompressedTests(Mapping[str, Figures]):
    """The figures of tests by name. Figures that have the same name are merged.

    The tests stay in compressed blocks until the first is read. That saves holding their names and an index
    while a whole report is in memory too.
    """

    def __init__(self, named: Iterable[tuple[str, Figures]]) -> None:
        self._unread: Iterable[tuple[str, Any]] = CompressedList(
            tuple, ((name, tuple(test)) for name, test in named)
        )
        self._compressor = RowCompressor()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __getitem__(self, name: str) -> Figures:
        return self._figures(self._rows[name])

    @cached_property
    def _rows(self) -> dict[str, bytes]:
        rows: dict[str, bytes] = {}
        for name, values in self._unread:
            figures = Figures._make(values)
            if name in rows:
                figures = joined([self._figures(rows[name]), figures])
            # Interning lets all compared runs share one copy of each name.
            rows[sys.intern(name)] = self._compressor.dumps(figures)
        self._unread = ()
        return rows

    def _figures(self, row: bytes) -> Figures:
        return Figures._make(self._compressor.loads(row))
