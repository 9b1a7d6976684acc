"""What a pytest process holds of the devices between its tests, by its own account."""

from __future__ import annotations

import os
from collections import Counter
from typing import Mapping, Sequence

import pytest

from ..inprocess.counters import Counters
from ..inprocess.forking_fixtures import ForkingFixtures
from ..inprocess.real import calls
from .booker import Holdings
from .feed import CONTEXT_BYTES


class Account:
    """Adds up a process's contexts, what its allocators keep, and the servers of its shared fixtures.

    Each `Counter` has bytes by the process's own numbers for the devices.
    """

    def __init__(self, counters: Counters, forking: ForkingFixtures) -> None:
        self._counters = counters
        self._forking = forking
        self._context_bytes: Counter[int] = Counter()
        self._servers: dict[pytest.FixtureDef[object], Counter[int]] = {}  # by the fixture that started each
        self._needed_bytes: Sequence[int] | None = ()

    @property
    def has_more_than_contexts(self) -> bool:
        """Whether the process holds anything that a booking's headroom would not cover."""
        return any(self._servers.values()) or self._counters.holds_much

    def add_test(self, item: pytest.Item, needs_bytes: Sequence[int] | None) -> None:
        """Notes a test that has ended, and what it was expected to need."""
        self._needed_bytes = needs_bytes
        for ordinal, need_bytes in enumerate(needs_bytes or ()):
            self._context_bytes[ordinal] = max(self._context_bytes[ordinal], min(need_bytes, CONTEXT_BYTES))
        if not self._forking.ticks or not isinstance(item, pytest.Function):
            return
        for name in self._forking.ticks.keys() & item.fixturenames:
            for fixturedef in item._fixtureinfo.name2fixturedefs.get(name, ()):
                if fixturedef.cached_result and fixturedef not in self._servers and _has_children():
                    # The server is taken to have all of the need that nothing else accounts for.
                    needed_bytes = Counter(dict(enumerate(needs_bytes or ())))
                    self._servers[fixturedef] = needed_bytes - self._most_bytes(self._servers_bytes(item))

    def holdings(self, next_item: pytest.Item | None) -> Holdings:
        """What the process holds now, and how much of that the next test does not ask for."""
        for allocator in self._counters.rows:
            self._context_bytes[allocator.ordinal] = CONTEXT_BYTES
        accounted_bytes = self._most_bytes(sum(self._servers.values(), Counter()))
        self._servers = {each: sizes for each, sizes in self._servers.items() if each.cached_result}
        held_bytes = sum(self._servers.values(), self._context_bytes.copy())
        unasked_bytes = held_bytes - self._context_bytes - self._servers_bytes(next_item)
        for allocator, row in self._counters.rows.items():
            held_bytes[allocator.ordinal] += row.end_reserved_bytes or row.end_bytes
            asked_bytes = self._counters.asked_bytes(allocator, _fixture_names(next_item))
            unasked_bytes[allocator.ordinal] += max(0, row.end_bytes - asked_bytes)
        return Holdings(
            _listed(held_bytes), _listed(unasked_bytes), self._needed_bytes, _listed(accounted_bytes)
        )

    def _most_bytes(self, servers_bytes: Counter[int]) -> Counter[int]:
        """The most that the process held in the last test, with these servers."""
        most_bytes = self._context_bytes + servers_bytes
        for allocator, row in self._counters.rows.items():
            most_bytes[allocator.ordinal] += row.most_reserved_bytes or row.least_peak_bytes
        return most_bytes

    def _servers_bytes(self, item: pytest.Item | None) -> Counter[int]:
        """The memory of the servers that the test asks for."""
        names = _fixture_names(item)
        return sum((sizes for each, sizes in self._servers.items() if each.argname in names), Counter())


def _fixture_names(item: pytest.Item | None) -> Sequence[str]:
    return getattr(item, "fixturenames", ())


def _listed(sizes_bytes: Mapping[int, int]) -> list[int]:
    return [sizes_bytes.get(ordinal, 0) for ordinal in range(max(sizes_bytes, default=-1) + 1)]


def _has_children() -> bool:
    """A fixture is taken to have forked if any process of the host did meanwhile, so this checks it."""
    try:
        calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except OSError:
        return False
    return True
