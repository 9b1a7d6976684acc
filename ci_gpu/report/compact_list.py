"""A list that holds half a million tests in little memory."""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, TypeVar, overload

_Row = TypeVar("_Row", bound=tuple[Any, ...])  # any: marshal checks the fields' types when it packs them


class PackedList(Sequence[_Row]):
    """A list of named tuples of plain values, kept as bytes in a third of the memory.

    Each item is unpacked afresh whenever it is read.
    """

    def __init__(self, kind: type[_Row], items: Iterable[_Row] = ()) -> None:
        # Faster than `kind._make`, which also checks the length.
        self._make: Callable[[Iterable[object]], _Row] = partial(tuple.__new__, kind)
        self._packed = list(map(_pack, items))

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[_Row]:
        return map(self._make, map(marshal.loads, self._packed))

    @overload
    def __getitem__(self, place: int) -> _Row: ...

    @overload
    def __getitem__(self, place: slice) -> list[_Row]: ...

    def __getitem__(self, place: int | slice) -> _Row | list[_Row]:
        if isinstance(place, slice):
            return list(map(self._unpack, self._packed[place]))
        return self._unpack(self._packed[place])

    def __setitem__(self, place: int, item: _Row) -> None:
        self._packed[place] = _pack(item)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return False
        return list(self) == list(other)

    def append(self, item: _Row) -> None:
        """Adds an item at the end."""
        self._packed.append(_pack(item))

    def copy(self) -> "PackedList[_Row]":
        """A list of the same items, which shares their bytes with this one."""
        other = copy(self)
        other._packed = self._packed.copy()
        return other

    def sort(self, key: Callable[[_Row], Any]) -> None:
        """Sorts the list in place."""
        self._packed.sort(key=lambda packed: key(self._unpack(packed)))

    def _unpack(self, packed: bytes) -> _Row:
        return self._make(marshal.loads(packed))


def _pack(item: _Row) -> bytes:
    return marshal.dumps(item[:])  # the slice is a plain tuple, and marshal takes no named one
