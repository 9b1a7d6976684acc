"""What a pytest process holds between its tests, by its own account."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Mapping, Sequence

from ..inprocess.counters import Counters
from ..inprocess.forking_fixtures import ForkingFixtures
from ..inprocess.real import calls
from .booker import Holdings
from .feed import CONTEXT_BYTES


class Account:
    """Contexts, what the allocators keep, and the servers of shared fixtures."""

    def __init__(self, counters: Counters, forking: ForkingFixtures) -> None:
        self._counters, self._forking = counters, forking
        self._context_bytes: Counter[int] = Counter()
        self._servers: dict[Any, Counter[int]] = {}  # by the definition of a fixture that started processes
        self._needed_bytes: Sequence[int] | None = ()

    def add_test(self, item: Any, needs_bytes: Sequence[int] | None) -> None:
        """Once it has ended."""
        if needs_bytes is not self._needed_bytes:
            self._context_bytes |= Counter(dict(enumerate(min(n, CONTEXT_BYTES) for n in needs_bytes or ())))
        self._needed_bytes = needs_bytes
        for name in self._forking.ticks.keys() & getattr(item, "fixturenames", ()):
            for fixturedef in item._fixtureinfo.name2fixturedefs.get(name, ()):
                if fixturedef.cached_result and fixturedef not in self._servers and _has_children():
                    needed_bytes = Counter(dict(enumerate(needs_bytes or ())))
                    self._servers[fixturedef] = needed_bytes - self._most_bytes(self._servers_bytes(item))

    @property
    def has_more_than_contexts(self) -> bool:
        return any(self._servers.values()) or self._counters.holds_much

    def holdings(self, next_item: Any) -> Holdings:
        self._context_bytes |= Counter({each.ordinal: CONTEXT_BYTES for each in self._counters.rows})
        accounted_bytes = self._most_bytes(sum(self._servers.values(), Counter()))
        self._servers = {each: sizes for each, sizes in self._servers.items() if each.cached_result}
        held_bytes = sum(self._servers.values(), self._context_bytes.copy())
        unasked_bytes = held_bytes - self._context_bytes - self._servers_bytes(next_item)
        for allocator, row in self._counters.rows.items():
            kept_bytes = row.end_reserved_bytes or row.end_bytes
            held_bytes[allocator.ordinal] += kept_bytes
            asked_bytes = self._counters.asked_bytes(allocator, getattr(next_item, "fixturenames", ()))
            unasked_bytes[allocator.ordinal] += max(0, row.end_bytes - asked_bytes)
        return Holdings(
            _listed(held_bytes), _listed(unasked_bytes), self._needed_bytes, _listed(accounted_bytes)
        )

    def _most_bytes(self, servers_bytes: Counter[int]) -> Counter[int]:
        """In the last test."""
        most_bytes = self._context_bytes + servers_bytes
        for allocator, row in self._counters.rows.items():
            most_bytes[allocator.ordinal] += row.most_reserved_bytes or row.least_peak_bytes
        return most_bytes

    def _servers_bytes(self, item: Any) -> Counter[int]:
        """Of those that it asks for."""
        names = getattr(item, "fixturenames", ())
        return sum((sizes for each, sizes in self._servers.items() if each.argname in names), Counter())


def _listed(sizes_bytes: Mapping[int, int]) -> list[int]:
    return [sizes_bytes.get(ordinal, 0) for ordinal in range(max(sizes_bytes, default=-1) + 1)]


def _has_children() -> bool:
    """A fixture is taken to have forked if any process of the host did meanwhile."""
    try:
        calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
