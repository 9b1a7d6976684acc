"""Chooses each worker's next tests, by predicting when there will be enough free memory for them.

xdist starts a test only once the worker has also been sent the following test, so tests are chosen ahead of
time. A wrong prediction only makes a worker wait, because the worker still has to book the memory before it
starts a test.

A scope is a module, a class or a parameter whose tests share fixtures. A worker leaves a scope only when the
scope has no unsent tests, so it never sets up those fixtures twice. A worker starts a scope with the scope's
largest test: if that test fits alongside other workers' fixtures, the smaller tests will fit too.

Unsent units wait in queues, with one queue for each combination of scopes and approximate size.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import ceil, log, log2
from typing import Hashable, Iterable, NamedTuple, Sequence, Tuple

from .feed import CONTEXT_BYTES
from .masks import by_position, rotated_order
from .units import Unit

# Quick tests are sent in batches of about this duration, so that a worker need not wait for the controller.
_BATCH_S = 0.2
_MIN_TEST_S = 0.002  # the shortest duration that is assumed for any test
# Tests shorter than this keep their collection order. That keeps a module's tests together, so that its
# fixtures are set up fewer times.
_QUICK_S = 0.5
# A batch counts as fitting at once if its predicted wait is within either of these two limits.
_TOLERATED_WAIT_S = 0.25
_TOLERATED_WAIT_SHARE = 0.15  # a fraction of the test's own duration
_SMALL_BYTES = 2 * CONTEXT_BYTES  # all sizes up to this share the first size bucket
_SIZE_BUCKET_RATIO = 1.25  # each further size bucket reaches this many times as high as the previous bucket
_DURATION_BUCKETS_PER_DOUBLING = 4

_Scopes = Tuple[str, ...]  # widest scope first


class _QueueKey(NamedTuple):
    """Identifies a queue of unsent units. Its units have the same scopes and about the same size."""

    scopes: _Scopes
    size_buckets: tuple[int, ...]  # the size bucket on each device; see `_size_buckets`


@dataclass
class _SentBatch:
    """Tests that were sent to a worker together, and when they are expected to run."""

    test_count: int  # the number of the batch's tests that have not ended yet
    sizes_bytes: Sequence[int]  # the memory that the batch books, indexed by device position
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
    """Holds the unsent units, and predicts when the units that were already sent will run."""

    def __init__(self, room_bytes: Sequence[int], worker_count: int) -> None:
        """`room_bytes` is the memory that is available to this job on each device, indexed by position."""
        self._room_bytes = room_bytes
        self._worker_count = worker_count
        self._unsent: dict[_QueueKey, deque[Unit]] = {}
        self._unsent_count = 0
        self._batches: dict[Hashable, deque[_SentBatch]] = {}  # by worker
        self._scopes: dict[Hashable, _Scopes] = {}  # the scopes of the last unit sent to each worker

    @property
    def has_unsent(self) -> bool:
        """Whether any unit has yet to be sent."""
        return self._unsent_count > 0

    def add(self, units: Iterable[Unit]) -> None:
        """Queues units to be sent. Within each queue, the longest units go first."""
        for unit in sorted(units, key=_duration_bucket, reverse=True):
            self._unsent.setdefault(_QueueKey(unit.scopes, _size_buckets(unit)), deque()).append(unit)
            self._unsent_count += 1

    def clear(self) -> None:
        """Forgets the units that have yet to be sent."""
        self._unsent = {}
        self._unsent_count = 0

    def next_batch(self, worker: Hashable, first_device_position: int, now_s: float) -> list[int]:
        """Chooses a worker's next batch of tests, records it as sent, and returns the tests' indexes.

        `first_device_position` is the position of the device that the worker's mask puts first.
        """
        key, batch = self._choose(worker, first_device_position, now_s)
        self._scopes[worker] = key.scopes
        indexes, duration_s = self._pop_batch(key)
        batch.test_count = len(indexes)
        batch.duration_s = duration_s
        self._batches.setdefault(worker, deque()).append(batch)
        return indexes

    def record_sent(self, worker: Hashable, units: Sequence[Unit], now_s: float) -> None:
        """Records that the scheduler itself has sent a worker these units, which were never queued here."""
        self._scopes[worker] = units[-1].scopes
        test_count = sum(len(unit.indexes) for unit in units)
        duration_s = sum(unit.duration_s for unit in units)
        no_bytes = [0] * len(self._room_bytes)
        batch = _SentBatch(test_count, no_bytes, self._free_at_s(worker, now_s), duration_s)
        self._batches.setdefault(worker, deque()).append(batch)

    def end_test(self, worker: Hashable, now_s: float) -> None:
        """Records that a worker has finished a test, and updates the start times of its later batches."""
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

    def _choose(
        self, worker: Hashable, first_device_position: int, now_s: float
    ) -> tuple[_QueueKey, _SentBatch]:
        """Picks the queue for a worker's next batch, and predicts when the batch will start.

        It picks the first candidate that fits about as soon as the worker is free. If none does, it picks the
        candidate that fits soonest.
        """
        free_at_s = self._free_at_s(worker, now_s)
        order = rotated_order(len(self._room_bytes), first_device_position)
        delayed_batches: dict[_QueueKey, _SentBatch] = {}
        for key in self._candidate_queues(worker):
            unit = self._unsent[key][0]
            sizes_bytes = by_position(unit.sizes_bytes, order, len(order))
            batch = _SentBatch(0, sizes_bytes, free_at_s, unit.duration_s)
            batch.start_s = self._earliest_start_s(worker, batch, free_at_s, now_s)
            tolerated_wait_s = max(_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE * unit.duration_s)
            if batch.start_s - free_at_s <= tolerated_wait_s:
                return key, batch
            delayed_batches[key] = batch
        soonest = min(delayed_batches, key=lambda key: delayed_batches[key].start_s)
        return soonest, delayed_batches[soonest]

    def _candidate_queues(self, worker: Hashable) -> list[_QueueKey]:
        """Lists the queues from which a worker may be sent its next batch, in order of preference.

        The costliest queues come first, except that queues in a scope occupied by another worker come last.
        """
        scopes, keys_in_scope = self._unfinished_scopes(worker)
        depth = len(scopes)
        same_scope_keys = []
        # For each narrower scope that the worker could enter, the queue with the largest units.
        entry_keys: dict[str, _QueueKey] = {}
        for key in sorted(keys_in_scope, key=lambda key: sum(key.size_buckets), reverse=True):
            if key.scopes == scopes:
                same_scope_keys.append(key)
            else:
                entry_keys.setdefault(key.scopes[depth], key)
        occupied_scopes = {others[: depth + 1] for others in self._scopes.values() if len(others) > depth}

        def rank(key: _QueueKey) -> tuple[bool, float]:
            return key.scopes[: depth + 1] in occupied_scopes, -self._cost_s(key)

        return sorted([*same_scope_keys, *entry_keys.values()], key=rank)

    def _unfinished_scopes(self, worker: Hashable) -> tuple[_Scopes, list[_QueueKey]]:
        """Returns the worker's current scopes that still have unsent units, and the queues of those units."""
        scopes = self._scopes.get(worker, ())
        while scopes:
            if keys_in_scope := [key for key in self._unsent if key.scopes[: len(scopes)] == scopes]:
                return scopes, keys_in_scope
            scopes = scopes[:-1]
        return (), list(self._unsent)

    def _free_at_s(self, worker: Hashable, now_s: float) -> float:
        """When the worker is expected to have finished all that it was sent."""
        batches = self._batches.get(worker)
        return max(now_s, batches[-1].end_s) if batches else now_s

    def _pop_batch(self, key: _QueueKey) -> tuple[list[int], float]:
        """Removes one batch of units from a queue. Returns the tests' indexes and their total duration."""
        units = self._unsent[key]
        indexes: list[int] = []
        duration_s = 0.0
        # Batches shrink near the end, so that all the workers end together.
        max_units = max(1, self._unsent_count // (2 * self._worker_count))
        for _ in range(max_units):
            unit = units.popleft()
            self._unsent_count -= 1
            indexes += unit.indexes
            duration_s += max(unit.duration_s, _MIN_TEST_S)
            if not units:
                del self._unsent[key]
                break
            if duration_s + units[0].duration_s > _BATCH_S:
                break
        return indexes, duration_s

    def _cost_s(self, key: _QueueKey) -> float:
        """The cost of a queue's next unit: its duration times the fraction of the machine that it occupies.

        That fraction is the unit's share of one device's memory, or one worker's share of all workers,
        whichever is larger.
        """
        unit = self._unsent[key][0]
        memory_share = sum(unit.sizes_bytes) / max(self._room_bytes)
        worker_share = 1 / self._worker_count
        return max(unit.duration_s, _MIN_TEST_S) * max(memory_share, worker_share)

    def _earliest_start_s(self, worker: Hashable, batch: _SentBatch, from_s: float, now_s: float) -> float:
        """The earliest time from `from_s` on at which the batch fits alongside other workers' batches.

        The batch has to fit for most of its duration; a short overlap at its end is tolerated.
        """
        periods = self._others_periods(worker, now_s)
        later_ends_s = {period.end_s for period in periods if period.end_s > from_s}
        candidates_s = sorted({from_s, *later_ends_s})
        for start_s in candidates_s[:-1]:
            until_s = start_s + batch.duration_s * (1 - _TOLERATED_WAIT_SHARE)
            # Free memory falls only when another batch starts, so check only those moments.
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
                # Assume that an overdue batch is about to end.
                end_s = max(batch.end_s, now_s + _MIN_TEST_S)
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


def _size_buckets(unit: Unit) -> tuple[int, ...]:
    """Returns the unit's size bucket on each device. Bucketing keeps the number of queues small."""
    ratios = [max(size_bytes / _SMALL_BYTES, 1) for size_bytes in unit.sizes_bytes]
    return tuple(ceil(log(ratio, _SIZE_BUCKET_RATIO)) for ratio in ratios)


def _duration_bucket(unit: Unit) -> int:
    """Returns the unit's duration bucket. Sorting by bucket keeps units of similar duration in order."""
    return ceil(_DURATION_BUCKETS_PER_DOUBLING * log2(max(unit.duration_s, _QUICK_S)))
