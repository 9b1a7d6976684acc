"""What the job's processes use, from one tick to the next."""

import math
from heapq import nlargest
from operator import attrgetter

from ci_gpu.host.member import Member
from ci_gpu.model.units import NS_PER_MS, NS_PER_S
from ci_gpu.system import procfs

_MOST_READS = 10  # processes whose files are read in one tick, beyond those that cannot wait
_TURN_NS = 20 * NS_PER_MS  # waiting for a tick is as urgent as this much CPU time
_LEAST_WORK_NS = 20 * NS_PER_MS
_LOADER = "pt_data_worker"  # PyTorch's name for the workers of a DataLoader
_urgency = attrgetter("urgency")


class Usage:
    """Of all the processes, since the last tick."""

    def __init__(self) -> None:
        self.cpu_ns_by_name: dict[str, int] = {}
        self.read_bytes = self.written_bytes = 0
        self.is_disk_known = True
        self.loader_states: list[bytes] = []  # of the loaders that have run

    def add_cpu(self, name: str, time_ns: int) -> None:
        self.cpu_ns_by_name[name] = self.cpu_ns_by_name.get(name, 0) + time_ns


class ProcessTree:
    """A process's CPU clock is read in a fiftieth of the time of its files, and tells whether it has run.

    A process that came and went between two ticks counts through the parent that reaped it.
    """

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        self.memory_bytes = self.shared_bytes = 0
        self.names: set[str] = set()
        self.blocked: set[int] = set()  # the pids in an uninterruptible wait
        self.namespaces: dict[int, int] = {}  # a pid in each network namespace
        self._due: set[Member] = set()  # they have run since their files were read
        self._has_changed = False
        self._ticks = 0

    def add(self, stat: procfs.Stat, *, is_newborn: bool) -> None:
        """What an older process has used so far is from before this tick, and is passed over."""
        parent = self.members.get(stat.parent_pid)
        member = self.members[stat.pid] = Member(stat)
        if parent:
            parent.is_parent = True
        if not is_newborn:
            member.own_ns = procfs.cpu_ns(stat.pid) or 0
            member.reaped_ns.take_new(stat.reaped_ns)
            member.take_disk_bytes()
        self._due.add(member)
        self._has_changed = True

    def take_usage(self) -> Usage:
        usage = Usage()
        self._ticks = self._ticks + 1
        worked = self._read_clocks()
        due = list(self._due)
        if len(due) > _MOST_READS:
            urgent = [member for member in due if member.urgency == math.inf]
            due = urgent if len(urgent) >= _MOST_READS else nlargest(_MOST_READS, due, key=_urgency)
        reaping = [member for member in due if self._read_stat(member)]
        if reaping:  # a child that was reaped just now is in its parent's count already
            self._drop([member for pid, member in self.members.items() if procfs.cpu_ns(pid) is None])
        self._due.difference_update(due)
        for member in self._due:
            member.urgency += _TURN_NS
        for member, time_ns in worked:
            usage.add_cpu(member.stat.name, time_ns)
        self._name_reaped_work(worked)
        for member in due:
            if member.stat.pid in self.members:
                self._read_files(member, usage)
        if self._has_changed:
            self._sum_up()
        return usage

    def _read_clocks(self) -> list[tuple[Member, int]]:
        worked = []
        ended = []
        cpu_ns = procfs.cpu_ns
        for pid, member in self.members.items():
            own_ns = cpu_ns(pid)
            if own_ns == member.own_ns:
                continue
            if own_ns is None or own_ns < member.own_ns:
                ended.append(member)
                continue
            new_ns = own_ns - member.own_ns
            member.own_ns = own_ns
            member.urgency += NS_PER_S if member.is_parent else new_ns
            self._due.add(member)
            worked.append((member, new_ns))
        self._drop(ended)
        return worked

    def _drop(self, ended: list[Member]) -> None:
        if not ended:
            return
        gone = {member.stat.pid: self.members.pop(member.stat.pid) for member in ended}
        self._due.difference_update(ended)
        self._has_changed = True
        for member in ended:
            pid = member.stat.parent_pid
            unvisited = len(gone)
            while pid in gone and unvisited:
                pid = gone[pid].stat.parent_pid
                unvisited = unvisited - 1
            if parent := self.members.get(pid):
                parent.expect(member)
                self._due.add(parent)
        for orphan in self.members.values():
            if orphan.stat.parent_pid in gone:
                self._due.add(orphan)

    def _read_stat(self, member: Member) -> bool:
        """Returns whether it has reaped a child since the last time."""
        earlier = member.stat
        member.urgency = 0
        stat = member.stat = procfs.stat(earlier.pid) or earlier
        if stat.name != earlier.name or member.namespace is None:  # `unshare` and its kin end in an exec
            member.namespace = procfs.network_namespace(stat.pid)
            self._has_changed = True
        if stat.state == b"D":
            self.blocked.add(stat.pid)
        else:
            self.blocked.discard(stat.pid)
        member.is_parent |= stat.reaped_ns > 0
        return stat.reaped_ns > earlier.reaped_ns

    def _name_reaped_work(self, worked: list[tuple[Member, int]]) -> None:
        """The time of processes that were never seen goes by the name of a young one that was."""
        young = [
            (time_ns, member.stat)
            for member, time_ns in worked
            if member.own_ns < NS_PER_S and (time_ns >= _LEAST_WORK_NS or member.stat.state == b"R")
        ]
        for _, stat in sorted(young)[-_MOST_READS:]:
            pid = stat.parent_pid
            visited = set()
            while pid not in visited and (ancestor := self.members.get(pid)):
                visited.add(pid)
                ancestor.reaped_name = stat.name
                ancestor.named_at_tick = self._ticks
                pid = ancestor.stat.parent_pid

    def _read_files(self, member: Member, usage: Usage) -> None:
        stat = member.stat
        if reaped_ns := member.reaped_ns.take_new(stat.reaped_ns):
            is_recent = self._ticks - member.named_at_tick <= 1
            usage.add_cpu(member.reaped_name if member.reaped_name and is_recent else stat.name, reaped_ns)
        if disk_bytes := member.take_disk_bytes():
            usage.read_bytes += disk_bytes[0]
            usage.written_bytes += disk_bytes[1]
        elif (now := procfs.stat(stat.pid)) and not now.ended:
            usage.is_disk_known = False
        if stat.name == _LOADER:
            usage.loader_states.append(stat.state)
        before = (member.private_bytes, member.shared_bytes)
        member.read_memory()
        self._has_changed |= before != (member.private_bytes, member.shared_bytes)

    def _sum_up(self) -> None:
        """Shared memory is counted once, as that of the process which has the most."""
        members = self.members.values()
        self._has_changed = False
        self.shared_bytes = max([member.shared_bytes for member in members], default=0)
        self.memory_bytes = sum([member.private_bytes for member in members]) + self.shared_bytes
        self.names = {member.stat.name for member in members}
        self.blocked &= self.members.keys()
        self.namespaces = {
            member.namespace: member.stat.pid for member in reversed(members) if member.namespace
        }
