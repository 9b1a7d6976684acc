"""Follows which test each live block of an allocator was left by.

The counters say how much was freed, and never whose it was. The allocator's list of blocks does. Listing
takes time, so it is done only after live memory has changed.
"""

from __future__ import annotations

from typing import Callable, Collection, Tuple

from .constants import LEAST_KEPT_BYTES
from .meter import NOISE_BYTES

Block = Tuple[int, int]  # its address, and its size in bytes


class KeepingTest:
    """A test that ended with more live memory than it began with."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.live_bytes = 0  # of its blocks that are still there
        self.garbage_bytes = 0  # of its blocks that only a cycle of references had kept


class BlockOwners:
    """Knows the test that left each of one allocator's live blocks. No method raises."""

    def __init__(self, list_blocks: Callable[[], Collection[Block]]) -> None:
        self.changed: list[KeepingTest] = []  # those that lost blocks; whoever reports them empties it
        # Those since the last full collection. What outlives one was no garbage when its test ended.
        self.may_have_garbage: set[KeepingTest] = set()
        self._list_blocks = list_blocks
        self._owners: dict[Block, KeepingTest | None] = {}  # None for an import's or a shared fixture's
        self._listed_bytes = 0  # live at the last listing
        self._has_failed = False

    def add_span(self, test_name: str | None, kept_bytes: int, live_bytes: int) -> None:
        """Gives the new blocks to the test that has just ended, or with None to a shared fixture."""
        if max(kept_bytes, abs(live_bytes - self._listed_bytes)) < LEAST_KEPT_BYTES:
            return
        blocks = self._list()
        if blocks is None:
            return
        self._drop_freed(blocks, collected_bytes=0)
        self._listed_bytes = live_bytes
        owner = None if test_name is None else KeepingTest(test_name)
        for block in blocks.difference(self._owners):
            self._owners[block] = owner
            if owner:
                owner.live_bytes += block[1]
                self.may_have_garbage.add(owner)

    def add_collection(self, freed_bytes: int) -> None:
        """Finds out whose garbage a collection has just freed."""
        if not self.may_have_garbage:
            return
        blocks = self._list()
        if blocks is not None:
            self._drop_freed(blocks, collected_bytes=freed_bytes)

    def _list(self) -> set[Block] | None:
        """The live blocks. None if the allocator cannot list them, as cudaMallocAsync cannot."""
        if self._has_failed:
            return None
        try:
            return set(self._list_blocks())
        except Exception:
            self._has_failed = True
            return None

    def _drop_freed(self, live_blocks: set[Block], collected_bytes: int) -> None:
        """Takes the blocks that have gone from their owners."""
        freed = [(block[1], self._owners.pop(block)) for block in self._owners.keys() - live_blocks]
        suspect_bytes = sum(size_bytes for size_bytes, owner in freed if owner in self.may_have_garbage)
        # If more has gone than the collection freed, some was given up on purpose, and nothing tells which.
        is_garbage = collected_bytes > 0 and suspect_bytes <= collected_bytes + NOISE_BYTES
        losers = set()
        for size_bytes, owner in freed:
            self._listed_bytes -= size_bytes
            if owner is None:
                continue
            losers.add(owner)
            owner.live_bytes -= size_bytes
            if is_garbage and owner in self.may_have_garbage:
                owner.garbage_bytes += size_bytes
        self.changed += losers
