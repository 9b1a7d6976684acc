"""Chooses each worker's next tests, by when their memory is expected to be free.

xdist starts a test only once its worker has been sent the one after it, so each is chosen ahead of time. A
wrong guess only makes a worker wait: the bookings decide when a test starts.
"""

from __future__ import annotations

from collections import deque
from math import ceil, log, log2
from operator import itemgetter
from typing import Hashable, Iterable, NamedTuple, Sequence

from .feed import CONTEXT_BYTES
from .masks import by_place, rotated_order

_BATCH_S = 0.2  # quick tests are sent together, or the worker would wait for the controller
_LEAST_TEST_S = 0.002
_QUICK_S = 0.5  # below this, tests stay in their order, and so with their module's fixtures
_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE = 0.25, 0.15


class Unit(NamedTuple):
    """Tests that stay together on one worker."""

    indexes: Sequence[int]
    sizes_bytes: Sequence[int]  # with headroom, by the worker's numbers for the devices
    duration_s: float


class _Batch:
    """Units of one size that a worker has been sent."""

    def __init__(self, test_count: int, sizes_bytes: list[int], start_s: float, duration_s: float) -> None:
        self.test_count, self.sizes_bytes = test_count, sizes_bytes
        self.start_s, self.duration_s = start_s, duration_s


class Timetable:
    """`room_bytes` is what neighbours leave of each device."""

    def __init__(self, units: Iterable[Unit], room_bytes: Sequence[int], worker_count: int) -> None:
        self._room_bytes, self._worker_count = room_bytes, worker_count
        self._by_size: dict[tuple[int, ...], deque[Unit]] = {}
        self._batches: dict[Hashable, deque[_Batch]] = {}
        self._unit_count = 0
        for unit in sorted(units, key=lambda unit: -ceil(4 * log2(max(unit.duration_s, _QUICK_S)))):
            self.add(unit)

    def __bool__(self) -> bool:
        return bool(self._by_size)

    def add(self, unit: Unit) -> None:
        steps = [ceil(log(max(size / (2 * CONTEXT_BYTES), 1), 1.25)) for size in unit.sizes_bytes]
        self._by_size.setdefault(tuple(steps), deque()).append(unit)
        self._unit_count += 1

    def take(self, worker: Hashable, rotation: int, now_s: float) -> list[int]:
        """The heaviest tests that will fit when the worker gets to them, or else those that fit soonest."""
        own = self._batches.setdefault(worker, deque())
        free_s = max(now_s, own[-1].start_s + own[-1].duration_s) if own else now_s
        choices: list[tuple[float, tuple[int, ...], list[int]]] = []
        for size, units in sorted(self._by_size.items(), key=lambda pair: -self._weight_s(pair[1][0])):
            sizes_bytes, duration_s = self._placed(units[0], rotation), units[0].duration_s
            start_s = self._earliest_s(worker, sizes_bytes, duration_s, free_s, now_s)
            if start_s - free_s <= max(_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE * duration_s):
                break
            choices.append((start_s, size, sizes_bytes))
        else:
            start_s, size, sizes_bytes = min(choices, key=itemgetter(0))
        indexes, duration_s = self._pop(size)
        own.append(_Batch(len(indexes), sizes_bytes, start_s, duration_s))
        return indexes

    def end_test(self, worker: Hashable, now_s: float) -> None:
        own = self._batches[worker]
        own[0].test_count -= 1
        if not own[0].test_count:
            own.popleft()
            free_s = now_s
            for batch in own:
                batch.start_s = self._earliest_s(worker, batch.sizes_bytes, batch.duration_s, free_s, now_s)
                free_s = batch.start_s + batch.duration_s

    def wants_more(self, worker: Hashable) -> bool:
        own = self._batches.get(worker, deque())
        test_count = sum(batch.test_count for batch in own)
        return test_count < 2 or (len(own) == 1 and own[0].duration_s < 2 * _BATCH_S)

    def remove(self, worker: Hashable) -> None:
        self._batches.pop(worker, None)

    def _pop(self, size: tuple[int, ...]) -> tuple[list[int], float]:
        units, duration_s = self._by_size[size], 0.0
        indexes: list[int] = []
        for _ in range(max(1, self._unit_count // (2 * self._worker_count))):
            unit = units.popleft()
            self._unit_count -= 1
            indexes += unit.indexes
            duration_s += max(unit.duration_s, _LEAST_TEST_S)
            if not units or duration_s + units[0].duration_s > _BATCH_S:
                break
        if not units:
            del self._by_size[size]
        return indexes, duration_s

    def _weight_s(self, unit: Unit) -> float:
        """For how long it takes up all the workers or all the memory, whichever is more."""
        share = sum(unit.sizes_bytes) / max(self._room_bytes)
        return max(unit.duration_s, _LEAST_TEST_S) * max(share, 1 / self._worker_count)

    def _placed(self, unit: Unit, rotation: int) -> list[int]:
        count = len(self._room_bytes)
        return by_place(unit.sizes_bytes, rotated_order(count, rotation), count)

    def _earliest_s(
        self, worker: Hashable, sizes_bytes: list[int], duration_s: float, from_s: float, now_s: float
    ) -> float:
        others = [
            # A test that is late is taken to end soon.
            (batch.start_s, max(batch.start_s + batch.duration_s, now_s + _LEAST_TEST_S), batch.sizes_bytes)
            for other, batches in self._batches.items()
            if other != worker
            for batch in batches
        ]

        def fits(time_s: float) -> bool:
            running = [sizes for start_s, end_s, sizes in others if start_s <= time_s < end_s]
            return all(
                size_bytes + sum(sizes[place] for sizes in running) <= self._room_bytes[place]
                for place, size_bytes in enumerate(sizes_bytes)
                if size_bytes and running
            )

        starts_s = sorted({from_s, *(end_s for _, end_s, _ in others if end_s > from_s)})
        for time_s in starts_s[:-1]:
            ends_s = time_s + duration_s * (1 - _TOLERATED_WAIT_SHARE)
            if fits(time_s) and all(fits(start_s) for start_s, _, _ in others if time_s < start_s < ends_s):
                return time_s
        return starts_s[-1]
