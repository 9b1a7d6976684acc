"""The scheduler that xdist's controller has when tests are packed."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, Iterable, Mapping, Sequence

import pytest
from xdist.report import report_collection_diff

from ..inprocess.real import now_ns
from .feed import CONTEXT_BYTES, DeviceState, Expected
from .link import Collected
from .timetable import Timetable
from .units import Unit, divide

if TYPE_CHECKING:
    from execnet import Channel
    from xdist.workermanage import WorkerController


class Worker:
    """What packing knows of one of xdist's workers."""

    def __init__(self, first_place: int) -> None:
        self.first_place = first_place  # among the job's devices: the one that its tests use first
        self.channel: Channel | None = None
        self.tests: list[Collected] | None = None  # stays None if the worker cannot book


class PackScheduling:
    """Chooses each worker's tests. It only saves waiting: the workers' bookings decide when a test starts.

    Tests with no history go to one worker of each device, since they run alone anyway and other workers'
    fixtures would be in their way. Tests of nearly a whole device go last to one worker, as the rest shut
    down. The timetable hands out all the others. The public methods are those that xdist calls.
    """

    def __init__(
        self,
        config: pytest.Config,
        workers: Mapping[str, Worker],
        worker_count: int,
        devices: Sequence[DeviceState],
    ) -> None:
        self.config = config
        self.collection: list[str] | None = None
        self._workers = workers
        self._worker_count = worker_count
        self._room_bytes = [device.capacity_bytes - device.used_bytes for device in devices]
        self._has_exclusive_device = any(device.is_exclusive for device in devices)
        self._tests: list[Collected] = []
        self._collections: dict[WorkerController, list[str]] = {}
        self._sent: dict[WorkerController, list[int]] = {}  # the tests that each has yet to finish
        self._timetable = Timetable(self._room_bytes, worker_count)
        self._new: list[Unit] = []
        self._last: list[Unit] = []

    @property
    def nodes(self) -> list[WorkerController]:
        """The workers that have started, and not ended."""
        return list(self._sent)

    @property
    def collection_is_completed(self) -> bool:
        """Whether all the first workers have collected."""
        return self.collection is not None or len(self._collections) >= self._worker_count

    @property
    def has_pending(self) -> bool:
        """Whether any test has yet to finish."""
        return any((self._timetable, self._new, self._last, *self._sent.values()))

    @property
    def tests_finished(self) -> bool:
        """Whether every test has finished."""
        return self.collection is not None and not self.has_pending

    def add_node(self, node: WorkerController) -> None:
        """A worker has started."""
        self._sent[node] = []

    def add_node_collection(
        self, node: WorkerController, collection: Sequence[str], _group_names: object = None
    ) -> None:
        """A worker has collected. xdist passes the groups' names only from 3.9."""
        self._collections[node] = list(collection)
        if self.collection is not None and not self._has_same_tests(
            node, self.collection, "the first workers"
        ):
            self._drop_unsent()

    def schedule(self) -> None:
        """Sends each worker what it should have by now."""
        if self.collection is None:
            self._begin()
        nodes = self._nodes_to_use()
        if not nodes:
            return
        self._send_new(self._one_of_each_device(nodes))
        self._send_packed(nodes)
        if not self._timetable:
            self._send_last(nodes)

    def mark_test_complete(self, node: WorkerController, index: int, _duration_s: float = 0) -> None:
        """A worker has finished a test."""
        self._sent[node].remove(index)
        self._timetable.end_test(node, _now_s())
        if self._timetable.wants_more(node):
            self.schedule()

    def mark_test_pending(self, test_id: str) -> None:
        """A plugin wants a test run again that has crashed its worker."""
        self._add([(self.collection or []).index(test_id)])

    def remove_node(self, node: WorkerController) -> str | None:
        """A worker has ended. Returns the test that it crashed in, which xdist then fails."""
        unfinished = self._sent.pop(node)
        self._collections.pop(node, None)
        self._timetable.remove(node)
        if not unfinished or not self.collection:
            return None
        self._add(unfinished[1:])
        self.schedule()
        return self.collection[unfinished[0]]

    def _begin(self) -> None:
        first, ids = next(iter(self._collections.items()))
        self.collection = ids
        differing = [
            node for node in self._collections if not self._has_same_tests(node, ids, first.gateway.id)
        ]
        if differing:
            return
        self._tests = self._worker(first).tests or []
        if len(self._tests) != len(ids):
            self._tests = [Collected(Expected())] * len(ids)
        self._add(range(len(ids)))

    def _has_same_tests(self, node: WorkerController, ids: list[str], whose: str) -> bool:
        difference = report_collection_diff(ids, self._collections[node], whose, node.gateway.id)
        if difference:
            report = pytest.CollectReport(node.gateway.id, "failed", difference, [])
            self.config.hook.pytest_collectreport(report=report)
        return not difference

    def _drop_unsent(self) -> None:
        """The run has failed, and may have no worker left that knows these tests."""
        self._timetable.clear()
        self._new = []
        self._last = []

    def _add(self, indexes: Iterable[int]) -> None:
        first_places = {worker.first_place for worker in self._workers.values()}
        other_contexts = ceil(self._worker_count / max(1, len(first_places))) - 1
        most_bytes = min(self._room_bytes, default=0) - other_contexts * CONTEXT_BYTES
        packed = []
        for unit in divide(indexes, self.collection or [], self._tests, self.config.getoption("dist")):
            if unit.is_new:
                self._new.append(unit)
            elif most_bytes <= 0 or max(unit.sizes_bytes, default=0) > most_bytes:
                self._last.append(unit)
            else:
                packed.append(unit)
        self._timetable.add(packed)

    def _nodes_to_use(self) -> list[WorkerController]:
        """Shuts down the workers that must get no test."""
        ready = [node for node in self._collections if not node.shutting_down]
        used = ready
        if any(self._worker(node).tests is None for node in ready):
            used = ready[:1]  # without bookings, that is how tests take turns
        elif self._has_exclusive_device:
            used = self._one_of_each_device(ready)
        for node in ready:
            if node not in used:
                node.shutdown()
        return used

    def _one_of_each_device(self, nodes: Sequence[WorkerController]) -> list[WorkerController]:
        by_place: dict[int, WorkerController] = {}
        for node in nodes:
            by_place.setdefault(self._worker(node).first_place, node)
        return list(by_place.values())

    def _send_new(self, nodes: Sequence[WorkerController]) -> None:
        share = ceil(len(self._new) / len(nodes))
        for node in nodes:
            units = self._new[:share]
            del self._new[:share]
            self._send_units(node, units)

    def _send_packed(self, nodes: Sequence[WorkerController]) -> None:
        while self._timetable and any(map(self._timetable.wants_more, nodes)):
            for node in filter(self._timetable.wants_more, nodes):
                if self._timetable:
                    self._send(node, self._timetable.take(node, self._worker(node).first_place, _now_s()))

    def _send_last(self, nodes: Sequence[WorkerController]) -> None:
        """Such a test does not fit beside the other workers' contexts, so it waits until they are gone."""
        self._send_units(min(nodes, key=lambda node: len(self._sent[node])), self._last)
        self._last = []
        for node in nodes:
            node.shutdown()

    def _send_units(self, node: WorkerController, units: Sequence[Unit]) -> None:
        indexes = [index for unit in units for index in unit.indexes]
        if indexes:
            self._timetable.assign(node, len(indexes), sum(unit.duration_s for unit in units), _now_s())
            self._send(node, indexes)

    def _send(self, node: WorkerController, indexes: list[int]) -> None:
        self._sent[node] += indexes
        node.send_runtest_some(indexes)

    def _worker(self, node: WorkerController) -> Worker:
        return self._workers[node.gateway.id]


def _now_s() -> float:
    return now_ns() / 1e9
