"""A list that holds half a million tests in little memory."""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from typing import Any, TypeVar, overload

MOST_PLAIN_TESTS = 60_000  # This many tests take about 50 MiB unpacked. It is for `plain_up_to`.

_Row = TypeVar("_Row", bound=tuple[Any, ...])  # Any is safe: marshal checks the fields' types when packing


class PackedList(Sequence[_Row]):
    """A list of named tuples of plain values, kept as bytes in a third of the memory.

    Each item is unpacked afresh whenever it is read. So a list of at most `plain_up_to` items is not packed,
    which saves the unpacking in each of a report's many passes over its tests.
    """

    def __init__(self, row_type: type[_Row], items: Iterable[_Row] = (), *, plain_up_to: int = 0) -> None:
        # Faster than `row_type._make`, which also checks the length.
        self._make: Callable[[Iterable[object]], _Row] = partial(tuple.__new__, row_type)
        self._plain_up_to = plain_up_to
        self._is_packed = False
        self._items: list[Any] = []  # bytes if `_is_packed`, and rows otherwise
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[_Row]:
        return self._rows(self._items)

    @overload
    def __getitem__(self, index: int) -> _Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Row]: ...

    def __getitem__(self, index: int | slice) -> _Row | list[_Row]:
        if isinstance(index, slice):
            return list(self._rows(self._items[index]))
        return next(self._rows([self._items[index]]))

    def __setitem__(self, index: int, item: _Row) -> None:
        self._items[index] = _pack(item) if self._is_packed else item

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return False
        return list(self) == list(other)

    def append(self, item: _Row) -> None:
        """Adds an item at the end."""
        if not self._is_packed and len(self._items) >= self._plain_up_to:
            self._items = list(map(_pack, self._items))
            self._is_packed = True
        self._items.append(_pack(item) if self._is_packed else item)

    def copy(self) -> "PackedList[_Row]":
        """Returns a shallow copy, which shares the items with this list."""
        other = copy(self)
        other._items = self._items.copy()
        return other

    def sort(self, key: Callable[[_Row], Any]) -> None:
        """Sorts the list in place."""
        if self._is_packed:
            self._items.sort(key=lambda packed: key(self._make(marshal.loads(packed))))
        else:
            self._items.sort(key=key)

    def _rows(self, items: list[Any]) -> Iterator[_Row]:
        return map(self._make, map(marshal.loads, items)) if self._is_packed else iter(items)


class Sublist(Sequence[_Row]):
    """Some items of a list, by their indexes. It saves holding a packed list's items a second time."""

    def __init__(self, items: Sequence[_Row], indexes: Sequence[int]) -> None:
        self._items = items
        self._indexes = indexes

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> _Row: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[_Row]: ...

    def __getitem__(self, index: int | slice) -> _Row | Sequence[_Row]:
        if isinstance(index, slice):
            return Sublist(self._items, self._indexes[index])
        return self._items[self._indexes[index]]


def replaced(row: _Row, **changes: object) -> _Row:
    """A fast `row._replace`. It saves a look-up for each unchanged field, of which a test has forty."""
    values = list(row)
    positions = _positions(type(row))
    for name, value in changes.items():
        values[positions[name]] = value
    return tuple.__new__(type(row), values)


@cache
def _positions(row_type: Any) -> dict[str, int]:
    return {name: position for position, name in enumerate(row_type._fields)}


def _pack(item: _Row) -> bytes:
    packed = marshal.dumps(item[:])  # marshal rejects named tuples, and slicing gives a plain tuple
    # marshal's result lives on the C heap. A copy comes from Python's allocator, and so can reuse the memory
    # that the unpacked rows have given back.
    return bytes(memoryview(packed))
