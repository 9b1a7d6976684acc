"""The channel on which an xdist worker sends the controller each collected test's expected usage.

xdist itself sends only the tests' ids.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple, Optional, Sequence, Tuple

import pytest

from .feed import ExpectedUsage
from .shared_fixtures import fixture_scopes

if TYPE_CHECKING:
    from execnet import Channel

WORKER_INPUT = "ci_gpu_link"  # the key in xdist's `workerinput` that has the fields of a `WorkerLink`

SentTest = Tuple[Tuple[Optional[Sequence[int]], float, bool], str, Tuple[str, ...]]
"""A `CollectedTest` as plain values, which is all that execnet sends."""


class CollectedTest(NamedTuple):
    """What the scheduler needs to know of one test."""

    expected: ExpectedUsage
    xdist_group: str = ""
    scopes: tuple[str, ...] = ()  # the scopes of the test's shared fixtures; see `fixture_scopes`

    @classmethod
    def from_item(cls, item: pytest.Item, expected: ExpectedUsage) -> CollectedTest:
        """Describes a pytest item. The group's name is built in the same way as in xdist."""
        names = set()
        for marker in item.iter_markers("xdist_group"):
            name = marker.args[0] if marker.args else marker.kwargs.get("name", "default")
            names.add(str(name))
        return cls(expected, "_".join(sorted(names)), fixture_scopes(item))

    @classmethod
    def from_sent(cls, sent: SentTest) -> CollectedTest:
        """Rebuilds a test that `WorkerLink.send` has sent."""
        fields, xdist_group, scopes = sent
        return cls(ExpectedUsage(*fields), xdist_group, scopes)


class WorkerLink(NamedTuple):
    """A worker's end of the link."""

    channel: Channel
    rotation: int  # the position of the device that the worker's mask puts first
    dist: str  # the value of `--dist`, which xdist does not pass on to workers

    @classmethod
    def take(cls, config: pytest.Config) -> WorkerLink | None:
        """Removes the link from the worker's input and returns it.

        The result is None unless this is a worker whose controller uses packing's scheduler.
        """
        fields = getattr(config, "workerinput", {}).pop(WORKER_INPUT, None)
        return cls(*fields) if fields else None

    def send(self, tests: Sequence[CollectedTest]) -> None:
        """Sends the collected tests to the controller."""
        self.channel.send([(tuple(test.expected), test.xdist_group, test.scopes) for test in tests])


def worker_number(worker_id: str) -> int:
    """The number in a worker id such as `gw3`. Some suites use it to choose a device."""
    match = re.search(r"\d+$", worker_id)
    return int(match[0]) if match else 0
