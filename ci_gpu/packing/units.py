"""Divides a collection as xdist's `--dist` would, into what can be packed and what runs last."""

from __future__ import annotations

from itertools import zip_longest
from typing import Sequence

from .exchange import Collected
from .feed import CONTEXT_BYTES, with_headroom
from .timetable import Unit


def divide(
    ids: Sequence[str], tests: Sequence[Collected], dist: str, room_bytes: Sequence[int], others: int
) -> tuple[list[Unit], list[int]]:
    """`others` is how many more workers may have a context on a device."""
    most_bytes = min(room_bytes, default=0) - others * CONTEXT_BYTES
    scopes: dict[object, list[int]] = {}
    for index, (test_id, test) in enumerate(zip(ids, tests)):
        scopes.setdefault(_scope(test_id, test, dist) or index, []).append(index)
    units, last = [], []
    for indexes in scopes.values():
        needs = [tests[index].needs_bytes for index in indexes]
        sizes_bytes = [with_headroom(max(each)) for each in zip_longest(*filter(None, needs), fillvalue=0)]
        if None in needs or most_bytes <= 0 or max(sizes_bytes, default=0) > most_bytes:
            last += indexes
        else:
            units.append(Unit(indexes, sizes_bytes, sum(tests[index].duration_s for index in indexes)))
    return units, sorted(last)


def _scope(test_id: str, test: Collected, dist: str) -> str:
    if dist == "loadscope":
        return test_id.partition("[")[0].rpartition("::")[0]
    if dist == "loadfile":
        return test_id.partition("::")[0]
    return test.xdist_group if dist == "loadgroup" else ""
