"""Starts and ends xdist's workers, and spreads them over the devices. It needs xdist's private parts."""

from __future__ import annotations

import os
from math import ceil
from typing import Any

from .feed import Readings
from .masks import rotated_mask, rotation_count

_SET_VARIABLES = "import os; os.environ.update(channel.receive())"


class Workers:
    """Those of one controller."""

    def __init__(self, dsession: Any, readings: Readings) -> None:
        self.count = 0  # as asked for
        self._dsession, self._readings = dsession, readings
        self._rotation_count = rotation_count(readings, os.environ)
        self._rotations: dict[str, int] = {}  # by the id of each worker that has not ended
        self._crashed: set[Any] = set()
        self._names: dict[str, str] = {}  # the id that each of those workers is told it has
        self._free_names: list[str] = []

    @staticmethod
    def is_supported(dsession: Any) -> bool:
        return all(hasattr(dsession, name) for name in ("_clone_node", "_active_nodes"))

    @property
    def count_per_device(self) -> int:
        return ceil(self.count / self._rotation_count)

    @property
    def failures(self) -> int:
        return int(self._dsession.countfailures)

    @property
    def is_stopping(self) -> bool:
        return bool(self._dsession.shuttingdown or self._dsession.shouldstop)

    @property
    def has_vacancy(self) -> bool:
        return bool(self._free_names)

    def open(self) -> list[Any]:
        """Those that can still be sent tests, or are starting."""
        nodes = (node for node in self._dsession._active_nodes if node.gateway.id in self._rotations)
        return sorted((node for node in nodes if not node.shutting_down), key=lambda node: node.gateway.id)

    def rotation(self, node: Any) -> int:
        return self._rotations[node.gateway.id]

    def will_replace(self, node: Any) -> bool:
        """xdist does, after a crash."""
        return node in self._crashed

    def start(self, count: int) -> None:
        for _ in range(count):
            self._dsession._clone_node(next(iter(self._dsession._active_nodes)))

    def stop(self, why: str) -> None:
        self._dsession.shouldstop = why

    def set_mask(self, gateway: Any, *, is_rotated: bool) -> None:
        """Before the worker has imported anything of the job's."""
        taken = list(self._rotations.values())
        rotation = min(range(self._rotation_count), key=taken.count) if is_rotated else 0
        self._rotations[gateway.id] = rotation
        if variables := rotated_mask(self._readings, rotation):
            channel = gateway.remote_exec(_SET_VARIABLES)
            channel.send(variables)
            channel.waitclose()

    def set_name(self, node: Any) -> None:
        """A new worker takes the id of one that has ended, since suites choose a GPU by that number."""
        name = self._free_names.pop(0) if self._free_names else node.workerinput["workerid"]
        node.workerinput["workerid"] = self._names[node.gateway.id] = name

    def end(self, node: Any, *, has_crashed: bool) -> None:
        if node.gateway.id in self._names:
            self._free_names.append(self._names.pop(node.gateway.id))
        self._rotations.pop(node.gateway.id, None)
        if has_crashed:
            self._crashed.add(node)
        else:
            node.ensure_teardown()  # or its process, with its context, would stay until the session ends
