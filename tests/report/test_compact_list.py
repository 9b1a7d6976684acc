"""The compact views of many tests behave like plain lists."""

from typing import NamedTuple

import pytest

from ci_gpu.report.compact_list import PackedList, Sublist, replaced


class Row(NamedTuple):
    name: str
    size: int


def test_a_selection_reads_like_a_list():
    selection = Sublist(PackedList(Row, [Row("a", 1), Row("b", 2), Row("c", 3)]), [0, 2])
    assert list(selection) == [Row("a", 1), Row("c", 3)]
    assert [row.name for row in reversed(selection)] == ["c", "a"]
    assert list(selection[1:]) == [selection[-1]]


def test_replaced_changes_only_fields_that_exist():
    assert repr(replaced(Row("a", 1), size=2)) == "Row(name='a', size=2)"
    with pytest.raises(KeyError):
        replaced(Row("a", 1), weight=2)
