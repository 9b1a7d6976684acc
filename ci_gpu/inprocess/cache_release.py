"""Returns unused GPU memory to the driver after a packed test, so that other workers have room."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Mapping

from .allocators import Allocator, TorchAllocator
from .counter_row import CounterRow
from .real import calls

# Packing adds headroom to the memory that it books for each test. Amounts up to 128 MiB fit within that
# headroom, so they are not worth the time that releasing them takes.
_HEADROOM_BYTES = 1 << 27


def exceeds_headroom(rows: Mapping[Allocator, CounterRow]) -> bool:
    """Whether a test ended with more reserved memory on any device than a booking's headroom covers."""
    return any(row.end_reserved_bytes > _HEADROOM_BYTES for row in rows.values())


def release_unused_memory(rows: Mapping[Allocator, CounterRow]) -> None:
    """Collects garbage and empties PyTorch's caches, where the last test's rows show that this is useful."""
    if any(_growth_bytes(row) > _HEADROOM_BYTES for row in rows.values()):
        # pytest stores a failed test's traceback in `sys`, which keeps the test's tensors alive. Drop it.
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        calls.collect_garbage()
    for allocator, row in rows.items():
        if isinstance(allocator, TorchAllocator) and allocator.empty_cache and _is_worth_emptying(row):
            with suppress(Exception):
                allocator.empty_cache()


def _growth_bytes(row: CounterRow) -> int:
    """How much live memory grew during the test, not counting the shared fixtures that it set up."""
    return row.end_bytes - row.start_bytes - row.set_up_bytes


def _is_worth_emptying(row: CounterRow) -> bool:
    """Whether the cache is large, or may have grown since the row was read because garbage was collected."""
    has_large_cache = row.end_reserved_bytes - row.end_bytes > _HEADROOM_BYTES
    return has_large_cache or row.end_bytes > row.start_bytes
