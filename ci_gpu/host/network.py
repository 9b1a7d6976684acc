"""The traffic of the job's network namespaces."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.system import procfs

_REPEATERS = (b"lo", b"docker", b"br-", b"virbr", b"cni", b"podman", b"bond")  # count what others count too


class Traffic(NamedTuple):
    """Bytes since the last tick."""

    received_bytes: int | None = None  # in the namespaces that the job has to itself
    sent_bytes: int | None = None
    shared_bytes: int | None = None  # both ways, in those where a neighbour's may be among them


class _Namespace:
    """One of them, with its counters at the last tick."""

    def __init__(self, pid: int) -> None:
        # The kernel keeps this file for the host's own namespace alone.
        self.is_hosts = os.path.exists(f"/proc/{pid}/net/stat/arp_cache")
        self.counters: dict[bytes, tuple[int, int]] | None = None
        self._neighbours: dict[int, bool] = {}  # by pid: whether that process of another's is in here

    def is_shared(self) -> bool:
        return self.is_hosts or any(self._neighbours.values())

    def review(self, identity: int, others: set[int]) -> None:
        known = self._neighbours
        self._neighbours = {
            pid: known.get(pid) is not False and procfs.network_namespace(pid) == identity for pid in others
        }


class Network:
    """The kernel counts by namespace, and not by process."""

    def __init__(self, others: Callable[[], set[int]]) -> None:
        self._others = others
        self._namespaces: dict[int, _Namespace] = {}

    def take_traffic(self, pids: Mapping[int, int], *, reviews: bool) -> Traffic:
        """`pids` has a process in each namespace."""
        earlier = self._namespaces
        self._namespaces = {}
        totals: list[int | None] = [None] * len(Traffic._fields)
        for identity, pid in pids.items():
            space = self._namespaces[identity] = earlier.get(identity) or _Namespace(pid)
            if not space.is_hosts and (reviews or identity not in earlier):
                space.review(identity, self._others())
            before = space.counters
            space.counters = _counters(pid)
            if before is None or space.counters is None:
                totals = []
            elif totals:
                received, sent = _growth(before, space.counters)
                for place, size in (
                    [(2, received + sent)] if space.is_shared() else [(0, received), (1, sent)]
                ):
                    totals[place] = (totals[place] or 0) + size
        return Traffic(*totals)


def _counters(pid: int) -> dict[bytes, tuple[int, int]] | None:
    """The file is not kept open, which would keep the namespace and its interfaces alive."""
    lines = (procfs.read(pid, "net/dev") or b"").splitlines()
    counters = {}
    for line in lines[2:]:
        name, _, figures = line.lstrip().rpartition(b":")
        if not name.startswith(_REPEATERS):
            words = figures.split(None, 9)
            counters[name] = (int(words[0]), int(words[8]))
    return counters if lines else None


def _growth(
    before: Mapping[bytes, tuple[int, int]], after: Mapping[bytes, tuple[int, int]]
) -> tuple[int, int]:
    received = sent = 0
    for name, counts in after.items():
        earlier = before.get(name, counts)
        received += max(0, counts[0] - earlier[0])
        sent += max(0, counts[1] - earlier[1])
    return received, sent
