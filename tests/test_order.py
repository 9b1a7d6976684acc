"""The order in which xdist's workers get this suite's own tests."""

from types import SimpleNamespace

import pytest

from tests.support.order import waiting_tests_first


def ordered(names, worker_count):
    """A capital letter stands for a test that mostly waits."""
    folders = {name: "faults" if name.isupper() else "report" for name in names}
    items = [
        SimpleNamespace(nodeid=f"tests/{folders[name]}/{name}", fixturenames=["program"]) for name in names
    ]
    return "".join(item.nodeid[-1] for item in waiting_tests_first(items, worker_count))


@pytest.mark.parametrize(
    ("names", "worker_count", "expected"),
    [
        ("abcdefghWXYZ", 4, "WYaXZbcdefgh"),
        ("abWX", 1, "WXab"),
        ("aVWXYZ", 4, "VXZWYa"),
        ("abc", 8, "abc"),
        ("", 8, ""),
    ],
)
def test_half_of_the_workers_begin_by_waiting_and_no_test_is_lost(names, worker_count, expected):
    assert ordered(names, worker_count) == expected
