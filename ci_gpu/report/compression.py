"""Compresses rows of plain values, for the comparison of runs that have half a million tests each."""

import marshal
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import merge
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar, overload

_FASTEST = 1
_WINDOW_BITS = -10  # A window of 1 KiB is quick to set up for each row. The sign leaves out zlib's header.
_SMALL_TABLES = 2  # zlib's `memLevel`
_ROWS_PER_BLOCK = 100
_ROWS_PER_SORT = 5000

_Row = TypeVar("_Row", bound=tuple[Any, ...])  # Any is safe: marshal checks the fields' types


class RowCompressor:
    """Compresses similar rows one by one, to under half their size, so that each can be read by itself.

    A row is too short to repeat itself, so the first row serves as zlib's dictionary for all of them.
    """

    def __init__(self) -> None:
        self._first_row = b""

    def dumps(self, row: tuple[Any, ...]) -> bytes:
        """Returns a row as bytes."""
        packed = marshal.dumps(row[:])  # marshal rejects named tuples, and slicing gives a plain tuple
        if not self._first_row:
            self._first_row = packed
        stream = zlib.compressobj(_FASTEST, wbits=_WINDOW_BITS, memLevel=_SMALL_TABLES, zdict=self._first_row)
        return stream.compress(packed) + stream.flush()

    def loads(self, compressed: bytes) -> Any:
        """Returns the row that `dumps` was given, as a plain tuple."""
        return marshal.loads(zlib.decompressobj(_WINDOW_BITS, self._first_row).decompress(compressed))


class CompressedList(Sequence[_Row]):
    """A list of tuples of plain values that is meant to be read in order. `make` turns each into its type.

    Blocks of rows are compressed together, which takes far less memory than compressing each row by itself.
    """

    def __init__(self, make: Callable[[Any], _Row], items: Iterable[_Row]) -> None:
        self._make = make
        self._blocks: list[bytes] = []
        self._length = 0
        for batch in _batches(map(tuple, items), _ROWS_PER_BLOCK):
            self._blocks.append(zlib.compress(marshal.dumps(batch), _FASTEST))
            self._length += len(batch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_Row]:
        for block in self._blocks:
            yield from self._rows_of(block)

    @overload
    def __getitem__(self, index: int) -> _Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Row]: ...

    def __getitem__(self, index: int | slice) -> _Row | list[_Row]:
        positions = range(self._length)
        if isinstance(index, slice):
            return [self[position] for position in positions[index]]
        block_index, row_index = divmod(positions[index], _ROWS_PER_BLOCK)
        return self._rows_of(self._blocks[block_index])[row_index]

    def _rows_of(self, block: bytes) -> list[_Row]:
        return list(map(self._make, marshal.loads(zlib.decompress(block))))


def sorted_and_compressed(
    make: Callable[[Any], _Row], items: Iterable[_Row], key: Callable[[_Row], bytes]
) -> CompressedList[_Row]:
    """A stable sort that merges compressed parts, which saves holding all the rows and their keys."""
    keyed = ((key(item), tuple(item)) for item in items)
    parts = [
        CompressedList(tuple, sorted(batch, key=itemgetter(0))) for batch in _batches(keyed, _ROWS_PER_SORT)
    ]
    return CompressedList(make, (make(row) for _, row in merge(*parts, key=itemgetter(0))))


def _batches(rows: Iterator[_Row], size: int) -> Iterator[list[_Row]]:
    while batch := list(islice(rows, size)):
        yield batch
