"""The processes that have a chip's node open, from their links in /proc."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.devices.common.sysfs import numbered
from ci_gpu.system import procfs

_LISTENING = b"0A"


class Holder(NamedTuple):
    """A process that owns chips."""

    pid: int
    nodes: frozenset[str]
    sockets: frozenset[str]  # as `socket:[INODE]`


class Holders(NamedTuple):
    """One look at every process."""

    found: tuple[Holder, ...] = ()
    is_complete: bool = False  # else one may be another user's, or outside this PID namespace


def find_holders(nodes_by_path: Mapping[str, str], on_call: Callable[[], None]) -> Holders:
    found = []
    is_complete = procfs.in_host_pid_namespace()
    for pid in numbered("/proc"):
        on_call()
        try:
            targets = [_target(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")]
        except OSError as error:
            is_complete &= not isinstance(error, PermissionError)
            continue
        if nodes := frozenset(nodes_by_path[path] for path in targets if path in nodes_by_path):
            sockets = frozenset(target for target in targets if target.startswith("socket:"))
            found.append(Holder(pid, nodes, sockets))
    return Holders(tuple(found), is_complete)


def listening_sockets(port: int) -> set[str]:
    """As a link in /proc names them."""
    tables = (procfs.read("self", f"net/{name}") or b"" for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return {
        f"socket:[{row[9].decode()}]"
        for row in rows
        if row[3] == _LISTENING and row[1].endswith(b":%04X" % port)
    }


def _target(link: str) -> str:
    """Empty once it is closed."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return os.readlink(link)
    return ""
