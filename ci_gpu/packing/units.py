"""Divides a collection into units: the groups of tests that xdist's `--dist` keeps on one worker."""

from __future__ import annotations

from itertools import zip_longest
from typing import Iterable, NamedTuple, Sequence

from .feed import with_headroom
from .link import CollectedTest


class Unit(NamedTuple):
    """Tests that run on one worker, in this order."""

    indexes: Sequence[int]  # the tests' indexes in the collection
    # The largest booking of any test in the unit, indexed by the worker's device ordinal.
    sizes_bytes: Sequence[int]
    duration_s: float  # the expected duration of all the tests together
    # True if no test of the unit has a known need, and at least one test has an unknown need. An unknown need
    # is None. A test that needs no device, such as a skipped test, has an empty need, which counts as
    # neither.
    has_no_history: bool
    scopes: tuple[str, ...]  # the scopes of the first test's shared fixtures


def divide(
    indexes: Iterable[int], ids: Sequence[str], tests: Sequence[CollectedTest], dist: str
) -> list[Unit]:
    """Makes units of the tests at these indexes. A test that is in no group is a unit by itself."""
    return [_make_unit(group, tests) for group in group_indexes(indexes, ids, tests, dist)]


def group_indexes(
    indexes: Iterable[int], ids: Sequence[str], tests: Sequence[CollectedTest], dist: str
) -> list[list[int]]:
    """Groups the tests at these indexes by unit, and returns a list of indexes for each unit."""
    groups: dict[str | int, list[int]] = {}
    for index in indexes:
        name = _group_name(ids[index], tests[index], dist)
        groups.setdefault(name or index, []).append(index)
    return list(groups.values())


def _make_unit(indexes: list[int], tests: Sequence[CollectedTest]) -> Unit:
    expected = [tests[index].expected for index in indexes]
    known_needs = [test.needs_bytes for test in expected if test.needs_bytes]
    needs_by_device = zip_longest(*known_needs, fillvalue=0)
    return Unit(
        indexes,
        sizes_bytes=[with_headroom(max(needs_bytes)) for needs_bytes in needs_by_device],
        duration_s=sum(test.duration_s for test in expected),
        has_no_history=not known_needs and any(test.needs_bytes is None for test in expected),
        scopes=tests[indexes[0]].scopes,
    )


def _group_name(test_id: str, test: CollectedTest, dist: str) -> str:
    """The name of the class, file or `xdist_group` that keeps the test with others. Empty if none does."""
    if dist == "loadscope":
        without_parameters = test_id.partition("[")[0]
        return without_parameters.rpartition("::")[0]
    if dist == "loadfile":
        return test_id.partition("::")[0]
    if dist == "loadgroup":
        return test.xdist_group
    return ""
