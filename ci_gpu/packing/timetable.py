"""Chooses each worker's next tests, by when their memory is expected to be free.

xdist starts a test only once its worker has been sent the one after it, so each is chosen ahead of time. A
wrong guess only makes a worker wait: the bookings decide when a test starts.

A scope is a module, a class or a parameter whose tests share fixtures. A worker leaves one only when it has
no unsent test, and so never sets those fixtures up twice. It enters one by its largest test, so that the rest
will fit too beside what other workers' fixtures hold.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import ceil, log, log2
from typing import Hashable, Iterable, NamedTuple, Sequence, Tuple

from .feed import CONTEXT_BYTES
from .masks import by_position, rotated_order
from .units import Unit

_BATCH_S = 0.2  # quick tests are sent together, or the worker would wait for the controller
_LEAST_TEST_S = 0.002
_QUICK_S = 0.5  # below this, tests stay in their order, and so with their module's fixtures
_TOLERATED_WAIT_S = 0.25
_TOLERATED_WAIT_SHARE = 0.15  # of the test's own time
_SMALL_BYTES = 2 * CONTEXT_BYTES  # all sizes up to this are of one class
_SIZE_STEP = 1.25  # each further class of size is this many times as large as the last
_LENGTH_CLASSES_PER_DOUBLING = 4

_Scopes = Tuple[str, ...]  # from the widest on


class _Kind(NamedTuple):
    """What the units of one queue have in common."""

    scopes: _Scopes
    size_class: tuple[int, ...]  # a step of size for each device


@dataclass
class _SentBatch:
    """Tests that a worker has been sent together."""

    test_count: int  # of those that have yet to end
    sizes_bytes: Sequence[int]  # in the order of the job's devices
    start_s: float
    duration_s: float

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


class _BusyPeriod(NamedTuple):
    """A time in which another worker's batch is expected to hold memory."""

    start_s: float
    end_s: float
    sizes_bytes: Sequence[int]


