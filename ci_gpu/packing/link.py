"""How an xdist worker tells the controller what it has collected. xdist itself sends only the tests' ids."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import pytest

from .feed import Expected

if TYPE_CHECKING:
    from execnet import Channel

WORKER_INPUT = "ci_gpu_link"  # the key of the fields of a `WorkerLink`


class Collected(NamedTuple):
    """One test, as a worker sees it."""

    expected: Expected
    xdist_group: str = ""

    @classmethod
    def of(cls, item: pytest.Item, expected: Expected) -> Collected:
        """Names the item's group as xdist does."""
        names = set()
        for marker in item.iter_markers("xdist_group"):
            names.add(str(marker.args[0] if marker.args else marker.kwargs.get("name", "default")))
        return cls(expected, "_".join(sorted(names)))


class WorkerLink(NamedTuple):
    """A worker's end of the link."""

    channel: Channel
    rotation: int  # of the mask that it was given

    @classmethod
    def take(cls, config: pytest.Config) -> WorkerLink | None:
        """None unless this is a worker whose controller packs."""
        fields = getattr(config, "workerinput", {}).pop(WORKER_INPUT, None)
        return cls(*fields) if fields else None

    def send(self, tests: Sequence[Collected]) -> None:
        """Sends them as plain values, which is all that execnet takes."""
        self.channel.send([(tuple(test.expected), test.xdist_group) for test in tests])


def received(rows: Sequence[tuple[Any, str]]) -> list[Collected]:
    """The tests that `WorkerLink.send` has sent."""
    return [Collected(Expected(*fields), group) for fields, group in rows]


def worker_number(worker_id: str) -> int:
    """The number in an id such as `gw3`, by which suites choose a device."""
    match = re.search(r"\d+$", worker_id)
    return int(match[0]) if match else 0
