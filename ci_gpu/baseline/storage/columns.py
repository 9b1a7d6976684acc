"""Converts the figures of a shard's tests to the columns of a stored table, and back.

The first three columns are the duration in milliseconds, a memory size, and the basis of that size. The size
is the test's need or, if the need is unknown, the test's peak. The basis says which of the two it is. After
these comes one column for each field of `Figures` that declares a column. All sizes are in MiB.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Annotated, Any, NamedTuple

import msgspec

from ci_gpu.baseline.figures import FIGURES, ColumnKind, Figures
from ci_gpu.model.units import MIB

PEAK_BASES = (None, "process", "device")  # These bases mark a size as a peak. Any other basis marks a need.
_MAX_FIGURE = 1 << 43  # 2**43 MiB is 2**63 bytes, the limit of a signed 64-bit integer.
WholeNumber = Annotated[int, msgspec.Meta(ge=0, lt=_MAX_FIGURE)]


class _ColumnFormat(NamedTuple):
    """How the values in one kind of column are stored. An unknown value is always stored as null."""

    stored_type: object  # The type of the whole column, which msgspec validates.
    to_stored: Callable[[Any], object]
    from_stored: Callable[[Any], object]

    def write(self, values: Sequence[object]) -> list[object]:
        return [None if value is None else self.to_stored(value) for value in values]

    def read(self, column: Sequence[object]) -> list[Any]:
        if column.count(None) == len(column):  # saves the loop for a figure that no test has
            return list(column)
        values = msgspec.convert(column, self.stored_type)
        return [None if value is None else self.from_stored(value) for value in values]


def _to_mib(size_bytes: int) -> int:
    """Converts to MiB, rounding up so that only 0 bytes is stored as 0."""
    return -(-size_bytes // MIB)


_TIME = _ColumnFormat(list[WholeNumber | None], lambda time_s: round(time_s * 1000), lambda ms: ms / 1000)
_FORMATS: dict[ColumnKind, _ColumnFormat] = {
    "bytes": _ColumnFormat(list[WholeNumber | None], _to_mib, lambda size_mib: size_mib * MIB),
    "sizes": _ColumnFormat(
        list[list[WholeNumber] | None],
        lambda sizes_bytes: list(map(_to_mib, sizes_bytes)),
        lambda sizes_mib: tuple([size_mib * MIB for size_mib in sizes_mib]),
    ),
    "count": _ColumnFormat(list[WholeNumber | None], int, int),
    "counts": _ColumnFormat(list[list[WholeNumber] | None], list, tuple),
    "number": _ColumnFormat(list[float | None], lambda number: round(number, 3), float),
    # Interning lets all tests share one copy of each word.
    "text": _ColumnFormat(list[str | None], str, sys.intern),
}
_OWN_COLUMNS = {name: _FORMATS[figure.column] for name, figure in FIGURES.items() if figure.column}


def to_columns(tests: Sequence[Figures]) -> list[list[object]]:
    """Returns the columns that hold these tests' figures."""
    columns = [
        _TIME.write([test.duration_s for test in tests]),
        _FORMATS["bytes"].write(list(map(_size_bytes, tests))),
        _FORMATS["text"].write(list(map(_basis, tests))),
    ]
    for name, column_format in _OWN_COLUMNS.items():
        columns.append(column_format.write([getattr(test, name) for test in tests]))
    return columns


def from_columns(columns: Sequence[Sequence[object]]) -> Iterator[Figures]:
    """Yields each test's figures. Raises ValueError if the columns are damaged.

    A figure whose column was added after the table was written is unknown.
    """
    times, sizes, bases, *own_columns = columns
    if any(len(column) != len(times) for column in columns):
        raise ValueError("the columns of a table of tests differ in length")
    by_field = _split_by_basis(_FORMATS["bytes"].read(sizes), _FORMATS["text"].read(bases))
    by_field["duration_s"] = _TIME.read(times)
    for (name, column_format), column in zip(_OWN_COLUMNS.items(), own_columns, strict=False):
        by_field[name] = column_format.read(column)
    return map(Figures, *(by_field.get(name, repeat(None)) for name in Figures._fields))


def _size_bytes(test: Figures) -> int | None:
    return test.memory_peak_bytes if test.memory_need_bytes is None else test.memory_need_bytes


def _basis(test: Figures) -> str | None:
    if test.memory_need_bytes is None:
        return test.memory_basis
    return test.need_basis or "sampled"


def _split_by_basis(sizes_bytes: Sequence[object], bases: Sequence[object]) -> dict[str, list[Any]]:
    """Separates the stored sizes and bases into peaks and needs, keyed by field of `Figures`."""
    are_peaks = [basis in PEAK_BASES for basis in bases]

    def only(values: Sequence[object], *, peaks: bool) -> list[object]:
        return [value if is_peak == peaks else None for value, is_peak in zip(values, are_peaks, strict=True)]

    return {
        "memory_peak_bytes": only(sizes_bytes, peaks=True),
        "memory_basis": only(bases, peaks=True),
        "memory_need_bytes": only(sizes_bytes, peaks=False),
        "need_basis": only(bases, peaks=False),
    }
