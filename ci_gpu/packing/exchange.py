"""The files through which xdist's controller and its workers agree on packing. xdist has no such channel."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..inprocess.real import read_json, write_json
from .second_attempt import Failure

WORKER_INPUT = "ci_gpu_exchange"  # the folder, and the name by which the controller knows the worker


class Collected(NamedTuple):
    """One test as a worker sees it. The controller gets only ids, and no markers."""

    needs_bytes: Sequence[int] | None
    duration_s: float
    xdist_group: str


class Exchange:
    """A folder that lasts for one session."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def put_collected(self, worker: str, tests: Sequence[Collected]) -> None:
        self._put(f"collected-{worker}", tests)

    def collected(self, worker: str) -> list[Collected]:
        return [Collected(*row) for row in self._get(f"collected-{worker}") or ()]

    def put_last(self, worker: str) -> None:
        """That worker runs its tests after the others have shut down."""
        self._put(f"last-{worker}", value=True)

    def is_last(self, worker: str) -> bool:
        return bool(self._get(f"last-{worker}"))

    def put_failure(self, index: int, failure: Failure) -> None:
        self._put(f"failure-{index}", failure)

    def failure(self, index: int) -> Failure | None:
        """How that test failed beside others, if it did."""
        fields = self._get(f"failure-{index}")
        return Failure(*fields) if fields else None

    def _put(self, name: str, value: object) -> None:
        write_json(f"{self.folder}/{name}", value)

    def _get(self, name: str) -> Any:
        return read_json(f"{self.folder}/{name}", None)
