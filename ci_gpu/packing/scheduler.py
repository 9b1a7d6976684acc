"""The scheduler that xdist's controller has when tests are packed."""

from __future__ import annotations

from collections import deque
from typing import Any, Sequence

import pytest
from xdist.report import report_collection_diff  # type: ignore[import-untyped]

from ..inprocess.real import now_ns
from .exchange import Collected, Exchange
from .second_attempt import Failure
from .timetable import Timetable, Unit
from .units import divide
from .workers import Workers


class PackScheduling:
    """First the workers run tests side by side. Then they shut down, and a new one runs the `_last` tests.

    Those are the ones that must run alone, and the ones that have failed beside others.
    """

    def __init__(self, config: Any, workers: Workers, exchange: Exchange, room_bytes: Sequence[int]) -> None:
        self.config, self._workers, self._exchange, self._room_bytes = config, workers, exchange, room_bytes
        self.collection: list[str] | None = None
        self.unconfirmed: dict[int, tuple[Any, str]] = {}  # the worker, and how the test failed there
        self._collections: dict[Any, list[str]] = {}
        self._sent: dict[Any, deque[int]] = {}
        self._timetable = Timetable((), room_bytes, workers.count)
        self._units: dict[int, Unit] = {}  # by each of its tests
        self._last: list[int] = []
        self._last_node: Any = None
        self._used: set[Any] = set()  # the workers that have been sent a test

    @property
    def nodes(self) -> list[Any]:
        return list(self._sent)

    @property
    def collection_is_completed(self) -> bool:
        return self.collection is not None or len(self._collections) >= self._workers.count

    @property
    def has_pending(self) -> bool:
        return bool(self._timetable or self._last or any(self._sent.values()))

    @property
    def tests_finished(self) -> bool:
        return self.collection is not None and not self.has_pending

    @property
    def is_packing(self) -> bool:
        """Failures that would stop the run, as under -x, are looked into at once."""
        most = self.config.getoption("maxfail")
        may_stop = most and self.unconfirmed and len(self.unconfirmed) + self._workers.failures >= most
        return self.collection is None or bool(self._timetable and not (may_stop or self._last_node))

    def running_beside_others(self, node: Any) -> str | None:
        sent = self._sent.get(node)
        return self.collection[sent[0]] if sent and self.collection and node is not self._last_node else None

    def add_node(self, node: Any) -> None:
        self._sent[node] = deque()

    def add_node_collection(self, node: Any, collection: Sequence[str], _groups: object = None) -> None:
        self._collections[node] = list(collection)
        if self.collection is not None and not self._has_same_tests(node, self.collection):
            self._workers.stop("a new worker has collected other tests")

    def schedule(self) -> None:
        if self.collection is None:
            self._begin()
        if self._workers.is_stopping:
            return
        if self.is_packing:
            self._send_packed()
        if not self.is_packing:
            self._send_last()

    def mark_test_complete(self, node: Any, index: int, _duration_s: float = 0) -> None:
        self._sent[node].remove(index)
        if node is self._last_node:
            self.unconfirmed.pop(index, None)
            return
        self._timetable.end_test(node, now_ns() / 1e9)
        if failure := self._exchange.failure(index):
            self._run_again(index, node, failure.text)
        if failure or not self._timetable or self._timetable.wants_more(node):
            self.schedule()

    def mark_test_pending(self, test_id: str) -> None:
        """For a plugin that runs a test again after it has crashed its worker."""
        assert self.collection
        self._last.append(self.collection.index(test_id))

    def remove_node(self, node: Any) -> str | None:
        """Returns the test that it crashed in, if that was running alone."""
        unfinished, crashed = list(self._sent.pop(node)), None
        self._collections.pop(node, None)
        self._timetable.remove(node)
        if node is self._last_node:
            self._last_node = None
            if unfinished and self.collection:
                self.unconfirmed.pop(unfinished[0], None)
                crashed, self._last[:0] = self.collection[unfinished[0]], unfinished[1:]
        elif unfinished:
            crash = Failure(f"It crashed worker {node.gateway.id}.")
            self._exchange.put_failure(unfinished[0], crash)
            self._run_again(unfinished[0], node, crash.text)
            for unit in {id(self._units[index]): self._units[index] for index in unfinished[1:]}.values():
                self._timetable.add(unit._replace(indexes=[i for i in unit.indexes if i in unfinished[1:]]))
        if self.collection is not None and not self._workers.will_replace(node):
            self.schedule()
        return crashed

    def _begin(self) -> None:
        node, ids = next(iter(self._collections.items()))
        differing = [other for other in self._collections if not self._has_same_tests(other, ids)]
        self.collection = [] if differing else ids
        tests = self._exchange.collected(node.gateway.id)
        tests = tests if len(tests) == len(ids) else [Collected(None, 0, "")] * len(ids)
        dist, others = self.config.getoption("dist"), self._workers.count_per_device - 1
        units, self._last = divide(self.collection, tests, dist, self._room_bytes, others)
        self._units = {index: unit for unit in units for index in unit.indexes}
        self._timetable = Timetable(units, self._room_bytes, self._workers.count)

    def _has_same_tests(self, node: Any, ids: list[str]) -> bool:
        first = next(iter(self._collections)).gateway.id
        if difference := report_collection_diff(ids, self._collections[node], first, node.gateway.id):
            report = pytest.CollectReport(node.gateway.id, "failed", difference, [])
            self.config.hook.pytest_collectreport(report=report)
        return not difference

    def _run_again(self, index: int, node: Any, failure: str) -> None:
        self.unconfirmed[index] = (node, failure)
        self._last.append(index)

    def _send_packed(self) -> None:
        self._workers.start(self._workers.count - len(self._workers.open()))
        nodes = [node for node in self._collections if not node.shutting_down]
        while nodes := [node for node in nodes if self._timetable.wants_more(node)]:
            for node in nodes:
                if not self._timetable:
                    return
                self._send(node, self._timetable.take(node, self._workers.rotation(node), now_ns() / 1e9))

    def _send_last(self) -> None:
        # The one that stays has no context, no fixture, and the job's own mask.
        unused = [n for n in self._workers.open() if n not in self._used and not self._workers.rotation(n)]
        is_wanted = bool(self._last) and not self._last_node
        kept = next(iter(unused), None) if is_wanted or any(self._sent.values()) else None
        for node in self._workers.open():
            if node is not kept and node in self._sent:
                node.shutdown()
        if is_wanted and not kept and self._workers.has_vacancy:
            self._workers.start(1)
        elif is_wanted and kept in self._collections and len(self._sent) == 1:
            # Under -x the packed tests go on afterwards, so only the failures are run now.
            now = sorted(index for index in self._last if index in self.unconfirmed or not self._timetable)
            self._last, self._last_node = sorted(set(self._last).difference(now)), kept
            self._exchange.put_last(self._last_node.gateway.id)
            self._send(kept, now)
            self._last_node.shutdown()

    def _send(self, node: Any, indexes: list[int]) -> None:
        self._used.add(node)
        self._sent[node].extend(indexes)
        node.send_runtest_some(indexes)
