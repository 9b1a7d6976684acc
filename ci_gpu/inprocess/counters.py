"""Measures the GPU memory of each test and each shared fixture, from the frameworks' allocator counters."""

from __future__ import annotations

import sys
from typing import Collection, Hashable, NamedTuple, Sequence

from . import cache_release
from .allocators import Allocator
from .counter_row import CounterRow, device_fields
from .frameworks import CACHING_MODULES
from .gauges import Gauges
from .meter import NOISE_BYTES, Meter, SharedFixture, SpanUsage
from .real import calls, encode_json

# The sizes in an error message are rounded, so they can exceed the counters by up to 1% for no other reason.
_ROUNDING_FACTOR = 1.01


class _FixtureShare(NamedTuple):
    """What the shared fixtures of the running test have on one device."""

    usages: Sequence[SpanUsage] = ()
    # Live at the test's start: the requested fixtures that were set up, and instances about to be replaced.
    start_bytes: int = 0
    set_up_bytes: int = 0  # kept by the fixtures that were set up during the test
    reserved_peak_bytes: int = 0  # during the set-up of any


_NO_FIXTURES = _FixtureShare()  # the fast path, which saves most tests a dozen calls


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
        self.releases_cache = False  # whether to release unused memory after each test; packing sets it
        self._resets_peaks = resets_peaks
        self._gauges = Gauges(resets_peaks=resets_peaks)
        self._total_kept_bytes = 0  # the sum of the memory that each test so far has kept
        # The shared fixtures that were set up, and those that were torn down, during the running test.
        self._set_up_names_by_key: dict[Hashable, str] = {}
        self._torn_down_keys: set[Hashable] = set()
        # A parametrized fixture is torn down and set up again when its parameter changes. This is the memory
        # of the old instances that were replaced in this way during the running test.
        self._replaced_fixture_bytes: dict[Allocator, int] = {}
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
                row = CounterRow(*device_fields(allocator), own_bytes=0, kept_bytes=meter.imported_bytes)
                rows.append(row.with_tensors(sizes_bytes[allocator], SpanUsage(0, meter.imported_bytes)))
        return rows

    def begin_test(self) -> None:
        """Starts to measure a test. To save time, it reuses the reading that ended the previous test."""
        self.fixture_names = ()
        self._set_up_names_by_key = {}
        self._torn_down_keys = set()
        self._replaced_fixture_bytes = {}
        self._gauges.begin_test()

    def begin_set_up(self) -> None:
        """Starts to measure the set-up of a shared fixture."""
        self.end_teardown()
        self._gauges.open_span()

    def end_set_up(self, key: Hashable, name: str) -> list[CounterRow]:
        """Stops measuring a shared fixture's set-up. Returns a row for each device on which it allocated."""
        self._set_up_names_by_key[key] = name
        self._torn_down_keys.discard(key)
        rows = []
        usages = self._gauges.close_span()
        has_allocated = any(usage.kept_bytes or usage.own_bytes for usage in usages.values())
        sizes_bytes = self._gauges.assign_new_blocks(None, usages) if has_allocated else {}
        for allocator, usage in usages.items():
            fixtures = self._gauges.meters[allocator].fixtures
            if key in fixtures:
                old_instance = fixtures.pop(key)
                earlier_bytes = self._replaced_fixture_bytes.get(allocator, 0)
                self._replaced_fixture_bytes[allocator] = earlier_bytes + old_instance.usage.kept_bytes
            if usage.kept_bytes or usage.own_bytes:
                fixtures[key] = SharedFixture(name, usage)
                device = device_fields(allocator)
                row = CounterRow(*device, own_bytes=usage.own_bytes, kept_bytes=usage.kept_bytes)
                rows.append(row.with_tensors(sizes_bytes[allocator], usage))
        return rows

    def begin_teardown(self, key: Hashable, value: object) -> None:
        """Starts to measure the teardown of a shared fixture.

        `value` is the fixture's value if the running test has it as an argument, and otherwise None. pytest
        drops all of a test's arguments at once, so the fixture's memory and the test's memory would be freed
        together. Holding a reference to the value until the test has been measured keeps the two apart.
        """
        self._torn_down_keys.add(key)
        self._torn_down_values.append(value)
        if not self._is_tearing_down:
            self._is_tearing_down = True
            self._gauges.open_span()

    def end_teardown(self) -> None:
        """Stops measuring the teardown of shared fixtures. Does nothing if no teardown is being measured."""
        if self._is_tearing_down:
            self._is_tearing_down = False
            self._gauges.close_span()

    def end_test(self, name: str, *, has_raised: bool, has_run_subprocess: bool) -> str:
        """Stops measuring a test. Returns JSON members for its `test_end` message, each after a comma."""
        self.end_teardown()
        gauges = self._gauges
        usages = gauges.close_span()
        self.oom_count = 0
        self.rows = {}
        may_have_new_blocks = bool(self._torn_down_values)
        for allocator, usage in usages.items():
            meter = gauges.meters[allocator]
            self.oom_count += meter.oom_count
            may_have_new_blocks |= gauges.owners[allocator].may_have_new_blocks(
                usage.kept_bytes, meter.latest.live_bytes, usage.own_bytes
            )
            self._total_kept_bytes += usage.kept_bytes
            if has_raised and usage.own_bytes is not None:
                # The traceback keeps the test's locals alive, so count them as own memory and not as leaked.
                usage = usage._replace(own_bytes=usage.own_bytes + usage.kept_bytes, kept_bytes=0)
            if meter.reserved_peak_bytes or meter.oom_count:
                self.rows[allocator] = self._test_row(allocator, meter, usage)
            may_have_new_blocks |= usage.fall_bytes > 0
            for key in self._torn_down_keys:
                meter.fixtures.pop(key, None)
        if self._torn_down_values:
            self._torn_down_values = []  # This frees the memory of the fixtures that were torn down.
            self._update_end_sizes()
        if self.rows and may_have_new_blocks:
            for allocator, sizes_bytes in gauges.assign_new_blocks(name, usages).items():
                if allocator in self.rows:
                    self.rows[allocator] = self.rows[allocator].with_tensors(sizes_bytes, usages[allocator])
        if self.releases_cache:
            self._release_cache()
        return self._json_members(has_run_subprocess=has_run_subprocess)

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
                rows.append(self._test_row(allocator, meter, SpanUsage(own_bytes=None, kept_bytes=0)))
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

    def _test_row(self, allocator: Allocator, meter: Meter, usage: SpanUsage) -> CounterRow:
        """Builds the running test's row for one allocator."""
        share = (
            self._fixture_share(allocator, meter)
            if meter.fixtures or self._replaced_fixture_bytes
            else _NO_FIXTURES
        )
        inherited_bytes = meter.start.live_bytes - meter.imported_bytes - share.start_bytes
        # If an earlier peak may hide the test's peak, the allocator's own peak is the upper bound.
        is_peak_known = usage.own_bytes is not None
        return CounterRow(
            *device_fields(allocator),
            start_bytes=meter.start.live_bytes,
            end_bytes=meter.latest.live_bytes,
            least_peak_bytes=meter.peak_bytes,
            most_peak_bytes=meter.peak_bytes if is_peak_known else meter.latest.peak_bytes,
            least_reserved_bytes=meter.least_reserved_bytes,
            most_reserved_bytes=meter.reserved_peak_bytes,
            end_reserved_bytes=meter.latest.reserved_bytes,
            is_used=usage.has_allocated or bool(share.usages),
            inherited_bytes=max(0, inherited_bytes),
            set_up_bytes=share.set_up_bytes,
            own_bytes=usage.own_bytes,
            kept_bytes=usage.kept_bytes,
            alone_peak_bytes=meter.alone_peak_bytes(usage, share.usages),
            set_up_reserved_bytes=share.reserved_peak_bytes,
        )

    def _fixture_share(self, allocator: Allocator, meter: Meter) -> _FixtureShare:
        usages = meter.fixture_usages({*self.fixture_names, *self._set_up_names_by_key.values()})
        set_up_bytes = _kept_by_fixtures_bytes(meter, self._set_up_names_by_key)
        already_set_up_bytes = sum(usage.kept_bytes for usage in usages) - set_up_bytes
        start_bytes = already_set_up_bytes + self._replaced_fixture_bytes.get(allocator, 0)
        reserved_peak_bytes = max((usage.reserved_peak_bytes for usage in usages), default=0)
        return _FixtureShare(usages, start_bytes, set_up_bytes, reserved_peak_bytes)

    def _update_end_sizes(self) -> None:
        """Reads the counters again, and stores the reading as the end sizes of the last test's rows."""
        self._gauges.read()
        for allocator, meter in self._gauges.meters.items():
            if allocator in self.rows:
                row = self.rows[allocator]
                self.rows[allocator] = row._replace(
                    end_bytes=meter.latest.live_bytes,
                    end_reserved_bytes=meter.latest.reserved_bytes,
                    least_reserved_bytes=min(row.least_reserved_bytes, meter.latest.reserved_bytes),
                )

    def _release_cache(self) -> None:
        """Returns unused memory to the driver if the last test left enough to matter."""
        if self.exceeds_headroom:
            cache_release.release_unused_memory(self.rows)
            self._update_end_sizes()

    def _json_members(self, *, has_run_subprocess: bool) -> str:
        """Encodes the last test's memory as fields of `ci_gpu.model.records.Mark`, each after a comma."""
        if not self.rows:
            return self._members_without_rows(has_run_subprocess=has_run_subprocess)
        members = ',"counters":' + encode_json(list(self.rows.values()))
        peak_bytes = 0
        for allocator, meter in self._gauges.meters.items():
            if allocator in self.rows:
                peak_bytes = max(peak_bytes, meter.framework_peak_bytes)
        if self._resets_peaks and peak_bytes:
            members += f',"framework_peak_bytes":{peak_bytes}'
        return members + ',"has_cache":true'

    def _members_without_rows(self, *, has_run_subprocess: bool) -> str:
        members = ""
        if not sys.modules.keys().isdisjoint(CACHING_MODULES):
            members += ',"has_cache":true'
        # A subprocess may have used PyTorch unseen. Under pytest-forked, the test itself runs in one.
        if not has_run_subprocess and self._sees_all_torch_allocations():
            members += ',"left_torch_idle":true'
        return members

    def _sees_all_torch_allocations(self) -> bool:
        """Whether PyTorch is loaded, and any GPU allocation by it would have produced a row."""
        return self._gauges.frameworks.counts_torch and not self._gauges.has_unreadable_allocator


def _kept_by_fixtures_bytes(meter: Meter, keys: Collection[Hashable]) -> int:
    """The total memory kept by the shared fixtures with these keys."""
    return sum(meter.fixtures[key].usage.kept_bytes for key in keys if key in meter.fixtures)
