"""Notices that a process of the job uses a device outside the job's mask."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Deferred, Source
from ci_gpu.host.new_pids import NewPids
from ci_gpu.model.devices import Device
from ci_gpu.model.records import OutsideMask
from ci_gpu.sampler.probe.processes import LEAST_CONTEXT_BYTES
from ci_gpu.system import procfs

_CHECK_EVERY_TICKS = 2
_LONGEST_PAUSE_S = 2.0


class Descendants:
    """Tracks the live descendants of some processes, the roots.

    Matching on the job's id would not work, because a job's shards share that id.
    """

    def __init__(self, root_pid: int) -> None:
        self.root_pids = frozenset([root_pid])
        self._new_pids = NewPids()
        self._start_ticks: dict[int, int] = {}  # by pid

    def set_roots(self, pids: frozenset[int]) -> None:
        """Replaces the roots. The descendants that are already known stay."""
        self.root_pids = pids
        self._new_pids.forget()  # a new root may already have children

    def current(self) -> list[procfs.Stat]:
        """Returns the live processes that have been seen below a root, even if they are orphans by now."""
        new = filter(None, map(procfs.stat, self._new_pids.take()))
        for process in sorted(new, key=lambda process: (process.start_ticks, process.pid)):
            if process.pid == os.getppid():
                continue  # Skip the sidecar, which also excludes its descendants.
            if process.parent_pid in self.root_pids or process.parent_pid in self._start_ticks:
                self._start_ticks[process.pid] = process.start_ticks
        found = filter(None, map(procfs.stat, self._start_ticks))
        alive = [process for process in found if process.start_ticks == self._start_ticks[process.pid]]
        self._start_ticks = {process.pid: process.start_ticks for process in alive}
        return alive


class MaskWatch:
    """Checks the devices outside the mask for processes of the job.

    It ignores those processes' mask variables, because /proc does not show variables that a process set
    itself. It uses its own thread and source, so that a neighbour's hung device never delays a sample. It
    reports only that a process of the job was found, and nothing else about those devices.
    """

    def __init__(self, source: Source, outside: Sequence[Device], root_pid: int) -> None:
        # Use a separate Host without the probe's heartbeat, whose deadlines apply only to the ticks' calls.
        host = source.host
        own_host = Host(host.environ, host.clock, LockBudget(time.monotonic), host.sysroot, host.interval_s)
        self._source = type(source)(own_host)
        self._is_open = False
        self._outside = deque(outside)  # in turn order
        self._listed_at_bytes: dict[str, int | None] = {}  # by UUID: its used memory at the last check
        self._descendants = Descendants(root_pid)
        self._wanted_root_pids = self._descendants.root_pids
        self._found: deque[OutsideMask] = deque()
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def follow(self, root_pids: frozenset[int]) -> None:
        """Takes the descendants of these processes for the job's, from the next check on."""
        self._wanted_root_pids = root_pids

    def take_found(self) -> Iterator[OutsideMask]:
        """Yields what has been found since the last call. It never waits."""
        while self._found:
            yield self._found.popleft()

    def close(self) -> None:
        """Stops the watch. The thread closes its own source, because it may be inside a driver call."""
        self._is_closed.set()

    def _watch(self) -> None:
        pause_s = min(_CHECK_EVERY_TICKS * self._source.host.interval_s, _LONGEST_PAUSE_S)
        while self._outside and not self._is_closed.wait(pause_s):
            try:
                self._check_devices()
            except Deferred:
                pass  # the next check goes on where this one stopped
            except Exception:  # whatever a vendor's code raises
                self._close_source()
        self._close_source()

    def _check_devices(self) -> None:
        """Checks each device once. A device that the job uses is reported, and not checked again."""
        if self._wanted_root_pids != self._descendants.root_pids:
            self._descendants.set_roots(self._wanted_root_pids)
            self._listed_at_bytes.clear()  # a listed process may have been a new root's
        names_by_pid = {process.pid: process.name for process in self._descendants.current()}
        if not names_by_pid:
            return
        if not self._is_open:
            self._source.discover()
            self._is_open = True
        for device in list(self._outside):
            names = [names_by_pid[pid] for pid in self._pids_if_changed(device) if pid in names_by_pid]
            self._outside.popleft()
            if names:
                now_ns = self._source.host.clock.now_ns()
                self._found.append(OutsideMask(now_ns, device.uuid, device.index, names[0]))
            else:
                self._outside.append(device)

    def _pids_if_changed(self, device: Device) -> list[int]:
        """Lists a device's pids, but only if its memory has changed, as listing locks all the host's GPUs."""
        used_bytes = self._source.read_memory(device)
        has_context = used_bytes is not None and used_bytes >= LEAST_CONTEXT_BYTES
        processes = None
        if has_context and used_bytes != self._listed_at_bytes.get(device.uuid):
            processes = self._source.read_processes(device, used_bytes)
        self._listed_at_bytes[device.uuid] = used_bytes
        return [] if processes is None else [process.pid for process in processes]

    def _close_source(self) -> None:
        self._is_open = False
        with contextlib.suppress(Exception):
            self._source.close()


def outside_devices(found: Sequence[Device], own: Sequence[Device]) -> list[Device]:
    """Returns the devices outside the mask.

    This excludes the job's devices, their slices, and any card that is divided into slices.
    """
    own_uuids = {device.uuid for device in own}
    split_uuids = {device.parent_uuid for device in found}
    others = [device for device in found if device.uuid not in own_uuids | split_uuids]
    return [device for device in others if device.parent_uuid not in own_uuids]
