"""The scheduler that xdist's controller has when tests are packed."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, Iterable, Mapping, Sequence

import pytest
from xdist.report import report_collection_diff

from ..inprocess.real import now_ns
from .feed import CONTEXT_BYTES, ExpectedUsage, PublishedDevice
from .link import CollectedTest, SentTest
from .timetable import Timetable
from .units import Unit, divide

if TYPE_CHECKING:
    from execnet import Channel
    from xdist.workermanage import WorkerController


class PackedWorker:
    """What packing knows of one of xdist's workers."""

    def __init__(self, first_position: int) -> None:
        self.first_position = first_position  # among the job's devices: the one that its tests use first
        self.channel: Channel | None = None  # of its link; execnet closes one that nothing refers to
        self.tests: list[CollectedTest] | None = None  # stays None if the worker cannot book

    def receive_tests(self, sent: Sequence[SentTest]) -> None:
        """Keeps what the worker has told of its collection."""
        self.tests = list(map(CollectedTest.from_sent, sent))


class PackScheduling:
    """Chooses each worker's tests. It only saves waiting: the workers' bookings decide when a test starts.

    Tests with no history go to one worker of each device, since they run alone anyway and other workers'
    fixtures would be in their way. Tests of nearly a whole device go last to one worker, as the rest shut
    down. The timetable hands out all the others. The public methods are those that xdist calls, and a node is
    xdist's handle on a worker.
    """

    def __init__(
        self,
        config: pytest.Config,
        workers: Mapping[str, PackedWorker],
        worker_count: int,
        devices: Sequence[PublishedDevice],
    ) -> None:
        self.config = config
        self.collection: list[str] | None = None  # the tests' ids, once scheduling has begun
        self._workers = workers
        self._worker_count = worker_count
        self._room_bytes = [device.capacity_bytes - device.used_bytes for device in devices]
        self._has_exclusive_device = any(device.is_exclusive for device in devices)
        self._tests: list[CollectedTest] = []
        self._collections: dict[WorkerController, list[str]] = {}
        self._unfinished: dict[WorkerController, list[int]] = {}  # the indexes that each has been sent
        self._timetable = Timetable(self._room_bytes, worker_count)
        self._new_units: list[Unit] = []
        self._whole_device_units: list[Unit] = []

    @property
    def nodes(self) -> list[WorkerController]:
        """The workers that have started, and not ended."""
        return list(self._unfinished)

    @property
    def collection_is_completed(self) -> bool:
        """Whether all the first workers have collected."""
        return self.collection is not None or len(self._collections) >= self._worker_count

    @property
    def has_pending(self) -> bool:
        """Whether any test has yet to be sent, or to finish."""
        if self._timetable.has_unsent:
            return True
        queues = (self._new_units, self._whole_device_units, *self._unfinished.values())
        return any(queues)

    @property
    def tests_finished(self) -> bool:
        """Whether every test has finished."""
        return self.collection is not None and not self.has_pending

    def add_node(self, node: WorkerController) -> None:
        """Notes that a worker has started."""
        self._unfinished[node] = []

    def add_node_collection(
        self, node: WorkerController, collection: Sequence[str], _group_names: object = None
    ) -> None:
        """Notes what a worker has collected. xdist passes the groups' names only from 3.9."""
        self._collections[node] = list(collection)
        if self.collection is None:
            return
        # This worker replaces one that has crashed.
        if not self._check_collection(node, self.collection, "the first workers"):
            self._drop_unsent()

    def schedule(self) -> None:
        """Sends each worker the tests that it should have by now."""
        if self.collection is None:
            self._begin()
        nodes = self._choose_nodes()
        if not nodes:
            return
        self._send_new(self._one_of_each_device(nodes))
        self._send_from_timetable(nodes)
        if not self._timetable.has_unsent:
            self._send_last_and_shut_down(nodes)

    def mark_test_complete(self, node: WorkerController, index: int, _duration_s: float = 0) -> None:
        """Notes that a worker has finished a test, and sends it more if it needs them."""
        self._unfinished[node].remove(index)
        self._timetable.end_test(node, _now_s())
        if self._timetable.wants_more(node):
            self.schedule()

    def mark_test_pending(self, test_id: str) -> None:
        """Queues a test again. A plugin may ask for that when the test has crashed its worker."""
        self._enqueue([self._ids.index(test_id)])

    def remove_node(self, node: WorkerController) -> str | None:
        """Forgets a worker that has ended. Returns the test that it crashed in, which xdist then fails."""
        unfinished = self._unfinished.pop(node)
        self._collections.pop(node, None)
        self._timetable.remove(node)
        if not unfinished:
            return None
        crashed, *not_started = unfinished
        self._enqueue(not_started)
        self.schedule()
        return self._ids[crashed]

    @property
    def _ids(self) -> list[str]:
        return self.collection or []

    def _begin(self) -> None:
        """Queues all the tests, unless the workers have collected different ones."""
        first, ids = next(iter(self._collections.items()))
        self.collection = ids
        # A list, so that every difference is reported.
        are_same = [self._check_collection(node, ids, first.gateway.id) for node in self._collections]
        if not all(are_same):
            return
        tests = self._worker(first).tests
        if tests is None or len(tests) != len(ids):
            tests = [CollectedTest(ExpectedUsage())] * len(ids)
        self._tests = tests
        self._enqueue(range(len(ids)))

    def _check_collection(self, node: WorkerController, ids: list[str], whose_ids: str) -> bool:
        """Says whether a worker has collected these tests. If not, it fails the run as xdist would."""
        difference = report_collection_diff(ids, self._collections[node], whose_ids, node.gateway.id)
        if difference:
            report = pytest.CollectReport(node.gateway.id, "failed", difference, [])
            self.config.hook.pytest_collectreport(report=report)
        return not difference

    def _drop_unsent(self) -> None:
        """Forgets the tests that a failed run has yet to send, since no worker may be left that has them."""
        self._timetable.clear()
        self._new_units = []
        self._whole_device_units = []

    def _enqueue(self, indexes: Iterable[int]) -> None:
        """Puts the unit of each of these tests into the queue of its kind."""
        shareable_bytes = self._shareable_bytes()
        shared = []
        for unit in divide(indexes, self._ids, self._tests, self.config.getoption("dist")):
            if unit.is_new:
                self._new_units.append(unit)
            elif shareable_bytes <= 0 or max(unit.sizes_bytes, default=0) > shareable_bytes:
                self._whole_device_units.append(unit)
            else:
                shared.append(unit)
        self._timetable.add(shared)

    def _shareable_bytes(self) -> int:
        """The largest booking that fits on every device beside the contexts of the other workers there."""
        first_positions = {worker.first_position for worker in self._workers.values()}
        workers_per_device = ceil(self._worker_count / max(1, len(first_positions)))
        return min(self._room_bytes, default=0) - (workers_per_device - 1) * CONTEXT_BYTES

    def _choose_nodes(self) -> list[WorkerController]:
        """Returns the workers that may be sent tests, and shuts down those that never may."""
        ready = [node for node in self._collections if not node.shutting_down]
        chosen = ready
        if any(self._worker(node).tests is None for node in ready):
            chosen = ready[:1]  # without bookings, that is how tests take turns
        elif self._has_exclusive_device:
            chosen = self._one_of_each_device(ready)
        for node in ready:
            if node not in chosen:
                node.shutdown()
        return chosen

    def _one_of_each_device(self, nodes: Sequence[WorkerController]) -> list[WorkerController]:
        first_nodes: dict[int, WorkerController] = {}
        for node in nodes:
            first_nodes.setdefault(self._worker(node).first_position, node)
        return list(first_nodes.values())

    def _send_new(self, nodes: Sequence[WorkerController]) -> None:
        """Divides the tests with no history evenly between these workers."""
        units_per_node = ceil(len(self._new_units) / len(nodes))
        for node in nodes:
            units = self._new_units[:units_per_node]
            del self._new_units[:units_per_node]
            self._send_units(node, units)

    def _send_from_timetable(self, nodes: Sequence[WorkerController]) -> None:
        """Gives a batch to each worker in turn, until all have enough or none is left."""
        timetable = self._timetable
        while wanting := list(filter(timetable.wants_more, nodes)):
            for node in wanting:
                if not timetable.has_unsent:
                    return
                self._send(node, timetable.take(node, self._worker(node).first_position, _now_s()))

    def _send_last_and_shut_down(self, nodes: Sequence[WorkerController]) -> None:
        """Sends the tests of nearly a whole device to one worker, and tells all to end after their tests.

        Such a test does not fit beside the other workers' contexts, so it waits until those have exited.
        """
        least_busy = min(nodes, key=lambda node: len(self._unfinished[node]))
        self._send_units(least_busy, self._whole_device_units)
        self._whole_device_units = []
        for node in nodes:
            node.shutdown()

    def _send_units(self, node: WorkerController, units: Sequence[Unit]) -> None:
        indexes = [index for unit in units for index in unit.indexes]
        if indexes:
            self._timetable.assign(node, units, _now_s())
            self._send(node, indexes)

    def _send(self, node: WorkerController, indexes: list[int]) -> None:
        self._unfinished[node] += indexes
        node.send_runtest_some(indexes)

    def _worker(self, node: WorkerController) -> PackedWorker:
        return self._workers[node.gateway.id]


def _now_s() -> float:
    return now_ns() / 1e9
