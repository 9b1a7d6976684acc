"""Tracks the live memory that tests ended with, to separate leaks from garbage that was collected later."""

from typing import NamedTuple

from ci_gpu.inprocess.constants import LEAST_KEPT_BYTES
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Counters, Mark
from ci_gpu.report.types import TestReport

_MAX_TESTS = 50_000  # for each allocator

_AllocatorKey = tuple[str | None, str]  # (process, the framework's UUID for the device)
_TestKey = tuple[int | None, int]  # (worker, start_ns) of a TestReport


class _TestWithKeptMemory(NamedTuple):
    """The memory of one allocator that a test had at its end, and not at its start."""

    key: _TestKey
    end: Mark
    live_bytes: int  # how much of that memory is still live, according to the process's latest report


class KeptMemory:
    """Attributes each allocator's live memory to the tests that left it.

    A process reports in `kept` marks which test's memory was freed. If it cannot, as with JAX, the total
    freed is subtracted from every test's share, so that no test is blamed for more than it certainly left.
    """

    def __init__(self) -> None:
        self._tests: dict[_AllocatorKey, dict[str, _TestWithKeptMemory]] = {}  # by allocator, then by test id
        self._imported_bytes: dict[_AllocatorKey, int] = {}  # the memory that was live before the first test
        # Counters corrected for garbage, by test and then by the framework's UUID.
        self._with_garbage: dict[_TestKey, dict[str, Counters]] = {}

    def add_test(self, report: TestReport, end: Mark) -> None:
        """Records the memory that a finished test left live."""
        for counters in end.counters:
            allocator = (end.process, counters.uuid)
            self._imported_bytes.setdefault(allocator, counters.start_bytes)
            # Unlike `kept_bytes`, the growth includes a failed test's locals, which pytest keeps alive.
            growth_bytes = counters.end_bytes - counters.start_bytes - counters.set_up_bytes
            live_bytes = highest(counters.kept_bytes, growth_bytes)
            if live_bytes is None or live_bytes < LEAST_KEPT_BYTES:
                continue
            tests = self._tests.setdefault(allocator, {})
            if len(tests) < _MAX_TESTS:
                tests[report.id] = _TestWithKeptMemory((report.worker, report.start_ns), end, live_bytes)

    def add_freed(self, mark: Mark) -> None:
        """Applies a `kept` mark, which reports how much of an earlier test's memory is still live."""
        for freed in mark.counters:
            tests = self._tests.get((mark.process, freed.uuid), {})
            test = tests.get(mark.name)
            if test is None:
                continue
            tests[mark.name] = test._replace(live_bytes=min(test.live_bytes, freed.end_bytes))
            if freed.own_bytes:
                self._add_garbage(test, freed.uuid, freed.own_bytes)

    def _add_garbage(self, test: _TestWithKeptMemory, device: str, garbage_bytes: int) -> None:
        """Moves garbage from a test's kept memory to its own, as if it had been collected in the test."""
        at_end = {counters.uuid: counters for counters in test.end.counters}
        counters = at_end[device]
        if counters.own_bytes is None or counters.kept_bytes is None:
            return
        garbage_bytes = min(garbage_bytes, counters.kept_bytes)
        self._with_garbage.setdefault(test.key, at_end)[device] = counters._replace(
            own_bytes=counters.own_bytes + garbage_bytes, kept_bytes=counters.kept_bytes - garbage_bytes
        )

    @property
    def has_garbage(self) -> bool:
        """Whether `with_garbage_as_own` would change any report."""
        return bool(self._with_garbage)

    def with_garbage_as_own(self, report: TestReport) -> TestReport:
        """Moves memory that was later collected as garbage from a test's kept memory to its own memory."""
        corrected = self._with_garbage.get((report.worker, report.start_ns))
        if corrected is None or report.memory_own_bytes is None:
            return report
        return report._replace(
            memory_own_bytes=highest(report.memory_own_bytes, *(c.own_bytes for c in corrected.values())),
            memory_kept_bytes=highest(*(c.kept_bytes for c in corrected.values())),
        )

    def holders_of(self, process: str | None, counters: Counters) -> dict[str, int]:
        """Maps earlier tests' ids to the bytes that each certainly left of a test's inherited memory."""
        return self._surely_live_bytes((process, counters.uuid), counters.inherited_bytes)

    def take_leaks(self, process: str | None, counters: Counters) -> dict[str, int]:
        """Maps passed tests' ids to the bytes that each certainly leaked, and forgets the allocator.

        `counters` are from the end of the process's session.
        """
        allocator = (process, counters.uuid)
        live_bytes = counters.end_bytes - self._imported_bytes.pop(allocator, 0)
        sizes_bytes = self._surely_live_bytes(allocator, live_bytes)
        tests = self._tests.pop(allocator, {})
        return {name: size for name, size in sizes_bytes.items() if tests[name].end.outcome == "passed"}

    def _surely_live_bytes(self, allocator: _AllocatorKey, live_bytes: int) -> dict[str, int]:
        """Maps test ids to a lower bound on each test's share of an allocator's `live_bytes`."""
        tests = self._tests.get(allocator, {})
        freed_bytes = max(0, sum(test.live_bytes for test in tests.values()) - live_bytes)
        sizes_bytes = {name: test.live_bytes - freed_bytes for name, test in tests.items()}
        return {name: size for name, size in sizes_bytes.items() if size >= LEAST_KEPT_BYTES}
