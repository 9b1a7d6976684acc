"""The link on which an xdist worker tells the controller what to expect of the tests that it has collected.

xdist itself sends only the tests' ids.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple, Optional, Sequence, Tuple

import pytest

from .feed import ExpectedUsage
from .shared_fixtures import scopes_of

if TYPE_CHECKING:
    from execnet import Channel

WORKER_INPUT = "ci_gpu_link"  # the key in xdist's `workerinput` that has the fields of a `WorkerLink`

SentTest = Tuple[Tuple[Optional[Sequence[int]], float, bool], str, Tuple[str, ...]]
"""A `CollectedTest` as plain values, which is all that execnet sends."""


class CollectedTest(NamedTuple):
    """What the scheduler needs to know of one test."""

    expected: ExpectedUsage
    xdist_group: str = ""
    scopes: tuple[str, ...] = ()  # of its shared fixtures, as `scopes_of` names them

    @classmethod
    def from_item(cls, item: pytest.Item, expected: ExpectedUsage) -> CollectedTest:
        """Describes an item, and names its group as xdist does."""
        names = set()
        for marker in item.iter_markers("xdist_group"):
            name = marker.args[0] if marker.args else marker.kwargs.get("name", "default")
            names.add(str(name))
        return cls(expected, "_".join(sorted(names)), scopes_of(item))

    @classmethod
    def from_sent(cls, sent: SentTest) -> CollectedTest:
        """Rebuilds a test that `WorkerLink.send` has sent."""
        fields, xdist_group, scopes = sent
        return cls(ExpectedUsage(*fields), xdist_group, scopes)


class WorkerLink(NamedTuple):
    """A worker's end of the link."""

    channel: Channel
    rotation: int  # the position among the job's devices that the worker's mask puts first
    dist: str  # xdist's `--dist`, which it hides from a worker

    @classmethod
    def take(cls, config: pytest.Config) -> WorkerLink | None:
        """Takes the link out of the worker's input. None unless this is a worker whose controller packs."""
        fields = getattr(config, "workerinput", {}).pop(WORKER_INPUT, None)
        return cls(*fields) if fields else None

    def send(self, tests: Sequence[CollectedTest]) -> None:
        """Sends the collected tests to the controller."""
        self.channel.send([(tuple(test.expected), test.xdist_group, test.scopes) for test in tests])


def worker_number(worker_id: str) -> int:
    """The number in an id such as `gw3`, by which suites choose a device."""
    match = re.search(r"\d+$", worker_id)
    return int(match[0]) if match else 0
