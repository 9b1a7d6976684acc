"""Chooses each worker's next tests, by when their memory is expected to be free.

xdist starts a test only once its worker has been sent the one after it, so each is chosen ahead of time. A
wrong guess only makes a worker wait: the bookings decide when a test starts.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import ceil, log, log2
from typing import Hashable, Iterable, Sequence

from .feed import CONTEXT_BYTES
from .masks import by_place, rotated_order
from .units import Unit

_BATCH_S = 0.2  # quick tests are sent together, or the worker would wait for the controller
_LEAST_TEST_S = 0.002
_QUICK_S = 0.5  # below this, tests stay in their order, and so with their module's fixtures
_TOLERATED_WAIT_S = 0.25
_TOLERATED_WAIT_SHARE = 0.15  # of the test's own time
_SIZE_STEP = 1.25  # units whose sizes differ by less are of one class


@dataclass
class _Batch:
    """Tests that a worker has been sent together."""

    test_count: int  # of those that have yet to end
    sizes_bytes: Sequence[int]  # in the order of the job's devices
    start_s: float
    duration_s: float

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


class Timetable:
    """The units that have yet to be sent, and when those that were sent should run. It is false if empty."""

    def __init__(self, room_bytes: Sequence[int], worker_count: int) -> None:
        """`room_bytes` is what neighbours leave of each device."""
        self._room_bytes = room_bytes
        self._worker_count = worker_count
        self._by_class: dict[tuple[int, ...], deque[Unit]] = {}
        self._unit_count = 0
        self._batches: dict[Hashable, deque[_Batch]] = {}  # by worker

    def __bool__(self) -> bool:
        return bool(self._by_class)

    def add(self, units: Iterable[Unit]) -> None:
        """Within each class of size, the long ones go first."""
        for unit in sorted(units, key=_length_class, reverse=True):
            self._by_class.setdefault(_size_class(unit), deque()).append(unit)
            self._unit_count += 1

    def clear(self) -> None:
        """Forgets the units that have yet to be sent."""
        self._by_class = {}
        self._unit_count = 0

    def take(self, worker: Hashable, first_place: int, now_s: float) -> list[int]:
        """The heaviest tests that will fit when the worker gets to them, or else those that fit soonest."""
        free_s = self._free_s(worker, now_s)
        order = rotated_order(len(self._room_bytes), first_place)
        choices: dict[tuple[int, ...], _Batch] = {}
        for size_class in sorted(self._by_class, key=self._weight_s, reverse=True):
            unit = self._by_class[size_class][0]
            batch = _Batch(0, by_place(unit.sizes_bytes, order, len(order)), free_s, unit.duration_s)
            batch.start_s = self._earliest_s(worker, batch, free_s, now_s)
            choices[size_class] = batch
            if batch.start_s - free_s <= max(_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE * unit.duration_s):
                break
        else:
            size_class = min(choices, key=lambda each: choices[each].start_s)
        batch = choices[size_class]
        indexes, batch.duration_s = self._pop(size_class)
        batch.test_count = len(indexes)
        self._batches.setdefault(worker, deque()).append(batch)
        return indexes

    def assign(self, worker: Hashable, test_count: int, duration_s: float, now_s: float) -> None:
        """Notes tests that a worker was sent, though they were never in the timetable."""
        batch = _Batch(test_count, [0] * len(self._room_bytes), self._free_s(worker, now_s), duration_s)
        self._batches.setdefault(worker, deque()).append(batch)

    def end_test(self, worker: Hashable, now_s: float) -> None:
        """Notes that the worker has finished a test, and moves its later ones to suit."""
        batches = self._batches[worker]
        batches[0].test_count -= 1
        if batches[0].test_count:
            return
        batches.popleft()
        free_s = now_s
        for batch in batches:
            batch.start_s = self._earliest_s(worker, batch, free_s, now_s)
            free_s = batch.end_s

    def wants_more(self, worker: Hashable) -> bool:
        """Whether the worker could run out of tests before the controller hears from it again."""
        batches = self._batches.get(worker, deque())
        if sum(batch.test_count for batch in batches) < 2:
            return True
        return len(batches) == 1 and batches[0].duration_s < 2 * _BATCH_S

    def remove(self, worker: Hashable) -> None:
        """Forgets a worker that has ended."""
        self._batches.pop(worker, None)

    def _free_s(self, worker: Hashable, now_s: float) -> float:
        batches = self._batches.get(worker)
        return max(now_s, batches[-1].end_s) if batches else now_s

    def _pop(self, size_class: tuple[int, ...]) -> tuple[list[int], float]:
        """The tests of one batch, and their time. Batches shrink near the end, so that all end together."""
        units = self._by_class[size_class]
        indexes: list[int] = []
        duration_s = 0.0
        for _ in range(max(1, self._unit_count // (2 * self._worker_count))):
            unit = units.popleft()
            self._unit_count -= 1
            indexes += unit.indexes
            duration_s += max(unit.duration_s, _LEAST_TEST_S)
            if not units or duration_s + units[0].duration_s > _BATCH_S:
                break
        if not units:
            del self._by_class[size_class]
        return indexes, duration_s

    def _weight_s(self, size_class: tuple[int, ...]) -> float:
        """For how long the class's next unit takes up all the workers or all the memory, if that is more."""
        unit = self._by_class[size_class][0]
        share = sum(unit.sizes_bytes) / max(self._room_bytes)
        return max(unit.duration_s, _LEAST_TEST_S) * max(share, 1 / self._worker_count)

    def _earliest_s(self, worker: Hashable, batch: _Batch, from_s: float, now_s: float) -> float:
        """When the batch first fits beside the other workers', for most of its time."""
        others = [
            # A test that is late is taken to end soon.
            (other.start_s, max(other.end_s, now_s + _LEAST_TEST_S), other.sizes_bytes)
            for other_worker, batches in self._batches.items()
            if other_worker != worker
            for other in batches
        ]

        def fits(time_s: float) -> bool:
            running = [sizes for start_s, end_s, sizes in others if start_s <= time_s < end_s]
            return all(
                size_bytes + sum(sizes[place] for sizes in running) <= self._room_bytes[place]
                for place, size_bytes in enumerate(batch.sizes_bytes)
                if size_bytes and running
            )

        starts_s = sorted({from_s, *(end_s for _, end_s, _ in others if end_s > from_s)})
        for time_s in starts_s[:-1]:
            until_s = time_s + batch.duration_s * (1 - _TOLERATED_WAIT_SHARE)
            if fits(time_s) and all(fits(start_s) for start_s, _, _ in others if time_s < start_s < until_s):
                return time_s
        return starts_s[-1]


def _size_class(unit: Unit) -> tuple[int, ...]:
    return tuple(ceil(log(max(size / (2 * CONTEXT_BYTES), 1), _SIZE_STEP)) for size in unit.sizes_bytes)


def _length_class(unit: Unit) -> int:
    return ceil(4 * log2(max(unit.duration_s, _QUICK_S)))
