"""Measures the GPU memory of each test and each shared fixture, from the frameworks' allocator counters."""

from __future__ import annotations

from typing import Collection, Hashable

from . import cache_release
from .allocators import Allocator
from .counter_row import CounterRow, device_fields
from .fixture_changes import FixtureChanges
from .gauges import Gauges
from .meter import NOISE_BYTES, SpanUsage
from .real import calls
from .row_building import after_error, row_of_fixture, row_of_test, with_end_sizes

# The sizes in an error message are rounded, so they can exceed the counters by up to 1% for no other reason.
_ROUNDING_FACTOR = 1.01


class CounterTracker:
    """Turns allocator readings into a `CounterRow` for each test or shared fixture, on each device.

    The pytest hooks call it whenever a test, or the set-up or teardown of a shared fixture, begins or ends.
    They send the resulting rows to the sampler. A fixture's `key` identifies its definition, since several
    fixtures can have the same name.
    """

    def __init__(self, *, resets_peaks: bool) -> None:
        self.fixture_names: Collection[str] = ()  # the fixtures that the running test requests
        self.rows: dict[Allocator, CounterRow] = {}  # the rows of the last test that ended
        self.oom_count = 0  # out-of-memory errors in the last test, including errors that the test caught
        # The last test's peak as PyTorch reports it, on its fullest device. It is 0 unless peaks are reset.
        self.framework_peak_bytes = 0
        self.releases_cache = False  # whether to release unused memory after each test; packing sets it
        self._resets_peaks = resets_peaks
        self._gauges = Gauges(resets_peaks=resets_peaks)
        self._total_kept_bytes = 0  # the sum of the memory that each test so far has kept
        self._fixture_changes = FixtureChanges()  # during the running test
        self._is_tearing_down = False
        self._torn_down_values: list[object] = []  # references that `begin_teardown` holds on to

    def begin_session(self) -> list[CounterRow]:
        """Returns a row for each device on which importing the tests allocated memory, as `kept_bytes`."""
        self._gauges.read()
        sizes_bytes = self._gauges.assign_new_blocks(None, {})
        rows = []
        for allocator, meter in self._gauges.meters.items():
            meter.imported_bytes = meter.latest.live_bytes
            if meter.imported_bytes > NOISE_BYTES:
                usage = SpanUsage(own_bytes=0, kept_bytes=meter.imported_bytes)
                rows.append(row_of_fixture(allocator, usage, sizes_bytes[allocator]))
        return rows

    def begin_test(self) -> None:
        """Starts to measure a test. To save time, it reuses the reading that ended the previous test."""
        self.fixture_names = ()
        self._fixture_changes = FixtureChanges()
        self._gauges.begin_test()

    def begin_set_up(self) -> None:
        """Starts to measure the set-up of a shared fixture."""
        self.end_teardown()
        self._gauges.open_span()

    def end_set_up(self, key: Hashable, name: str) -> list[CounterRow]:
        """Stops measuring a shared fixture's set-up. Returns a row for each device on which it allocated."""
        usages = self._gauges.close_span()
        meters = self._gauges.meters
        self._fixture_changes.add_set_up(key, name, {meters[each]: usages[each] for each in usages})
        allocators = [allocator for allocator, usage in usages.items() if usage.has_memory]
        if not allocators:
            return []
        sizes_bytes = self._gauges.assign_new_blocks(None, usages)
        return [row_of_fixture(each, usages[each], sizes_bytes[each]) for each in allocators]

    def begin_teardown(self, key: Hashable, value: object) -> None:
        """Starts to measure the teardown of a shared fixture.

        `value` is the fixture's value if the running test has it as an argument, and otherwise None. pytest
        drops all of a test's arguments at once, so the fixture's memory and the test's memory would be freed
        together. Holding a reference to the value until the test has been measured keeps the two apart.
        """
        self._fixture_changes.add_teardown(key)
        self._torn_down_values.append(value)
        if not self._is_tearing_down:
            self._is_tearing_down = True
            self._gauges.open_span()

    def end_teardown(self) -> None:
        """Stops measuring the teardown of shared fixtures. Does nothing if no teardown is being measured."""
        if self._is_tearing_down:
            self._is_tearing_down = False
            self._gauges.close_span()

    def end_test(self, name: str, *, has_raised: bool) -> None:
        """Stops measuring a test, and sets `rows`, `oom_count` and `framework_peak_bytes`."""
        self.end_teardown()
        usages = self._gauges.close_span()
        self._store_figures(usages, has_raised=has_raised)
        may_have_new_blocks = self._gauges.may_have_new_blocks(usages)
        if self._torn_down_values:
            self._drop_torn_down_fixtures()
            may_have_new_blocks = True
        if self.rows and may_have_new_blocks:
            self._add_kept_tensors(name, usages)
        if self.releases_cache:
            self._release_cache()

    def take_freed(self) -> list[tuple[str, CounterRow]]:
        """Returns the earlier tests whose kept memory was freed, wholly or partly, since the last call.

        Each test's name comes with the row for a `kept` message. That message gives two fields a meaning of
        its own: `end_bytes` is how much of the test's kept memory is still live, and `own_bytes` is how much
        of it turned out to be garbage, held only by reference cycles.
        """
        freed = []
        for allocator, owners in self._gauges.owners.items():
            while owners.changed:
                test = owners.changed.pop()
                device = device_fields(allocator)
                row = CounterRow(*device, end_bytes=test.live_bytes, own_bytes=test.garbage_bytes)
                freed.append((test.name, row))
        return freed

    def count_ooms(self) -> int:
        """Returns the number of out-of-memory errors in the running test so far, caught or not."""
        self._gauges.read()
        return sum(meter.oom_count for meter in self._gauges.meters.values())

    def refresh(self) -> None:
        """Updates the last test's rows, after more of its fixtures have been torn down."""
        self.end_teardown()
        self._torn_down_values = []
        self._update_end_sizes()
        if self.releases_cache:
            self._release_cache()

    @property
    def exceeds_headroom(self) -> bool:
        """Whether the last test ended with more reserved memory than a booking's headroom covers."""
        return cache_release.exceeds_headroom(self.rows)

    @property
    def sees_all_torch_allocations(self) -> bool:
        """Whether PyTorch is loaded, and any GPU allocation by it would have produced a row."""
        return self._gauges.frameworks.counts_torch and not self._gauges.has_unreadable_allocator

    def isolated_baseline_bytes(self, allocator: Allocator, fixture_names: Collection[str]) -> int:
        """The live memory with which a test that requests these fixtures would start in a fresh process."""
        return self._gauges.meters[allocator].isolated_baseline_bytes(fixture_names)

    def row_at_failure(self, ordinal: int | None, error_live_bytes: int) -> CounterRow | None:
        """Returns the running test's row so far, for the device on which an error occurred.

        `ordinal` is the device that the error message names. If it names none, the device with the most live
        memory is used. `error_live_bytes` is the live memory according to the message, or 0 if it does not
        say. The result is None if no allocator matches.
        """
        self._gauges.read()
        rows = []
        for allocator, meter in self._gauges.meters.items():
            is_in_use = meter.reserved_peak_bytes > 0
            is_candidate = is_in_use if ordinal is None else ordinal == allocator.ordinal
            if is_candidate:
                fixtures = self._fixture_changes.share(meter, self.fixture_names)
                rows.append(row_of_test(allocator, meter, SpanUsage(own_bytes=None, kept_bytes=0), fixtures))
        row = max(rows, key=lambda row: row.end_bytes, default=None)
        # The garbage collector may have freed memory since the allocation failed. The message says what was
        # live at that moment, so prefer its figure if that is clearly higher.
        if row and error_live_bytes > row.end_bytes * _ROUNDING_FACTOR:
            return row._replace(end_bytes=error_live_bytes)
        return row

    def end_session(self) -> list[CounterRow]:
        """Returns a row for each device, whose `end_bytes` is the memory still live after the last test.

        If tests have kept memory, garbage is collected first, to distinguish leaks from reference cycles.
        """
        if self._total_kept_bytes > NOISE_BYTES:
            calls.collect_garbage()
        self._update_end_sizes()
        self._gauges.assign_new_blocks(None, {})
        return [
            CounterRow(row.framework, row.uuid, row.pci_address, end_bytes=row.end_bytes)
            for row in self.rows.values()
        ]

    def close(self) -> None:
        """Removes the import hook and the garbage collector's callback."""
        self._gauges.close()

    def _store_figures(self, usages: dict[Allocator, SpanUsage], *, has_raised: bool) -> None:
        """Builds a row for each device that had memory or an error during the test, and the test's totals."""
        self.rows = {}
        self.oom_count = 0
        self.framework_peak_bytes = 0
        for allocator, usage in usages.items():
            meter = self._gauges.meters[allocator]
            self.oom_count += meter.oom_count
            self._total_kept_bytes += usage.kept_bytes
            if meter.reserved_peak_bytes or meter.oom_count:
                counted_usage = after_error(usage) if has_raised else usage
                fixtures = self._fixture_changes.share(meter, self.fixture_names)
                self.rows[allocator] = row_of_test(allocator, meter, counted_usage, fixtures)
                if self._resets_peaks:
                    self.framework_peak_bytes = max(self.framework_peak_bytes, meter.framework_peak_bytes)

    def _drop_torn_down_fixtures(self) -> None:
        """Frees the memory of the fixtures that were torn down during the test, and forgets them."""
        for meter in self._gauges.meters.values():
            self._fixture_changes.remove_torn_down(meter)
        self._torn_down_values = []
        self._update_end_sizes()

    def _add_kept_tensors(self, name: str, usages: dict[Allocator, SpanUsage]) -> None:
        """Makes the test the owner of the blocks that it left allocated, and lists them in its rows."""
        for allocator, sizes_bytes in self._gauges.assign_new_blocks(name, usages).items():
            if allocator in self.rows:
                self.rows[allocator] = self.rows[allocator].with_tensors(sizes_bytes, usages[allocator])

    def _update_end_sizes(self) -> None:
        """Reads the counters again, and stores the reading as the end sizes of the last test's rows."""
        self._gauges.read()
        for allocator, meter in self._gauges.meters.items():
            if allocator in self.rows:
                self.rows[allocator] = with_end_sizes(self.rows[allocator], meter.latest)

    def _release_cache(self) -> None:
        """Returns unused memory to the driver if the last test left enough to matter."""
        if self.exceeds_headroom:
            cache_release.release_unused_memory(self.rows)
            self._update_end_sizes()
