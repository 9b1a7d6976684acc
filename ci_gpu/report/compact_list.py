"""A list for half a million tests."""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, TypeVar

_T = TypeVar("_T", bound=tuple[Any, ...])


class PackedList(Sequence[_T]):
    """Keeps named tuples of plain values as bytes, in a third of the memory."""

    def __init__(self, kind: type[_T], items: Iterable[_T] = ()) -> None:
        self._make: Callable[[Any], _T] = partial(tuple.__new__, kind)
        self._packed = [marshal.dumps(item[:]) for item in items]

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[_T]:
        return map(self._make, map(marshal.loads, self._packed))

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self._make(marshal.loads(packed)) for packed in self._packed[place]]
        return self._make(marshal.loads(self._packed[place]))

    def __setitem__(self, place: int, item: _T) -> None:
        self._packed[place] = marshal.dumps(item[:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __deepcopy__(self, memo: object) -> "PackedList[_T]":
        other = copy(self)
        other._packed = self._packed.copy()
        return other

    def append(self, item: _T) -> None:
        self._packed.append(marshal.dumps(item[:]))

    def sort(self, key: Callable[[_T], Any]) -> None:
        self._packed.sort(key=lambda packed: key(self._make(marshal.loads(packed))))
