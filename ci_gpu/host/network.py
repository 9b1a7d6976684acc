"""Measures the traffic of the job's network namespaces."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.host.open_files import OpenFiles
from ci_gpu.system import procfs

# Loopback never leaves the host, and bridges and bonds count what other interfaces count too.
_IGNORED_PREFIXES = (b"lo", b"docker", b"br-", b"virbr", b"cni", b"podman", b"bond")
# In /proc/PID/net/dev.
_HEADER_LINES = 2
_RECEIVED_COLUMN = 0
_SENT_COLUMN = 8
_SURELY_WHOLE_BYTES = 3072  # One read gives whole lines, up to a page. A longer text may go on.

_InterfaceCounts = dict[bytes, tuple[int, int]]  # by name: the bytes received and sent


class Traffic(NamedTuple):
    """The bytes that have crossed the network since the last tick."""

    # Traffic in the namespaces that the job has to itself.
    received_bytes: int | None = None
    sent_bytes: int | None = None
    # Received plus sent bytes in shared namespaces, which may include neighbours' traffic.
    shared_bytes: int | None = None


class _NetworkNamespace:
    """One network namespace: its latest counts, and whether neighbours use it too."""

    def __init__(self, identity: int, pid: int) -> None:
        self._identity = identity
        # This file exists only in the host's network namespace.
        self._is_host_namespace = os.path.exists(f"/proc/{pid}/net/stat/arp_cache")
        self._table = b""  # the text from which `_counts` were parsed
        self._counts: _InterfaceCounts | None = None
        self._outside_pids: set[int] = set()  # neighbours that are known not to be in it
        self.is_shared = self._is_host_namespace
        # An open file keeps its namespace alive, which is harmless only if the sidecar is in it too.
        self._files = OpenFiles() if identity == procfs.network_namespace(os.getpid()) else None

    def review(self, others: Callable[[], set[int]]) -> None:
        """Checks whether any neighbour is in this namespace."""
        if self._is_host_namespace:
            return
        pids = others()
        unknown_pids = pids - self._outside_pids
        inside_pids = {pid for pid in unknown_pids if procfs.network_namespace(pid) == self._identity}
        self._outside_pids = pids - inside_pids
        self.is_shared = bool(inside_pids)

    def take_growth(self, pid: int) -> tuple[int, int] | None:
        """Returns the bytes received and sent since the last call. `pid` is a process in this namespace."""
        table = self._read_table(pid)
        if table and table == self._table:  # no traffic, which saves the parsing
            return 0, 0
        earlier = self._counts
        self._table = table
        self._counts = _parse_counts(table)
        if earlier is None or self._counts is None:
            return None
        new_received_bytes = 0
        new_sent_bytes = 0
        for name, (received_bytes, sent_bytes) in self._counts.items():
            if name in earlier:
                earlier_received_bytes, earlier_sent_bytes = earlier[name]
                new_received_bytes += max(0, received_bytes - earlier_received_bytes)
                new_sent_bytes += max(0, sent_bytes - earlier_sent_bytes)
        return new_received_bytes, new_sent_bytes

    def _read_table(self, pid: int) -> bytes:
        if self._files:
            text = self._files.read_page("/proc/self/net/dev")
            if len(text) < _SURELY_WHOLE_BYTES:
                return text
            self._files = None
        return procfs.read_or_empty(pid, "net/dev")


class Network:
    """Adds up the traffic of the namespaces that the job's processes are in.

    The kernel counts per namespace, not per process, so traffic in shared namespaces is reported separately.
    """

    def __init__(self, others: Callable[[], set[int]]) -> None:
        self._others = others  # lists the neighbours' pids
        self._namespaces: dict[int, _NetworkNamespace] = {}

    def take_traffic(self, pids: Mapping[int, int], *, reviews: bool) -> Traffic:
        """Returns the traffic since the last call. It is all unknown if any namespace's traffic is.

        `pids` maps each namespace's id to a process in it. With `reviews`, it rechecks which namespaces are
        shared.
        """
        if reviews or pids.keys() != self._namespaces.keys():
            self._follow(pids, reviews=reviews)
        received_bytes = None
        sent_bytes = None
        shared_bytes = None
        is_complete = True
        for identity, namespace in self._namespaces.items():
            growth = namespace.take_growth(pids[identity])
            if growth is None:
                is_complete = False
            elif namespace.is_shared:
                shared_bytes = _plus(shared_bytes, growth[0] + growth[1])
            else:
                received_bytes = _plus(received_bytes, growth[0])
                sent_bytes = _plus(sent_bytes, growth[1])
        return Traffic(received_bytes, sent_bytes, shared_bytes) if is_complete else Traffic()

    def _follow(self, pids: Mapping[int, int], *, reviews: bool) -> None:
        """Takes up the new namespaces, and forgets those that the job has left."""
        earlier = self._namespaces
        self._namespaces = {}
        for identity, pid in pids.items():
            is_new = identity not in earlier
            namespace = _NetworkNamespace(identity, pid) if is_new else earlier[identity]
            self._namespaces[identity] = namespace
            if reviews or is_new:
                namespace.review(self._others)


def _plus(total_bytes: int | None, more_bytes: int) -> int:
    return more_bytes if total_bytes is None else total_bytes + more_bytes


def _parse_counts(text: bytes) -> _InterfaceCounts | None:
    """Parses the text of /proc/PID/net/dev."""
    if not text:
        return None
    counts = {}
    for line in text.splitlines()[_HEADER_LINES:]:
        name, _, figures = line.lstrip().rpartition(b":")
        if not name.startswith(_IGNORED_PREFIXES):
            columns = figures.split(None, _SENT_COLUMN + 1)
            counts[name] = (int(columns[_RECEIVED_COLUMN]), int(columns[_SENT_COLUMN]))
    return counts
