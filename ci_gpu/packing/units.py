"""Divides a collection into the groups that xdist's `--dist` keeps on one worker."""

from __future__ import annotations

from itertools import zip_longest
from typing import Iterable, NamedTuple, Sequence

from .feed import with_headroom
from .link import Collected


class Unit(NamedTuple):
    """Tests that run on one worker, in this order."""

    indexes: Sequence[int]  # in the collection
    sizes_bytes: Sequence[int]  # the most that one books, by the worker's numbers for the devices
    duration_s: float
    is_new: bool  # none of those that will run has a history


def divide(indexes: Iterable[int], ids: Sequence[str], tests: Sequence[Collected], dist: str) -> list[Unit]:
    """The units of the tests at these indexes."""
    groups: dict[str | int, list[int]] = {}
    for index in indexes:
        groups.setdefault(_group(ids[index], tests[index], dist) or index, []).append(index)
    return [_unit(group, tests) for group in groups.values()]


def _unit(indexes: list[int], tests: Sequence[Collected]) -> Unit:
    expected = [tests[index].expected for index in indexes]
    needs = [test.needs_bytes for test in expected if test.needs_bytes]
    sizes_bytes = [with_headroom(max(of_device)) for of_device in zip_longest(*needs, fillvalue=0)]
    is_new = not needs and any(test.needs_bytes is None for test in expected)
    return Unit(indexes, sizes_bytes, sum(test.duration_s for test in expected), is_new)


def _group(test_id: str, test: Collected, dist: str) -> str:
    if dist == "loadscope":
        return test_id.partition("[")[0].rpartition("::")[0]
    if dist == "loadfile":
        return test_id.partition("::")[0]
    if dist == "loadgroup":
        return test.xdist_group
    return ""
