"""Builds the `CounterRow`s of a test, of a shared fixture and of the imports, from what a meter measured."""

from __future__ import annotations

from .allocators import Allocator, AllocatorReading
from .counter_row import CounterRow, device_fields
from .fixture_changes import FixtureShare
from .meter import Meter, SpanUsage


def row_of_test(allocator: Allocator, meter: Meter, usage: SpanUsage, fixtures: FixtureShare) -> CounterRow:
    """Returns the running test's row for one allocator."""
    inherited_bytes = meter.start.live_bytes - meter.imported_bytes - fixtures.start_bytes
    # If an earlier peak may hide the test's peak, the allocator's own peak is the upper bound.
    is_peak_known = usage.own_bytes is not None
    framework, uuid, pci_address = device_fields(allocator)
    return CounterRow(
        framework,
        uuid,
        pci_address,
        start_bytes=meter.start.live_bytes,
        end_bytes=meter.latest.live_bytes,
        least_peak_bytes=meter.peak_bytes,
        most_peak_bytes=meter.peak_bytes if is_peak_known else meter.latest.peak_bytes,
        least_reserved_bytes=meter.least_reserved_bytes,
        most_reserved_bytes=meter.reserved_peak_bytes,
        end_reserved_bytes=meter.latest.reserved_bytes,
        is_used=usage.has_allocated or bool(fixtures.usages),
        inherited_bytes=max(0, inherited_bytes),
        set_up_bytes=fixtures.set_up_bytes,
        own_bytes=usage.own_bytes,
        kept_bytes=usage.kept_bytes,
        alone_peak_bytes=meter.alone_peak_bytes(usage, fixtures.usages),
        set_up_reserved_bytes=fixtures.reserved_peak_bytes,
    )


def row_of_fixture(allocator: Allocator, usage: SpanUsage, new_sizes_bytes: list[int]) -> CounterRow:
    """Returns the row for a shared fixture's set-up, or for the imports, with the tensors that it left."""
    row = CounterRow(*device_fields(allocator), own_bytes=usage.own_bytes, kept_bytes=usage.kept_bytes)
    return row.with_tensors(new_sizes_bytes, usage)


def with_end_sizes(row: CounterRow, reading: AllocatorReading) -> CounterRow:
    """Returns a test's row with the sizes of a later reading as its end sizes."""
    return row._replace(
        end_bytes=reading.live_bytes,
        end_reserved_bytes=reading.reserved_bytes,
        least_reserved_bytes=min(row.least_reserved_bytes, reading.reserved_bytes),
    )


def after_error(usage: SpanUsage) -> SpanUsage:
    """Counts what a failed test has kept as its own memory, since its traceback keeps its locals alive."""
    if usage.own_bytes is None:
        return usage
    return usage._replace(own_bytes=usage.own_bytes + usage.kept_bytes, kept_bytes=0)