class Timetable:
    """The units that have yet to be sent, and when those that were sent are expected to run."""

    def __init__(self, room_bytes: Sequence[int], worker_count: int) -> None:
        """`room_bytes` is what other jobs leave of each device."""
        self._room_bytes = room_bytes
        self._worker_count = worker_count
        self._unsent: dict[_Kind, deque[Unit]] = {}
        self._unsent_count = 0
        self._batches: dict[Hashable, deque[_SentBatch]] = {}  # by worker
        self._scopes: dict[Hashable, _Scopes] = {}  # by worker: of the last unit that it was sent

    @property
    def has_unsent(self) -> bool:
        """Whether any unit has yet to be sent."""
        return self._unsent_count > 0

    def add(self, units: Iterable[Unit]) -> None:
        """Adds units to be sent. Among those of about one size, the long ones go first."""
        for unit in sorted(units, key=_length_class, reverse=True):
            self._unsent.setdefault(_Kind(unit.scopes, _size_class(unit)), deque()).append(unit)
            self._unsent_count += 1

    def clear(self) -> None:
        """Forgets the units that have yet to be sent."""
        self._unsent = {}
        self._unsent_count = 0

    def take(self, worker: Hashable, first_position: int, now_s: float) -> list[int]:
        """Chooses a worker's next batch of tests, notes it as sent, and returns the tests' indexes."""
        kind, batch = self._choose(worker, first_position, now_s)
        self._scopes[worker] = kind.scopes
        indexes, duration_s = self._pop_batch(kind)
        batch.test_count = len(indexes)
        batch.duration_s = duration_s
        self._batches.setdefault(worker, deque()).append(batch)
        return indexes

    def assign(self, worker: Hashable, units: Sequence[Unit], now_s: float) -> None:
        """Notes units that a worker was sent, though they were never in the timetable."""
        self._scopes[worker] = units[-1].scopes
        test_count = sum(len(unit.indexes) for unit in units)
        duration_s = sum(unit.duration_s for unit in units)
        no_bytes = [0] * len(self._room_bytes)
        batch = _SentBatch(test_count, no_bytes, self._free_at_s(worker, now_s), duration_s)
        self._batches.setdefault(worker, deque()).append(batch)

    def end_test(self, worker: Hashable, now_s: float) -> None:
        """Notes that the worker has finished a test, and moves its later batches to suit."""
        batches = self._batches[worker]
        batches[0].test_count -= 1
        if batches[0].test_count:
            return
        batches.popleft()
        free_at_s = now_s
        for batch in batches:
            batch.start_s = self._earliest_start_s(worker, batch, free_at_s, now_s)
            free_at_s = batch.end_s

    def wants_more(self, worker: Hashable) -> bool:
        """Whether the worker could run out of tests before the controller hears from it again."""
        batches = self._batches.get(worker, deque())
        if sum(batch.test_count for batch in batches) < 2:
            return True
        return len(batches) == 1 and batches[0].duration_s < 2 * _BATCH_S

    def remove(self, worker: Hashable) -> None:
        """Forgets a worker that has ended."""
        self._batches.pop(worker, None)
        self._scopes.pop(worker, None)

    def _choose(self, worker: Hashable, first_position: int, now_s: float) -> tuple[_Kind, _SentBatch]:
        """The first choice that will fit when the worker gets to it, or else the one that fits soonest."""
        free_at_s = self._free_at_s(worker, now_s)
        order = rotated_order(len(self._room_bytes), first_position)
        late: dict[_Kind, _SentBatch] = {}
        for kind in self._choices(worker):
            unit = self._unsent[kind][0]
            sizes_bytes = by_position(unit.sizes_bytes, order, len(order))
            batch = _SentBatch(0, sizes_bytes, free_at_s, unit.duration_s)
            batch.start_s = self._earliest_start_s(worker, batch, free_at_s, now_s)
            tolerated_wait_s = max(_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE * unit.duration_s)
            if batch.start_s - free_at_s <= tolerated_wait_s:
                return kind, batch
            late[kind] = batch
        soonest = min(late, key=lambda kind: late[kind].start_s)
        return soonest, late[soonest]

    def _choices(self, worker: Hashable) -> list[_Kind]:
        """The kinds that a worker may go on to, heaviest first. Last come those of other workers' scopes."""
        scopes, within = self._unfinished_scopes(worker)
        depth = len(scopes)
        staying = []
        entering: dict[str, _Kind] = {}  # the largest of each narrower scope
        for kind in sorted(within, key=lambda kind: sum(kind.size_class), reverse=True):
            if kind.scopes == scopes:
                staying.append(kind)
            else:
                entering.setdefault(kind.scopes[depth], kind)
        taken = {others[: depth + 1] for others in self._scopes.values() if len(others) > depth}

        def rank(kind: _Kind) -> tuple[bool, float]:
            return kind.scopes[: depth + 1] in taken, -self._weight_s(kind)

        return sorted([*staying, *entering.values()], key=rank)

    def _unfinished_scopes(self, worker: Hashable) -> tuple[_Scopes, list[_Kind]]:
        """Those of the worker's scopes that still have unsent units, and the kinds of those units."""
        scopes = self._scopes.get(worker, ())
        while scopes:
            if within := [kind for kind in self._unsent if kind.scopes[: len(scopes)] == scopes]:
                return scopes, within
            scopes = scopes[:-1]
        return (), list(self._unsent)

    def _free_at_s(self, worker: Hashable, now_s: float) -> float:
        """When the worker is expected to have finished all that it was sent."""
        batches = self._batches.get(worker)
        return max(now_s, batches[-1].end_s) if batches else now_s

    def _pop_batch(self, kind: _Kind) -> tuple[list[int], float]:
        """Takes one batch's units out of a queue, and returns their tests' indexes and their time."""
        units = self._unsent[kind]
        indexes: list[int] = []
        duration_s = 0.0
        # Batches shrink near the end, so that all the workers end together.
        most_units = max(1, self._unsent_count // (2 * self._worker_count))
        for _ in range(most_units):
            unit = units.popleft()
            self._unsent_count -= 1
            indexes += unit.indexes
            duration_s += max(unit.duration_s, _LEAST_TEST_S)
            if not units:
                del self._unsent[kind]
                break
            if duration_s + units[0].duration_s > _BATCH_S:
                break
        return indexes, duration_s

    def _weight_s(self, kind: _Kind) -> float:
        """The time of the queue's next unit, times its share of the memory or else of the workers."""
        unit = self._unsent[kind][0]
        memory_share = sum(unit.sizes_bytes) / max(self._room_bytes)
        worker_share = 1 / self._worker_count
        return max(unit.duration_s, _LEAST_TEST_S) * max(memory_share, worker_share)

    def _earliest_start_s(self, worker: Hashable, batch: _SentBatch, from_s: float, now_s: float) -> float:
        """When the batch first fits beside the other workers' batches, for most of its length."""
        periods = self._others_periods(worker, now_s)
        later_ends_s = {period.end_s for period in periods if period.end_s > from_s}
        candidates_s = sorted({from_s, *later_ends_s})
        for start_s in candidates_s[:-1]:
            until_s = start_s + batch.duration_s * (1 - _TOLERATED_WAIT_SHARE)
            # Memory gets scarcer only when another batch starts.
            others_starts_s = [period.start_s for period in periods if start_s < period.start_s < until_s]
            if all(self._fits_at(batch, periods, time_s) for time_s in (start_s, *others_starts_s)):
                return start_s
        return candidates_s[-1]

    def _others_periods(self, worker: Hashable, now_s: float) -> list[_BusyPeriod]:
        periods = []
        for other_worker, batches in self._batches.items():
            if other_worker == worker:
                continue
            for batch in batches:
                end_s = max(batch.end_s, now_s + _LEAST_TEST_S)  # a batch that is late is taken to end soon
                periods.append(_BusyPeriod(batch.start_s, end_s, batch.sizes_bytes))
        return periods

    def _fits_at(self, batch: _SentBatch, periods: Sequence[_BusyPeriod], time_s: float) -> bool:
        running = [period for period in periods if period.start_s <= time_s < period.end_s]
        if not running:
            return True
        for position, size_bytes in enumerate(batch.sizes_bytes):
            if not size_bytes:
                continue
            taken_bytes = sum(period.sizes_bytes[position] for period in running)
            if size_bytes + taken_bytes > self._room_bytes[position]:
                return False
        return True


def _size_class(unit: Unit) -> tuple[int, ...]:
    """Rounds a unit's sizes to steps, so that there are few classes to choose from."""
    ratios = [max(size_bytes / _SMALL_BYTES, 1) for size_bytes in unit.sizes_bytes]
    return tuple(ceil(log(ratio, _SIZE_STEP)) for ratio in ratios)


def _length_class(unit: Unit) -> int:
    """Rounds a unit's time to a step, so that units of about one length stay in their order."""
    return ceil(_LENGTH_CLASSES_PER_DOUBLING * log2(max(unit.duration_s, _QUICK_S)))
