"""Measures what the job's processes use, from one tick to the next."""

import math
import time
from collections.abc import Iterator
from heapq import nlargest
from itertools import compress
from operator import attrgetter, ne

from ci_gpu.host.job_process import JobProcess
from ci_gpu.host.open_files import OpenFiles
from ci_gpu.model.units import NS_PER_MS, NS_PER_S
from ci_gpu.system import procfs

_MAX_READS = 10  # Processes whose files are read per tick, unless more have infinite urgency.
_URGENCY_PER_TICK_NS = 20 * NS_PER_MS  # a tick of waiting adds as much urgency as this much CPU time
_PARENT_URGENCY_NS = NS_PER_S  # Parents get priority, since one that ran may have reaped a child.
_LEAST_WORK_NS = 20 * NS_PER_MS  # A process that used this much CPU time in a tick is busy.
_MOST_POLLING_NS = 2 * NS_PER_MS  # With less CPU time in a tick, a process's files seldom change.
_LOADER_NAME = "pt_data_worker"  # PyTorch's name for the workers of a DataLoader
_urgency = attrgetter("urgency")

_Work = list[tuple[JobProcess, int]]  # each process that has run, with its CPU time since the last tick


class TreeUsage:
    """What all of the job's processes have used since the last tick."""

    def __init__(self) -> None:
        self.cpu_ns_by_name: dict[str, int] = {}
        self.read_bytes = 0
        self.written_bytes = 0
        self.is_disk_known = True
        self.loader_states: list[bytes] = []  # The process state of each DataLoader worker that was read.
        self.has_new_totals = False  # whether the tree's memory, names or namespaces may have changed

    def add_cpu(self, name: str, time_ns: int) -> None:
        """Counts CPU time under a process's name."""
        self.cpu_ns_by_name[name] = self.cpu_ns_by_name.get(name, 0) + time_ns


class _CpuClocks:
    """The CPU clocks of a fixed list of processes.

    A job can have hundreds of sleeping processes. Their clocks and times are kept in lists, so that a tick
    neither runs Python code for those processes nor fetches their objects from memory.
    """

    def __init__(self, processes: list[JobProcess]) -> None:
        self._processes = processes
        self._clocks = [process.cpu_clock for process in processes]
        self._times_ns: list[int | None] = [process.own_cpu_ns for process in processes]

    def take_changed(self) -> Iterator[tuple[JobProcess, int | None]]:
        """Returns each process whose CPU time has changed, with that time. It is None if it has ended."""
        earlier_ns = self._times_ns
        try:
            self._times_ns = list(map(time.clock_gettime_ns, self._clocks))
        except OSError:
            self._times_ns = [procfs.cpu_ns(process.stat.pid) for process in self._processes]
        have_changed = list(map(ne, self._times_ns, earlier_ns))
        return zip(
            compress(self._processes, have_changed), compress(self._times_ns, have_changed), strict=True
        )


