"""Reads the frameworks' counters around each test, for `ci_gpu.model.Counters`."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, Collection, NamedTuple

from .frameworks import CACHING_MODULES, Allocator, Frameworks, TorchAllocator
from .real import calls

_WORTH_COLLECTING_BYTES = 1 << 30
_WORTH_GIVING_BACK_BYTES = 1 << 27  # less fits in any booking's headroom


class Row(NamedTuple):
    """The fields of `ci_gpu.model.Counters`, which are sent as a list in this order."""

    framework: str
    uuid: str
    pci_address: str
    start_bytes: int = 0
    end_bytes: int = 0
    least_peak_bytes: int = 0
    most_peak_bytes: int | None = None
    least_reserved_bytes: int | None = None
    most_reserved_bytes: int | None = None
    end_reserved_bytes: int | None = None
    is_used: bool = False
    inherited_bytes: int = 0
    set_up_bytes: int = 0
    torn_down_bytes: int = 0


_ROW = ',["%s","%s","%s"' + ",%s" * (len(Row._fields) - 3) + "]"  # its texts are hex digits and the like


class _Usage:
    """Who has one allocator's live memory."""

    def __init__(self) -> None:
        self.at_start: Any = None  # the counters when the test began
        self.latest: Any = None  # those at its end, which also serve for the next test's start
        self.imported_bytes = 0  # taken before the first test, as any process of the suite would
        self.fixture_bytes: dict[Any, int] = {}  # by the definition of each shared fixture that is set up
        self.shared_at_start: dict[Any, int] = {}
        self.set_up_bytes = self.torn_down_bytes = 0  # of shared fixtures, in this test
        self.kept_bytes = 0  # all that tests have ended with beyond what they began with


