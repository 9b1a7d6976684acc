"""Whose blocks were freed, and which of them were garbage, on a made-up allocator."""

import pytest

from ci_gpu.inprocess.block_owners import BlockOwners
from ci_gpu.model.units import GIB


def follow(steps):
    """Each changed test's live and garbage GiB.

    `a=12` ends the test `a`, or the fixture `_`, with blocks of 1 GiB at the addresses 1 and 2.
    `gc1=2` collects 1 GiB and leaves the block at 2. `full` is a full collection that frees nothing.
    """
    blocks = []
    owners = BlockOwners(lambda: blocks)
    for step in steps.split():
        name, _, addresses = step.partition("=")
        if name == "full":
            owners.may_have_garbage.clear()
            continue
        blocks[:] = [(int(address), GIB) for address in addresses]
        if name.startswith("gc"):
            owners.add_collection(int(name[2:]) * GIB)
        else:
            owners.add_span(None if name == "_" else name, 0, len(blocks) * GIB)
    return {test.name: (test.live_bytes / GIB, test.garbage_bytes / GIB) for test in owners.changed}


CASES = {
    "nothing is freed": ("a=1 b=12", {}),
    "the earlier of two of one size": ("a=1 b=12 gc1=2", {"a": (0, 1)}),
    "garbage beside a cached model": ("a=12 gc1=1", {"a": (1, 1)}),
    "a cache evicts it": ("a=12 b=3", {"a": (0, 0)}),
    "its address is used again": ("a=1 gc1= b=1 gc1=", {"a": (0, 1), "b": (0, 1)}),
    "a fixture's block": ("_=1 a=12 gc1=2", {}),
    "it outlived a full collection": ("a=1 full b=12 gc2=", {"a": (0, 0), "b": (0, 1)}),
    "more went than was collected": ("a=1 b=12 gc1=", {"a": (0, 0), "b": (0, 0)}),
}


@pytest.mark.parametrize(("steps", "expected"), CASES.values(), ids=CASES)
def test_whose_memory_was_freed(steps, expected):
    assert follow(steps) == expected


@pytest.mark.parametrize(("own_gib", "sizes"), [(2, [GIB, GIB]), (0, [])])
def test_a_model_that_replaces_one_of_its_size_is_listed_if_both_were_live(own_gib, sizes):
    blocks = [(1, GIB), (2, GIB)]
    owners = BlockOwners(lambda: blocks)
    assert owners.add_span("a", 2 * GIB, 2 * GIB) == [GIB, GIB]
    blocks[:] = [(3, GIB), (4, GIB)]
    assert owners.add_span("b", 0, 2 * GIB, own_gib * GIB) == sizes
