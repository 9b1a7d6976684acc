"""Gives each test and each shared fixture its row of `ci_gpu.model.records.Counters`, for each device."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Collection, Hashable, NamedTuple

from .allocators import Allocator, TorchAllocator
from .frameworks import CACHING_MODULES
from .gauges import Gauges
from .meter import NOISE_BYTES, Meter, SharedFixture, SpanUsage
from .real import calls, encode_json

_WORTH_GIVING_BACK_BYTES = 1 << 27  # less fits in any booking's headroom


class CounterRow(NamedTuple):
    """The fields of `ci_gpu.model.records.Counters`, which are sent as a list in this order."""

    framework: str
    uuid: str
    pci_address: str
    start_bytes: int = 0
    end_bytes: int = 0
    least_peak_bytes: int = 0
    most_peak_bytes: int | None = None
    least_reserved_bytes: int = 0
    most_reserved_bytes: int | None = None
    end_reserved_bytes: int = 0
    is_used: bool = False
    inherited_bytes: int = 0
    set_up_bytes: int = 0
    own_bytes: int | None = None
    kept_bytes: int | None = None
    alone_peak_bytes: int | None = None
    set_up_reserved_bytes: int = 0


class Counters:
    """Measures each test and each shared fixture by the frameworks' allocator counters.

    The pytest hooks call it at each boundary, and send the rows that it returns.
    """

    def __init__(self, *, resets_peaks: bool) -> None:
        self.fixture_names: Collection[str] = ()  # those that the running test asks for
        self.rows: dict[Allocator, CounterRow] = {}  # of the last test
        self.refusals = 0  # how often the last test ran out of memory, whether or not it caught the error
        self.gives_cache_back = False  # after each test, when tests are packed
        self._resets_peaks = resets_peaks
        self._gauges = Gauges(resets_peaks=resets_peaks)
        self._set_up: dict[Hashable, str] = {}  # in the running test: each shared fixture's name, by its key
        self._torn_down: set[Hashable] = set()
        self._swapped_bytes: dict[Allocator, int] = {}  # torn down, and set up again with another parameter
        self._is_tearing_down = False
        self._held_values: list[object] = []
        self._kept_bytes = 0  # by all tests

    def begin_session(self) -> list[CounterRow]:
        """Returns a row for each device on which importing the tests has taken memory."""
        self._gauges.read()
        self._gauges.assign_new_blocks(None, {})
        rows = []
        for allocator, meter in self._gauges.meters.items():
            meter.imported_bytes = meter.level.live_bytes
            if meter.imported_bytes > NOISE_BYTES:
                rows.append(
                    CounterRow(*_device_fields(allocator), own_bytes=0, kept_bytes=meter.imported_bytes)
                )
        return rows

    def begin_test(self) -> None:
        """Starts to measure a test, at the reading that ended the last one. That saves a reading."""
        self.fixture_names = ()
        self._set_up = {}
        self._torn_down = set()
        self._swapped_bytes = {}
        self._gauges.begin_test()

    def begin_set_up(self) -> None:
        """Starts to measure the set-up of a shared fixture."""
        self.end_teardown()
        self._gauges.open_span()

    def end_set_up(self, key: Hashable, name: str) -> list[CounterRow]:
        """Ends a shared fixture's set-up. Returns a row for each device of which it took memory."""
        self._set_up[key] = name
        self._torn_down.discard(key)
        rows = []
        usages = self._gauges.close_span()
        for allocator, usage in usages.items():
            fixtures = self._gauges.meters[allocator].fixtures
            if key in fixtures:
                earlier_bytes = self._swapped_bytes.get(allocator, 0)
                self._swapped_bytes[allocator] = earlier_bytes + fixtures.pop(key).usage.kept_bytes
            if usage.kept_bytes or usage.own_bytes:
                fixtures[key] = SharedFixture(name, usage)
                rows.append(
                    CounterRow(
                        *_device_fields(allocator), own_bytes=usage.own_bytes, kept_bytes=usage.kept_bytes
                    )
                )
        if rows:
            self._gauges.assign_new_blocks(None, usages)
        return rows

    def begin_teardown(self, key: Hashable, value: object) -> None:
        """A shared fixture is about to be torn down. `value` is its value, if the running test has that.

        pytest lets go of all the test's arguments at once. Holding this one a moment longer tells its memory
        from theirs.
        """
        self._torn_down.add(key)
        self._held_values.append(value)
        if not self._is_tearing_down:
            self._is_tearing_down = True
            self._gauges.open_span()

    def end_teardown(self) -> None:
        """Ends the teardown of shared fixtures, if one is being measured."""
        if self._is_tearing_down:
            self._is_tearing_down = False
            self._gauges.close_span()

    def end_test(self, name: str, *, has_raised: bool, has_run_subprocess: bool) -> str:
        """Ends the measuring of a test. Returns its figures as JSON members for its last message."""
        self.end_teardown()
        meters = self._gauges.meters
        usages = self._gauges.close_span()
        self.refusals = sum(meter.refusals for meter in meters.values())
        self.rows = {}
        for allocator, usage in usages.items():
            if has_raised and usage.own_bytes is not None:  # its traceback has its locals
                usage = usage._replace(own_bytes=usage.own_bytes + usage.kept_bytes, kept_bytes=0)
            meter = meters[allocator]
            if meter.highest.reserved_peak_bytes or meter.refusals:
                self.rows[allocator] = self._row(allocator, meter, usage)
            for key in self._torn_down:
                meter.fixtures.pop(key, None)
        if self._held_values:
            self._held_values = []
            self._read_ends()
        if self.rows:
            self._gauges.assign_new_blocks(name, usages)
            self._kept_bytes += sum(usage.kept_bytes for usage in usages.values())
        if self.gives_cache_back:
            self._give_back()
        return self._json_members(has_run_subprocess=has_run_subprocess)

    def take_freed(self) -> list[tuple[str, CounterRow]]:
        """Returns each earlier test that has lost memory since the last call, with its `kept` mark's row."""
        freed = []
        for allocator, owners in self._gauges.owners.items():
            while owners.changed:
                test = owners.changed.pop()
                device = _device_fields(allocator)
                row = CounterRow(*device, end_bytes=test.live_bytes, own_bytes=test.garbage_bytes)
                freed.append((test.name, row))
        return freed

    def count_refusals(self) -> int:
        """How often the running test has run out of memory so far."""
        self._gauges.read()
        return sum(meter.refusals for meter in self._gauges.meters.values())

    def refresh(self) -> None:
        """Reads the end of the last test again, after more of its fixtures have been torn down."""
        self.end_teardown()
        self._held_values = []
        self._read_ends()
        if self.gives_cache_back:
            self._give_back()

    @property
    def holds_much(self) -> bool:
        """Whether the last test left more reserved than a booking's headroom covers."""
        return any(row.end_reserved_bytes > _WORTH_GIVING_BACK_BYTES for row in self.rows.values())

    def asked_bytes(self, allocator: Allocator, fixture_names: Collection[str]) -> int:
        """The live memory that a test with these fixtures would have with a process to itself."""
        return self._gauges.meters[allocator].asked_bytes(fixture_names)

    def at_failure(self, ordinal: int | None, live_bytes: int) -> CounterRow | None:
        """Returns the running test's row so far, of the device that an error names or of the fullest."""
        self._gauges.read()
        rows = []
        for allocator, meter in self._gauges.meters.items():
            is_candidate = (
                meter.highest.reserved_peak_bytes > 0 if ordinal is None else ordinal == allocator.ordinal
            )
            if is_candidate:
                rows.append(self._row(allocator, meter, SpanUsage(own_bytes=None, kept_bytes=0)))
        row = max(rows, key=lambda row: row.end_bytes, default=None)
        # By now a collection of garbage may have freed what stood in the way. The error's own figure has it.
        if row and live_bytes > row.end_bytes * 1.01:
            return row._replace(end_bytes=live_bytes)
        return row

    def end_session(self) -> list[CounterRow]:
        """Returns what is still live after the last test.

        Garbage is collected first, since only that tells a leak from a cycle of references.
        """
        if self._kept_bytes > NOISE_BYTES:
            calls.collect_garbage()
        self._read_ends()
        self._gauges.assign_new_blocks(None, {})
        return [CounterRow(*row[:3], end_bytes=row.end_bytes) for row in self.rows.values()]

    def close(self) -> None:
        """Removes the callbacks that the session needed."""
        self._gauges.close()

    def _row(self, allocator: Allocator, meter: Meter, usage: SpanUsage) -> CounterRow:
        names = {*self.fixture_names, *self._set_up.values()}
        swapped_bytes = self._swapped_bytes.get(allocator, 0)
        set_up_bytes = _taken_bytes(meter, self._set_up)
        asked_bytes = meter.asked_bytes(names)
        fixtures = meter.usages_of(names)
        is_settled = usage.own_bytes is not None
        return CounterRow(
            *_device_fields(allocator),
            start_bytes=meter.start.live_bytes,
            end_bytes=meter.level.live_bytes,
            least_peak_bytes=meter.highest.peak_bytes,
            most_peak_bytes=meter.highest.peak_bytes if is_settled else meter.level.peak_bytes,
            least_reserved_bytes=meter.least_reserved_bytes,
            most_reserved_bytes=meter.highest.reserved_peak_bytes,
            end_reserved_bytes=meter.level.reserved_bytes,
            is_used=usage.has_allocated or bool(fixtures),
            inherited_bytes=max(0, meter.start.live_bytes - swapped_bytes - (asked_bytes - set_up_bytes)),
            set_up_bytes=set_up_bytes,
            own_bytes=usage.own_bytes,
            kept_bytes=usage.kept_bytes,
            alone_peak_bytes=meter.alone_peak_bytes(usage, names),
            set_up_reserved_bytes=max((fixture.reserved_peak_bytes for fixture in fixtures), default=0),
        )

    def _read_ends(self) -> None:
        """Reads the counters again, and makes that the end of the last test's rows."""
        self._gauges.read()
        for allocator, meter in self._gauges.meters.items():
            if allocator in self.rows:
                row = self.rows[allocator]
                self.rows[allocator] = row._replace(
                    end_bytes=meter.level.live_bytes,
                    end_reserved_bytes=meter.level.reserved_bytes,
                    least_reserved_bytes=min(row.least_reserved_bytes, meter.level.reserved_bytes),
                )

    def _give_back(self) -> None:
        """Frees the last test's garbage and empties the caches, so that other workers have room."""
        if not self.holds_much:
            return
        growths_bytes = (row.end_bytes - row.start_bytes - row.set_up_bytes for row in self.rows.values())
        if max(growths_bytes) > _WORTH_GIVING_BACK_BYTES:
            for name in ("last_exc", "last_type", "last_value", "last_traceback"):
                vars(sys).pop(name, None)  # pytest keeps a failed test's frames there
            calls.collect_garbage()
        for allocator, row in self.rows.items():
            if isinstance(allocator, TorchAllocator) and _is_worth_emptying(row):
                with suppress(Exception):
                    allocator.empty_cache()
        self._read_ends()

    def _json_members(self, *, has_run_subprocess: bool) -> str:
        members = ""
        if self.rows:
            members += ',"counters":' + encode_json(list(self.rows.values()))
        meters = self._gauges.meters
        peaks_bytes = [meters[each].highest.framework_peak_bytes for each in self.rows if each in meters]
        if self._resets_peaks and any(peaks_bytes):
            members += f',"framework_peak_bytes":{max(peaks_bytes):d}'
        if self.rows or not sys.modules.keys().isdisjoint(CACHING_MODULES):
            members += ',"has_cache":true'
        # Under pytest-forked, the test itself runs in a subprocess.
        if not self.rows and not has_run_subprocess and self._counts_all_of_torch():
            members += ',"left_torch_idle":true'
        return members

    def _counts_all_of_torch(self) -> bool:
        """Whether PyTorch is loaded, and any allocation of its would have given the test a row."""
        return self._gauges.frameworks.counts_torch and not self._gauges.has_lost_one


def _is_worth_emptying(row: CounterRow) -> bool:
    has_large_cache = row.end_reserved_bytes - row.end_bytes > _WORTH_GIVING_BACK_BYTES
    return has_large_cache or row.end_bytes > row.start_bytes


def _taken_bytes(meter: Meter, keys: Collection[Hashable]) -> int:
    """The memory that the shared fixtures with these keys have kept."""
    return sum(meter.fixtures[key].usage.kept_bytes for key in keys if key in meter.fixtures)


def _device_fields(allocator: Allocator) -> tuple[str, str, str]:
    """The first three fields of a row: the framework, the device's UUID and its PCI address."""
    # vLLM fills the device with live tensors, so there even PyTorch's counters show a reservation.
    framework = "vllm" if "vllm" in sys.modules else allocator.framework
    return framework, allocator.uuid, allocator.pci_address
