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


@pytest.mark.parametrize("plain_up_to", [0, 2, 3, 4])
def test_a_list_is_the_same_whether_it_is_packed_or_not(plain_up_to):
    rows = PackedList(Row, [Row("b", 2), Row("x", 0), Row("a", 3)], plain_up_to=plain_up_to)
    rows[1] = Row("c", 1)
    earlier = rows.copy()
    rows.append(Row("d", 0))
    rows.sort(key=lambda row: row.size)
    assert [row.name for row in rows] == ["d", "c", "b", "a"]
    assert (rows[-1].name, rows[1:3]) == ("a", [Row("c", 1), Row("b", 2)])
    assert [row.name for row in earlier] == ["b", "c", "a"]
    assert (rows[0] is rows[0]) == (plain_up_to == 4)


def test_replaced_changes_only_fields_that_exist():
    assert repr(replaced(Row("a", 1), size=2)) == "Row(name='a', size=2)"
    with pytest.raises(KeyError):
        replaced(Row("a", 1), weight=2)
