"""The scheduler that xdist's controller uses when tests are packed."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, Iterable, Mapping, Sequence

import pytest
from xdist.report import report_collection_diff

from ..inprocess.mailbox import now_ns
from .feed import CONTEXT_BYTES, ExpectedUsage, PublishedDevice
from .link import CollectedTest, SentTest
from .timetable import Timetable
from .units import Unit, divide

if TYPE_CHECKING:
    from execnet import Channel
    from xdist.workermanage import WorkerController


class PackedWorker:
    """What packing knows of one of xdist's workers."""

    def __init__(self, first_device_position: int) -> None:
        # The position of the device that the worker's mask puts first.
        self.first_device_position = first_device_position
        # This reference keeps the link open, since execnet closes a channel that nothing refers to.
        self.channel: Channel | None = None
        self.tests: list[CollectedTest] | None = None  # stays None if packing is not active in the worker

    def receive_tests(self, sent: Sequence[SentTest]) -> None:
        """Stores the worker's description of the tests that it has collected."""
        self.tests = list(map(CollectedTest.from_sent, sent))


class PackScheduling:
    """Chooses which tests each worker runs, and in which order.

    A good choice only reduces waiting. Memory is protected separately, by each worker booking it before a
    test starts.

    Tests with no history go to one worker per device, since they run alone anyway and other workers' fixtures
    would take up memory. Tests that need nearly a whole device go last, to one worker, while the other
    workers shut down. The `Timetable` distributes all other tests.

    xdist calls the public methods. A node is xdist's handle for a worker.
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
        # The free memory of each device before any worker has started.
        self._room_bytes = [device.capacity_bytes - device.used_bytes for device in devices]
        self._has_exclusive_device = any(device.is_exclusive for device in devices)
        self._tests: list[CollectedTest] = []
        self._collections: dict[WorkerController, list[str]] = {}
        # The indexes of the tests that each worker has been sent and has not finished.
        self._unfinished: dict[WorkerController, list[int]] = {}
        self._timetable = Timetable(self._room_bytes, worker_count)
        self._units_without_history: list[Unit] = []
        self._whole_device_units: list[Unit] = []

    @property
    def nodes(self) -> list[WorkerController]:
        """The workers that have started, and not ended."""
        return list(self._unfinished)

    @property
    def collection_is_completed(self) -> bool:
        """Whether all the initial workers have collected their tests."""
        return self.collection is not None or len(self._collections) >= self._worker_count

    @property
    def has_pending(self) -> bool:
        """Whether any test has yet to be sent, or to finish."""
        if self._timetable.has_unsent:
            return True
        queues = (self._units_without_history, self._whole_device_units, *self._unfinished.values())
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
        """Records the tests that a worker has collected. xdist 3.9 and later also pass the groups' names."""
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
        self._send_without_history(self._one_node_per_device(nodes))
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
        """Forgets a worker that has ended. Returns the id of the test that it crashed in, if any."""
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
        """Queues all the tests, unless the workers' collections differ."""
        first, ids = next(iter(self._collections.items()))
        self.collection = ids
        # Check every worker before `all`, so that every difference is reported.
        are_same = [self._check_collection(node, ids, first.gateway.id) for node in self._collections]
        if not all(are_same):
            return
        tests = self._worker(first).tests
        if tests is None or len(tests) != len(ids):
            tests = [CollectedTest(ExpectedUsage())] * len(ids)
        self._tests = tests
        self._enqueue(range(len(ids)))

    def _check_collection(self, node: WorkerController, ids: list[str], ids_source: str) -> bool:
        """Returns whether a worker has collected exactly `ids`. If not, fails the run as xdist would."""
        difference = report_collection_diff(ids, self._collections[node], ids_source, node.gateway.id)
        if difference:
            report = pytest.CollectReport(node.gateway.id, "failed", difference, [])
            self.config.hook.pytest_collectreport(report=report)
        return not difference

    def _drop_unsent(self) -> None:
        """Discards the unsent tests of a failed run, since no remaining worker may have collected them."""
        self._timetable.clear()
        self._units_without_history = []
        self._whole_device_units = []

    def _enqueue(self, indexes: Iterable[int]) -> None:
        """Divides these tests into units, and queues each unit by its history and its size."""
        shareable_bytes = self._shareable_bytes()
        shared = []
        for unit in divide(indexes, self._ids, self._tests, self.config.getoption("dist")):
            if unit.has_no_history:
                self._units_without_history.append(unit)
            elif shareable_bytes <= 0 or max(unit.sizes_bytes, default=0) > shareable_bytes:
                self._whole_device_units.append(unit)
            else:
                shared.append(unit)
        self._timetable.add(shared)

    def _shareable_bytes(self) -> int:
        """The largest booking that fits on every device, leaving room for the other workers' contexts."""
        first_device_positions = {worker.first_device_position for worker in self._workers.values()}
        workers_per_device = ceil(self._worker_count / max(1, len(first_device_positions)))
        return min(self._room_bytes, default=0) - (workers_per_device - 1) * CONTEXT_BYTES

    def _choose_nodes(self) -> list[WorkerController]:
        """Returns the workers that may be sent tests, and shuts down the other workers."""
        ready = [node for node in self._collections if not node.shutting_down]
        chosen = ready
        if any(self._worker(node).tests is None for node in ready):
            # Without bookings, using a single worker is the only way to run the tests serially.
            chosen = ready[:1]
        elif self._has_exclusive_device:
            chosen = self._one_node_per_device(ready)
        for node in ready:
            if node not in chosen:
                node.shutdown()
        return chosen

    def _one_node_per_device(self, nodes: Sequence[WorkerController]) -> list[WorkerController]:
        first_nodes: dict[int, WorkerController] = {}
        for node in nodes:
            first_nodes.setdefault(self._worker(node).first_device_position, node)
        return list(first_nodes.values())

    def _send_without_history(self, nodes: Sequence[WorkerController]) -> None:
        """Divides the tests with no history evenly between these workers."""
        units_per_node = ceil(len(self._units_without_history) / len(nodes))
        for node in nodes:
            units = self._units_without_history[:units_per_node]
            del self._units_without_history[:units_per_node]
            self._send_units(node, units)

    def _send_from_timetable(self, nodes: Sequence[WorkerController]) -> None:
        """Gives a batch to each worker in turn, until all have enough or none is left."""
        timetable = self._timetable
        while nodes_to_fill := list(filter(timetable.wants_more, nodes)):
            for node in nodes_to_fill:
                if not timetable.has_unsent:
                    return
                self._send(
                    node, timetable.next_batch(node, self._worker(node).first_device_position, _now_s())
                )

    def _send_last_and_shut_down(self, nodes: Sequence[WorkerController]) -> None:
        """Sends the tests that need nearly a whole device to one worker, and tells all workers to finish.

        Such a test does not fit together with the other workers' contexts, so it waits until those workers
        exit.
        """
        least_busy = min(nodes, key=lambda node: len(self._unfinished[node]))
        self._send_units(least_busy, self._whole_device_units)
        self._whole_device_units = []
        for node in nodes:
            node.shutdown()

    def _send_units(self, node: WorkerController, units: Sequence[Unit]) -> None:
        indexes = [index for unit in units for index in unit.indexes]
        if indexes:
            self._timetable.record_sent(node, units, _now_s())
            self._send(node, indexes)

    def _send(self, node: WorkerController, indexes: list[int]) -> None:
        self._unfinished[node] += indexes
        node.send_runtest_some(indexes)

    def _worker(self, node: WorkerController) -> PackedWorker:
        return self._workers[node.gateway.id]


def _now_s() -> float:
    return now_ns() / 1e9
