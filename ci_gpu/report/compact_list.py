"""A list that holds half a million tests in little memory."""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from typing import Any, TypeVar, overload

_Row = TypeVar("_Row", bound=tuple[Any, ...])  # Any is safe: marshal checks the fields' types when packing


class PackedList(Sequence[_Row]):
    """A list of named tuples of plain values, kept as bytes in a third of the memory.

    Each item is unpacked afresh whenever it is read.
    """

    def __init__(self, row_type: type[_Row], items: Iterable[_Row] = ()) -> None:
        # Faster than `kind._make`, which also checks the length.
        self._make: Callable[[Iterable[object]], _Row] = partial(tuple.__new__, row_type)
        self._packed = list(map(_pack, items))

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[_Row]:
        return map(self._make, map(marshal.loads, self._packed))

    @overload
    def __getitem__(self, index: int) -> _Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Row]: ...

    def __getitem__(self, index: int | slice) -> _Row | list[_Row]:
        if isinstance(index, slice):
            return list(map(self._unpack, self._packed[index]))
        return self._unpack(self._packed[index])

    def __setitem__(self, index: int, item: _Row) -> None:
        self._packed[index] = _pack(item)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return False
        return list(self) == list(other)

    def append(self, item: _Row) -> None:
        """Adds an item at the end."""
        self._packed.append(_pack(item))

    def copy(self) -> "PackedList[_Row]":
        """Returns a shallow copy, which shares the packed items with this list."""
        other = copy(self)
        other._packed = self._packed.copy()
        return other

    def sort(self, key: Callable[[_Row], Any]) -> None:
        """Sorts the list in place."""
        self._packed.sort(key=lambda packed: key(self._unpack(packed)))

    def _unpack(self, packed: bytes) -> _Row:
        return self._make(marshal.loads(packed))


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
    return marshal.dumps(item[:])  # marshal rejects named tuples, and slicing gives a plain tuple