class ProcessTree:
    """The job's live processes, and their totals.

    Each tick reads every process's CPU clock, which is 50 times cheaper than reading its /proc files. The
    files are read only for processes that have run. If there are many, the most urgent are read first. A
    process that starts and exits between two ticks is counted through the parent that reaps it.
    """

    def __init__(self) -> None:
        self.members: dict[int, JobProcess] = {}  # by pid
        self.memory_bytes = 0
        self.shared_bytes = 0
        self.names: set[str] = set()
        self.blocked: set[int] = set()  # the pids in an uninterruptible wait
        self.namespaces: dict[int, int] = {}  # a pid in each network namespace
        self._unread: set[JobProcess] = set()  # Processes that have run since their files were last read.
        self._are_totals_stale = False
        self._clocks: _CpuClocks | None = None  # None once the members have changed
        self._ticks = 0
        self._files = OpenFiles()

    def add(self, stat: procfs.Stat, *, is_newborn: bool) -> None:
        """Adds a process. Unless `is_newborn`, its usage so far predates this tick and is not counted."""
        if parent := self.members.get(stat.parent_pid):
            parent.is_parent = True
        process = JobProcess(stat)
        self.members[stat.pid] = process
        self._clocks = None
        if not is_newborn:
            if cpu_ns := procfs.cpu_ns(stat.pid):  # if it has just ended, the next tick drops it
                process.own_cpu_ns = cpu_ns
            process.reaped_ns.take_new(stat.reaped_ns)
            process.take_disk_bytes(self._files)
        self._unread.add(process)
        self._are_totals_stale = True

    def take_usage(self) -> TreeUsage:
        """Returns what the processes have used since the last call, and updates the totals."""
        usage = TreeUsage()
        self._ticks += 1
        work = self._read_clocks()
        chosen = list(self._unread) if len(self._unread) <= _MAX_READS else self._most_urgent()
        changed = []
        has_reaped = False
        for process in chosen:
            process.urgency = 0
            if process.is_unchanged(self._files):
                self._unread.remove(process)
            else:
                changed.append(process)
                has_reaped |= self._read_stat(process)
        # Drop children that were reaped just now, or their time would count again in their parent.
        if has_reaped:
            self._drop([process for pid, process in self.members.items() if procfs.cpu_ns(pid) is None])
        self._unread.difference_update(changed)
        for process in self._unread:
            process.urgency += _URGENCY_PER_TICK_NS
        young = []
        for process, time_ns in work:
            usage.add_cpu(process.stat.name, time_ns)
            is_busy = time_ns >= _LEAST_WORK_NS or process.stat.state == b"R"
            if is_busy and process.own_cpu_ns < NS_PER_S:
                young.append((time_ns, process.stat))
        if young:
            self._note_working_descendants(young)
        for process in changed:
            if process.stat.pid in self.members:
                self._read_files(process, usage)
        if self._are_totals_stale:
            usage.has_new_totals = True
            self._update_totals()
        return usage

    def _read_clocks(self) -> _Work:
        """Finds the processes that have run, and drops those that have ended."""
        work = []
        ended = []
        if self._clocks is None:
            self._clocks = _CpuClocks(list(self.members.values()))
        for process, cpu_ns in self._clocks.take_changed():
            if cpu_ns is None or cpu_ns < process.own_cpu_ns:  # less time means that its pid was reused
                ended.append(process)
                continue
            new_ns = cpu_ns - process.own_cpu_ns
            process.own_cpu_ns = cpu_ns
            process.urgency += _PARENT_URGENCY_NS if process.is_parent else new_ns
            process.only_polls = new_ns < _MOST_POLLING_NS
            self._unread.add(process)
            work.append((process, new_ns))
        if ended:
            self._drop(ended)
        return work

    def _most_urgent(self) -> list[JobProcess]:
        """Returns the processes whose files are read in this tick, when too many have run for all."""
        unread = self._unread
        cannot_wait = [process for process in unread if process.urgency == math.inf]
        if len(cannot_wait) >= _MAX_READS:
            return cannot_wait
        return nlargest(_MAX_READS, unread, key=_urgency)

    def _drop(self, ended: list[JobProcess]) -> None:
        """Removes exited processes, and schedules their parents and orphans to be reread."""
        if not ended:
            return
        ended_by_pid = {process.stat.pid: process for process in ended}
        for pid in ended_by_pid:
            del self.members[pid]
        self._clocks = None
        self._unread.difference_update(ended)
        self._are_totals_stale = True
        for process in ended:
            if ancestor := self.members.get(_surviving_ancestor_pid(process, ended_by_pid)):
                ancestor.expect(process)
                self._unread.add(ancestor)
        for process in self.members.values():
            if process.stat.parent_pid in ended_by_pid:
                self._unread.add(process)

    def _read_stat(self, process: JobProcess) -> bool:
        """Reads a process's state again. Returns whether it has reaped a child since the last time."""
        earlier = process.stat
        process.read_stat(self._files)
        stat = process.stat
        # Tools such as `unshare` switch namespace and then exec, so recheck when the name changes.
        if stat.name != earlier.name or process.network_namespace is None:
            process.network_namespace = procfs.network_namespace(stat.pid)
            self._are_totals_stale = True
        if stat.state == b"D":
            self.blocked.add(stat.pid)
        else:
            self.blocked.discard(stat.pid)
        if stat.reaped_ns > 0:
            process.is_parent = True
        return stat.reaped_ns > earlier.reaped_ns

    def _note_working_descendants(self, young: list[tuple[int, procfs.Stat]]) -> None:
        """Stores the name of each young, busy process in all of its ancestors. Each comes with its CPU time.

        The CPU time of children that exit too soon to be seen, such as a build's compilers, is attributed to
        that name.
        """
        for _, stat in sorted(young)[-_MAX_READS:]:  # The busiest is last, so its name is kept.
            pid = stat.parent_pid
            visited = set()
            while pid in self.members and pid not in visited:
                visited.add(pid)
                ancestor = self.members[pid]
                ancestor.working_descendant = stat.name
                ancestor.working_descendant_tick = self._ticks
                pid = ancestor.stat.parent_pid

    def _read_files(self, process: JobProcess, usage: TreeUsage) -> None:
        """Adds a process's reaped CPU time and disk traffic to `usage`, and reads its memory."""
        stat = process.stat
        if reaped_ns := process.reaped_ns.take_new(stat.reaped_ns):
            usage.add_cpu(self._name_for_reaped_time(process), reaped_ns)
        if disk_bytes := process.take_disk_bytes(self._files):
            read_bytes, written_bytes = disk_bytes
            usage.read_bytes += read_bytes
            usage.written_bytes += written_bytes
        elif procfs.running_stat(stat.pid):
            usage.is_disk_known = False
        if stat.name == _LOADER_NAME:
            usage.loader_states.append(stat.state)
        process.known_texts = None
        if process.only_polls and stat.name != _LOADER_NAME and process.network_namespace is not None:
            process.remember_texts()
        earlier_memory = (process.private_bytes, process.shared_bytes)
        process.read_memory()
        if (process.private_bytes, process.shared_bytes) != earlier_memory:
            self._are_totals_stale = True

    def _name_for_reaped_time(self, parent: JobProcess) -> str:
        is_recent = self._ticks - parent.working_descendant_tick <= 1
        if parent.working_descendant and is_recent:
            return parent.working_descendant
        return parent.stat.name

    def _update_totals(self) -> None:
        processes = self.members.values()
        self._are_totals_stale = False
        # Count shared memory once, using the largest amount that any process maps.
        self.shared_bytes = max([process.shared_bytes for process in processes], default=0)
        self.memory_bytes = sum([process.private_bytes for process in processes]) + self.shared_bytes
        self.names = {process.stat.name for process in processes}
        self.blocked &= self.members.keys()
        self.namespaces = {}
        for process in processes:  # Prefer the oldest process, which is the likeliest to stay alive.
            if process.network_namespace:
                self.namespaces.setdefault(process.network_namespace, process.stat.pid)


def _surviving_ancestor_pid(process: JobProcess, ended_by_pid: dict[int, JobProcess]) -> int:
    """Returns the pid of a process's nearest ancestor that has not ended with it."""
    pid = process.stat.parent_pid
    for _ in ended_by_pid:  # Bound the steps, because a reused pid could form a cycle.
        if pid not in ended_by_pid:
            break
        pid = ended_by_pid[pid].stat.parent_pid
    return pid
