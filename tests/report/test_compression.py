"""Compressed rows read back as they were, and sort as plain ones do."""

from typing import NamedTuple

import pytest

from ci_gpu.report.compression import CompressedList, RowCompressor, sorted_and_compressed


class Row(NamedTuple):
    name: str
    size: int | None


def rows(count):
    return [Row(f"tests/test_a.py::test_b[{number}]", number * 7 % 200) for number in range(count)]


def test_each_row_is_read_by_itself():
    compressor = RowCompressor()
    originals = [*rows(2), Row("\udc80é" * 5000, None)]
    compressed = list(map(compressor.dumps, originals))
    assert list(map(compressor.loads, reversed(compressed))) == originals[::-1]
    assert len(compressed[1]) < len(originals[1].name)


def test_a_compressed_list_reads_like_a_list():
    plain = rows(250)
    compressed = CompressedList(Row._make, plain)
    assert (len(compressed), list(compressed)) == (250, plain)
    assert (compressed[-1].name, compressed[98:103]) == (plain[-1].name, plain[98:103])
    with pytest.raises(IndexError):
        compressed[250]


@pytest.mark.parametrize("count", [0, 3, 11_000])
def test_the_sort_keeps_equal_rows_in_their_order(count):
    def by_size(row):
        return bytes([row.size])

    assert list(sorted_and_compressed(Row._make, rows(count), by_size)) == sorted(rows(count), key=by_size)
