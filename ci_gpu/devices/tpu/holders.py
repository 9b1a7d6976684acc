"""Finds the processes that have a chip's device node open, from their links in /proc."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.devices.common.sysfs import numbered
from ci_gpu.system import procfs

# The columns of /proc/net/tcp, and the state of a socket that listens.
_LOCAL_ADDRESS = 1
_STATE = 3
_INODE = 9
_LISTENING = b"0A"


class ChipHolder(NamedTuple):
    """A process that owns chips."""

    pid: int
    nodes: frozenset[str]
    sockets: frozenset[str]  # as `socket:[INODE]`


class HolderScan(NamedTuple):
    """The chip holders found by one scan of all processes."""

    found: tuple[ChipHolder, ...] = ()
    is_complete: bool = False  # False if the scan could not see other users or other PID namespaces


def find_holders(nodes_by_path: Mapping[str, str], on_call: Callable[[], None]) -> HolderScan:
    """Scans every process's open files for these device nodes, which are keyed by their real paths."""
    found = []
    is_complete = procfs.in_host_pid_namespace()
    for pid in numbered("/proc"):
        on_call()
        try:
            targets = [_target(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")]
        except OSError as error:
            if isinstance(error, PermissionError):
                is_complete = False
            continue
        if nodes := frozenset(nodes_by_path[path] for path in targets if path in nodes_by_path):
            sockets = frozenset(target for target in targets if target.startswith("socket:"))
            found.append(ChipHolder(pid, nodes, sockets))
    return HolderScan(tuple(found), is_complete)


def listening_sockets(port: int) -> set[str]:
    """Returns the sockets that listen on a TCP port, as the links in /proc/PID/fd name them."""
    sockets = set()
    for name in ("tcp", "tcp6"):
        table = procfs.read("self", f"net/{name}")
        if table is None:
            continue
        for line in table.splitlines()[1:]:
            row = line.split()
            if row[_STATE] == _LISTENING and row[_LOCAL_ADDRESS].endswith(b":%04X" % port):
                sockets.add(f"socket:[{row[_INODE].decode()}]")
    return sockets


def _target(link: str) -> str:
    """Returns the target of a link in /proc/PID/fd, or "" if the file has been closed."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return os.readlink(link)
    return ""
