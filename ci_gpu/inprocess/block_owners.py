"""Tracks which test allocated each of an allocator's live blocks.

The counters show how much memory was freed, but not which test had allocated it. Comparing the allocator's
lists of blocks does show that. Listing is slow, so it is done only after live memory has changed.
"""

from __future__ import annotations

from typing import Callable, Collection, Tuple

from .constants import LEAST_KEPT_BYTES
from .meter import NOISE_BYTES

Block = Tuple[int, int]  # the block's address, and its size in bytes
_LEAST_MODEL_BYTES = 64 << 20  # above cuBLAS's workspace, which one test of most suites keeps


class KeepingTest:
    """A test that ended with more live memory than it began with."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.live_bytes = 0  # the size of the test's blocks that are still allocated
        self.garbage_bytes = 0  # the size of the test's blocks that the garbage collector freed


class BlockOwners:
    """Maps each live block of one allocator to the test that left it allocated. No method raises."""

    def __init__(self, list_blocks: Callable[[], Collection[Block]]) -> None:
        # Tests whose blocks have been freed. The caller removes each test once it has reported the change.
        self.changed: list[KeepingTest] = []
        # Tests that have kept blocks since the last full garbage collection. A block that survives a full
        # collection was not garbage when its test ended.
        self.may_have_garbage: set[KeepingTest] = set()
        self._list_blocks = list_blocks
        # The owner is None for a block of an import or a shared fixture.
        self._owners: dict[Block, KeepingTest | None] = {}
        self._listed_bytes = 0  # the live memory when the blocks were last listed
        self._has_failed = False
        self._model_owners: list[KeepingTest] = []  # the tests that have kept enough to be a model

    def add_span(
        self, test_name: str | None, kept_bytes: int, live_bytes: int, own_bytes: int | None = 0
    ) -> list[int]:
        """Assigns the new blocks to the test that has just ended, and returns their sizes.

        `test_name` is None if the blocks belong to imports or to a shared fixture. `kept_bytes` and
        `own_bytes` are the test's or fixture's, and `live_bytes` is the allocator's live memory now.
        """
        if not self.may_have_new_blocks(kept_bytes, live_bytes, own_bytes):
            return []
        blocks = self._live_blocks()
        if blocks is None:
            return []
        self._drop_freed(blocks, collected_bytes=0)
        self._listed_bytes = live_bytes
        new_blocks = blocks.difference(self._owners)
        sizes_bytes = [size_bytes for _, size_bytes in new_blocks]
        owner = None if test_name is None else KeepingTest(test_name)
        self._owners.update(dict.fromkeys(new_blocks, owner))
        if owner and new_blocks:
            owner.live_bytes = sum(sizes_bytes)
            self.may_have_garbage.add(owner)
            self._model_owners.append(owner)
        self._model_owners = [each for each in self._model_owners if each.live_bytes >= _LEAST_MODEL_BYTES]
        return sizes_bytes

    def may_have_new_blocks(self, kept_bytes: int, live_bytes: int, own_bytes: int | None) -> bool:
        """Whether a span's figures are a reason to list the blocks."""
        if kept_bytes >= LEAST_KEPT_BYTES or abs(live_bytes - self._listed_bytes) >= LEAST_KEPT_BYTES:
            return True
        if not self._model_owners or own_bytes is None:
            return False
        return self._may_have_swapped_models(own_bytes)

    def _may_have_swapped_models(self, own_bytes: int) -> bool:
        """Whether a cache may have replaced a model with one of the same size.

        Live memory is then unchanged. The only sign is own memory, since both models were live for a moment.
        """
        return any(own_bytes >= owner.live_bytes / 2 for owner in self._model_owners)

    def add_collection(self, freed_bytes: int) -> None:
        """Records which tests owned the blocks that a garbage collection has just freed."""
        if not self.may_have_garbage:
            return
        blocks = self._live_blocks()
        if blocks is not None:
            self._drop_freed(blocks, collected_bytes=freed_bytes)

    def _live_blocks(self) -> set[Block] | None:
        """Lists the live blocks. Returns None if the allocator cannot list them, as with cudaMallocAsync."""
        if self._has_failed:
            return None
        try:
            return set(self._list_blocks())
        except Exception:
            self._has_failed = True
            return None

    def _drop_freed(self, live_blocks: set[Block], collected_bytes: int) -> None:
        """Forgets the blocks that are no longer live, and subtracts them from their owners' totals.

        `collected_bytes` is what a garbage collection has just freed, or 0 if there was no collection.
        """
        freed = [(block[1], self._owners.pop(block)) for block in self._owners.keys() - live_blocks]
        possible_garbage_bytes = sum(
            size_bytes for size_bytes, owner in freed if owner in self.may_have_garbage
        )
        # If more memory has gone than the collection freed, the job released some blocks deliberately. There
        # is no way to know which blocks, so count none of them as garbage.
        is_garbage = collected_bytes > 0 and possible_garbage_bytes <= collected_bytes + NOISE_BYTES
        changed_owners = set()
        for size_bytes, owner in freed:
            self._listed_bytes -= size_bytes
            if owner is None:
                continue
            changed_owners.add(owner)
            owner.live_bytes -= size_bytes
            if is_garbage and owner in self.may_have_garbage:
                owner.garbage_bytes += size_bytes
        self.changed += changed_owners
