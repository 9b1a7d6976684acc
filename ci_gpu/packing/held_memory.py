"""Estimates the GPU memory that a pytest process holds between tests, without asking the driver."""

from __future__ import annotations

import os
from collections import Counter
from typing import Mapping, Sequence

import pytest

from ..inprocess.counters import CounterTracker
from ..inprocess.forking_fixtures import ForkingFixtures
from ..inprocess.real import calls
from .booker import HeldMemory
from .feed import CONTEXT_BYTES


class HeldMemoryTracker:
    """Adds up a process's contexts, its allocators' reserved memory, and its shared fixtures' servers.

    A server is a child process that a shared fixture has started. Each `Counter` maps device ordinals to
    bytes.
    """

    def __init__(self, counters: CounterTracker, forking: ForkingFixtures) -> None:
        self._counters = counters
        self._forking = forking
        self._context_bytes: Counter[int] = Counter()
        self._servers: dict[pytest.FixtureDef[object], Counter[int]] = {}  # keyed by the server's fixture
        self._last_need_bytes: Sequence[int] | None = ()

    @property
    def has_more_than_contexts(self) -> bool:
        """Whether the process holds anything that a booking's headroom would not cover."""
        return any(self._servers.values()) or self._counters.exceeds_headroom

    def add_test(self, item: pytest.Item, needs_bytes: Sequence[int] | None) -> None:
        """Records a test that has ended, and its expected need on each device, which is None if unknown."""
        self._last_need_bytes = needs_bytes
        known_bytes = () if needs_bytes is None else needs_bytes
        for ordinal, need_bytes in enumerate(known_bytes):
            self._context_bytes[ordinal] = max(self._context_bytes[ordinal], min(need_bytes, CONTEXT_BYTES))
        if self._forking.set_ups and isinstance(item, pytest.Function):
            self._add_servers(item, known_bytes)

    def held_memory(self, next_item: pytest.Item | None) -> HeldMemory:
        """Returns what the process holds now, and how much of that is unrelated to the next test.

        Unrelated memory is the servers and live tensors that the next test does not use.
        """
        for allocator in self._counters.rows:
            self._context_bytes[allocator.ordinal] = CONTEXT_BYTES
        # The last test's peak includes the servers that have ended since.
        last_peak_bytes = self._last_peak_bytes(sum(self._servers.values(), Counter()))
        self._forget_ended_servers()
        servers_bytes: Counter[int] = sum(self._servers.values(), Counter())
        held_bytes = self._context_bytes + servers_bytes
        unrelated_bytes = servers_bytes - self._requested_servers_bytes(next_item)
        for allocator, row in self._counters.rows.items():
            held_bytes[allocator.ordinal] += _reserved_or_live(row.end_reserved_bytes, row.end_bytes)
            baseline_bytes = self._counters.isolated_baseline_bytes(allocator, _fixture_names(next_item))
            unrelated_bytes[allocator.ordinal] += max(0, row.end_bytes - baseline_bytes)
        return HeldMemory(
            held_bytes=_as_list(held_bytes),
            unrelated_bytes=_as_list(unrelated_bytes),
            last_need_bytes=self._last_need_bytes,
            last_peak_bytes=_as_list(last_peak_bytes),
        )

    def _add_servers(self, item: pytest.Function, needs_bytes: Sequence[int]) -> None:
        """Records the servers that the test's fixtures have started.

        A server is assumed to hold whatever part of the test's need is not otherwise accounted for.
        """
        for name in self._forking.set_ups.keys() & item.fixturenames:
            for fixture in item._fixtureinfo.name2fixturedefs.get(name, ()):
                is_new = fixture.cached_result is not None and fixture not in self._servers
                # `set_ups` lists a fixture if any process on the host forked during its set-up, so also check
                # that this process has a child.
                if is_new and _has_children():
                    known_bytes = self._last_peak_bytes(self._requested_servers_bytes(item))
                    self._servers[fixture] = Counter(dict(enumerate(needs_bytes))) - known_bytes

    def _forget_ended_servers(self) -> None:
        """Forgets the servers of fixtures that have been torn down, which have no cached result."""
        self._servers = {fixture: sizes for fixture, sizes in self._servers.items() if fixture.cached_result}

    def _last_peak_bytes(self, servers_bytes: Counter[int]) -> Counter[int]:
        """The process's peak memory during the last test, plus the given memory of servers."""
        peak_bytes = self._context_bytes + servers_bytes
        for allocator, row in self._counters.rows.items():
            peak_bytes[allocator.ordinal] += _reserved_or_live(row.most_reserved_bytes, row.least_peak_bytes)
        return peak_bytes

    def _requested_servers_bytes(self, item: pytest.Item | None) -> Counter[int]:
        """The memory of the servers whose fixtures the test asks for."""
        names = _fixture_names(item)
        return sum((sizes for fixture, sizes in self._servers.items() if fixture.argname in names), Counter())


def _reserved_or_live(reserved_bytes: int | None, live_bytes: int) -> int:
    """An allocator's reserved memory, or its live memory if it reports none reserved."""
    return reserved_bytes if reserved_bytes else live_bytes


def _fixture_names(item: pytest.Item | None) -> Sequence[str]:
    return getattr(item, "fixturenames", ())


def _as_list(sizes_bytes: Mapping[int, int]) -> list[int]:
    """Converts sizes keyed by ordinal into a list, which ends at the highest ordinal present."""
    length = max(sizes_bytes, default=-1) + 1
    return [sizes_bytes.get(ordinal, 0) for ordinal in range(length)]


def _has_children() -> bool:
    """Whether this process has any child. It neither waits for one nor reaps one."""
    try:
        calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except OSError:
        return False
    return True