class Counters:
    """No method raises. An allocator that cannot be read is left out."""

    def __init__(self, *, resets_peak: bool) -> None:
        self.fixture_names: Collection[str] = ()  # those that the running test asks for
        self.rows: dict[Allocator, Row] = {}  # of the last test
        self.gives_cache_back = False  # after each test, when tests are packed
        self._resets_peak = resets_peak
        self._frameworks = Frameworks()
        self._usages: dict[Allocator, _Usage] = {}
        self._is_first = True

    def begin_test(self) -> None:
        self.fixture_names = ()
        if self._resets_peak and not self._frameworks.sees_resets:
            with suppress(Exception):
                self._frameworks.watch_resets()
        # Later tests follow one whose end has just looked for new allocators.
        for allocator, usage in self._in_use() if self._is_first else self._usages.items():
            usage.shared_at_start = usage.fixture_bytes.copy()
            usage.set_up_bytes = usage.torn_down_bytes = 0
            try:
                if self._resets_peak and isinstance(allocator, TorchAllocator):
                    allocator.reset_peak()
                usage.at_start = usage.latest or allocator.read()
                if self._resets_peak and allocator.framework == "torch":  # as another reading would show
                    live = usage.at_start["allocated_bytes"]["all"]
                    live["peak"] = live["current"]
                live_bytes = allocator.bounds.live_bytes(usage.at_start)
                usage.imported_bytes = live_bytes if self._is_first else min(usage.imported_bytes, live_bytes)
            except Exception:
                usage.at_start = None
            usage.latest = None
        self._is_first = False

    def unshared_bytes(self) -> dict[Allocator, int]:
        """Live memory that no shared fixture took."""
        sizes_bytes = {}
        for allocator, usage in self._in_use():
            with suppress(Exception):
                live_bytes = allocator.bounds.live_bytes(allocator.read())
                sizes_bytes[allocator] = live_bytes - sum(usage.fixture_bytes.values())
        return sizes_bytes

    def add_fixture(self, fixturedef: Any, before_bytes: dict[Allocator, int]) -> bool:
        """Returns whether it took any memory."""
        for allocator, after_bytes in self.unshared_bytes().items():
            if (taken_bytes := after_bytes - before_bytes.get(allocator, 0)) > 0:
                self._usages[allocator].fixture_bytes[fixturedef] = taken_bytes
                self._usages[allocator].set_up_bytes += taken_bytes
        return any(fixturedef in usage.fixture_bytes for usage in self._usages.values())

    def drop_fixture(self, fixturedef: Any) -> None:
        for usage in self._usages.values():
            usage.torn_down_bytes += usage.fixture_bytes.pop(fixturedef, 0)

    def end_test(self) -> str:
        """The JSON members that a test's end has beyond its name and outcome."""
        self.refresh()
        rows, members = self.rows, ""
        for allocator, row in rows.items():
            self._usages[allocator].kept_bytes += max(0, row.end_bytes - row.start_bytes - row.set_up_bytes)
            members += (_ROW % row).replace("None", "null").replace("True", "true").replace("False", "false")
        members = members and f',"counters":[{members[1:]}]'
        if self._resets_peak:
            try:
                members += f',"framework_peak_bytes":{self._torch_peak_bytes(rows):d}'
            except Exception:
                members += ',"framework_peak_bytes":null'
        if rows or not sys.modules.keys().isdisjoint(CACHING_MODULES):
            members += ',"has_cache":true'
        return members

    def refresh(self) -> None:
        self.rows = self._read()
        if self.gives_cache_back and self.holds_much:
            with suppress(Exception):
                self._give_back()
            self.rows = self._read()

    @property
    def holds_much(self) -> bool:
        return any((row.end_reserved_bytes or 0) > _WORTH_GIVING_BACK_BYTES for row in self.rows.values())

    def asked_bytes(self, allocator: Allocator, fixture_names: Collection[str]) -> int:
        """The live memory that a test with these fixtures would have with a process to itself."""
        usage = self._usages[allocator]
        sizes_bytes = (size for each, size in usage.fixture_bytes.items() if each.argname in fixture_names)
        return usage.imported_bytes + sum(sizes_bytes)

    def _give_back(self) -> None:
        growths_bytes = (row.end_bytes - row.start_bytes - row.set_up_bytes for row in self.rows.values())
        if max(growths_bytes) > _WORTH_GIVING_BACK_BYTES:
            for name in ("last_exc", "last_type", "last_value", "last_traceback"):
                vars(sys).pop(name, None)  # pytest keeps a failed test's frames there
            calls.collect_garbage()
        for allocator, row in self.rows.items():
            is_cached = (row.end_reserved_bytes or 0) - row.end_bytes > _WORTH_GIVING_BACK_BYTES
            if isinstance(allocator, TorchAllocator) and (is_cached or row.end_bytes > row.start_bytes):
                allocator.empty_cache()

    def _torch_peak_bytes(self, rows: dict[Allocator, Row]) -> int | None:
        """The counters have it already, where they count. Where they do not, a 0 is unknown."""
        if counted := [
            row.least_peak_bytes for each, row in rows.items() if isinstance(each, TorchAllocator)
        ]:
            return max(counted)
        peaks_bytes = (each.peak_bytes() for each in self._usages if isinstance(each, TorchAllocator))
        return max(peaks_bytes, default=0) or None

    def at_failure(self, ordinal: int | None, live_bytes: int) -> Row | None:
        """Those of the device that the error names, or else of the fullest."""
        rows = [row for allocator, row in self._read().items() if ordinal in (None, allocator.ordinal)]
        if not rows:  # its very first allocation was refused
            rows = [Row(*_identity(allocator)) for allocator in self._usages if allocator.ordinal == ordinal]
        row = max(rows, key=lambda row: row.end_bytes, default=None)
        # By now a collection of garbage may have freed what stood in the way. The error's own figure has it.
        return row._replace(end_bytes=live_bytes) if row and live_bytes > row.end_bytes * 1.01 else row

    def end_session(self) -> list[Row]:
        """A tensor that only a cycle of references keeps is no leak, and only a collection shows that."""
        if any(usage.kept_bytes >= _WORTH_COLLECTING_BYTES for usage in self._usages.values()):
            calls.collect_garbage()
        return list(self._read().values())

    def _in_use(self) -> Collection[tuple[Allocator, _Usage]]:
        self._frameworks.find()
        for allocator in self._frameworks.allocators[len(self._usages) :]:
            self._usages[allocator] = _Usage()
        return self._usages.items()

    def _read(self) -> dict[Allocator, Row]:
        rows = {}
        for allocator, usage in self._in_use():
            try:
                allocator.bounds.sees_resets = self._frameworks.sees_resets
                usage.latest = allocator.read()
                bounds = allocator.bounds.between(usage.at_start, usage.latest)
            except Exception:
                usage.latest = bounds = None
            if bounds:
                asked_bytes = 0
                for fixturedef, size_bytes in usage.shared_at_start.items():
                    asked_bytes += size_bytes * (fixturedef.argname in self.fixture_names)
                is_used = bounds.has_allocated or asked_bytes > 0
                inherited_bytes = max(0, bounds.start_bytes - usage.imported_bytes - asked_bytes)
                fixtures_bytes = (usage.set_up_bytes, usage.torn_down_bytes)
                rows[allocator] = Row._make(
                    (*_identity(allocator), *bounds[:-1], is_used, inherited_bytes, *fixtures_bytes)
                )
        return rows


def _identity(allocator: Allocator) -> tuple[str, str, str]:
    # vLLM fills the device with live tensors, so there even PyTorch's counters show a reservation.
    return "vllm" if "vllm" in sys.modules else allocator.framework, allocator.uuid, allocator.pci_address
