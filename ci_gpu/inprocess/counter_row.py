"""The memory figures that a test process sends to the sampler, for one allocator on one device."""

from __future__ import annotations

import sys
from collections import Counter
from typing import NamedTuple, Sequence

from .allocators import Allocator
from .meter import NOISE_BYTES, SpanUsage

_MAX_TENSOR_SIZES = 200  # A model has a few dozen.


class CounterRow(NamedTuple):
    """One test's memory on one device. It mirrors `ci_gpu.model.records.Counters`, field for field.

    A row is sent as a JSON list, so the order of the fields matters. Sizes count live tensors, except the
    "reserved" sizes, which include the allocator's cache. Messages that are not about a whole test fill in
    only a few fields: see `row_building.py` and `CounterTracker`.
    """

    framework: str  # "torch", "jax" or "vllm"
    uuid: str  # the device's UUID, or "" if the framework does not report it
    pci_address: str  # the device's PCI address, or "" if the framework does not report it
    start_bytes: int = 0  # live memory when the test began
    end_bytes: int = 0  # live memory when the test ended
    # A lower and an upper bound on the peak of live memory during the test. They differ only if the
    # allocator's peak was not reset, because an earlier and higher peak can then hide the test's peak.
    least_peak_bytes: int = 0
    most_peak_bytes: int | None = None
    # Reserved memory stayed between these two values throughout the test.
    least_reserved_bytes: int = 0
    most_reserved_bytes: int | None = None
    end_reserved_bytes: int = 0  # reserved memory when the test ended
    is_used: bool = False  # whether the test, or a shared fixture that it requests, allocated on the device
    # The part of `start_bytes` that belongs to earlier tests, or to fixtures that the test does not request.
    inherited_bytes: int = 0
    set_up_bytes: int = 0  # memory kept by the shared fixtures that were set up during the test
    # The most that the test itself had allocated at once and freed again. None if its peak is unknown.
    own_bytes: int | None = None
    kept_bytes: int | None = None  # memory that the test allocated and did not free
    # The peak that the test would reach in a process of its own, with its fixtures and CUDA graphs.
    alone_peak_bytes: int | None = None
    # The peak of reserved memory during the set-up of any shared fixture that the test requests.
    set_up_reserved_bytes: int = 0
    # The tensors that the test left allocated, as (size in bytes, count). Empty if they were not listed.
    kept_tensors: tuple[tuple[int, int], ...] = ()
    released_bytes: int = 0  # memory from before the test that the test freed, as a cache does on eviction

    def with_tensors(self, sizes_bytes: Sequence[int], usage: SpanUsage) -> CounterRow:
        """Adds the tensors that a span left allocated, and the memory of others that it released."""
        listed_bytes = sum(sizes_bytes)
        # Kept memory is a net figure, so new tensors beyond it have replaced older ones.
        released_bytes = max(0, listed_bytes - usage.kept_bytes) + usage.fall_bytes
        if max(listed_bytes, released_bytes) <= NOISE_BYTES:
            return self
        tensors = tuple(sorted(Counter(sizes_bytes).items()))
        if len(tensors) > _MAX_TENSOR_SIZES:
            tensors = ()
        return self._replace(kept_tensors=tensors, released_bytes=released_bytes)


def device_fields(allocator: Allocator) -> tuple[str, str, str]:
    """Returns the first three fields of a row: the framework, the device's UUID and its PCI address."""
    # vLLM preallocates most of the device as live tensors, so PyTorch's counters overstate what a test
    # needs. Label such rows "vllm", so that the analysis can allow for that.
    framework = "vllm" if "vllm" in sys.modules else allocator.framework
    return framework, allocator.uuid, allocator.pci_address
