"""Finds the job's live processes, with what the job has said of each: its rank, its test, a failure."""

import math
import os
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ci_gpu.model.meters import known
from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.model.records import Failure, Mark, PythonProcess, Record
from ci_gpu.sidecar.group_witness import WITNESS_FLAGS
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system import procfs


class Member(NamedTuple):
    """One live process of the job."""

    stat: procfs.Stat
    hooked: PythonProcess | None = None  # None if the process has not loaded the start-up hook
    holds_device: bool = False
    has_failed: bool = False
    is_below_python: bool = False  # an ancestor has the hook

    @property
    def key(self) -> tuple[int, int]:
        """Tells the process from a later one with the same pid."""
        return self.stat.key

    @property
    def rank(self) -> int | None:
        """The process's rank, which a rank's children share."""
        return self.hooked.rank if self.hooked else None


class JobMembers:
    """The watched process, those on a device and those with the hook, each with its descendants."""

    def __init__(self, watched: WatchedProcess | None) -> None:
        self.running_tests: dict[str | None, Mark] = {}  # each process's `test_start`
        self._watched = watched
        self._hooked = PythonProcesses()
        self._failed: set[str | None] = set()  # the processes whose present test has failed

    @property
    def has_hook(self) -> bool:
        """Whether any process has loaded the start-up hook."""
        return len(self._hooked) > 0

    def add(self, record: Record) -> None:
        """Processes the next record."""
        if type(record) is PythonProcess:
            self._hooked.add(record)
        elif type(record) is Failure and record.child_pid is None:
            self._failed.add(record.process)
        elif type(record) is Mark and record.kind == "test_start":
            self.running_tests[record.process] = record
            self._failed.discard(record.process)
        elif type(record) is Mark and record.kind == "test_end":
            self.running_tests.pop(record.process, None)
            self._failed.discard(record.process)

    def scan(self, holder_pids: Collection[int]) -> list[Member]:
        """Lists the live processes, the youngest first, without ci-gpu's own."""
        if not procfs.shows_own_pid_namespace():
            return []
        stats = procfs.running_processes()
        hooked = self._match_hooked(stats)
        sidecar_pids = {os.getpid()}
        members: dict[int, Member] = {}
        for stat in stats:
            is_root = stat.pid in hooked or stat.pid in holder_pids or self._is_watched(stat)
            if stat.pid in sidecar_pids or stat.parent_pid in sidecar_pids or _is_witness(stat):
                sidecar_pids.add(stat.pid)
            elif is_root or stat.parent_pid in members:
                record = hooked.get(stat.pid)
                has_failed = record is not None and record.process in self._failed
                parent = members.get(stat.parent_pid)
                is_below_python = parent is not None and bool(parent.hooked or parent.is_below_python)
                members[stat.pid] = Member(stat, record, stat.pid in holder_pids, has_failed, is_below_python)
        if os.getppid() not in hooked:
            members.pop(os.getppid(), None)  # `ci-gpu run`, or the shell that called `ci-gpu watch`
        return list(reversed(members.values()))

    def ended_ranks(self, members: list[Member]) -> tuple[int, ...]:
        """The ranks that were started together with the live ones, and have exited."""
        live = [member.hooked for member in members if member.hooked and member.rank is not None]
        launches = {_launch(record) for record in live}
        started = {record.rank for record in self._hooked if _launch(record) in launches}
        ended = started.difference(record.rank for record in live)
        world_size = max(known(record.world_size for record in live), default=math.inf)
        return tuple(sorted(rank for rank in known(ended) if rank < world_size))

    def _is_watched(self, stat: procfs.Stat) -> bool:
        return self._watched is not None and tuple(self._watched) == stat.key

    def _match_hooked(self, stats: list[procfs.Stat]) -> dict[int, PythonProcess]:
        """Maps pids to the hook's records, which have the pids of a container's own namespace."""
        start_ticks = {record.process.partition(":")[2] for record in self._hooked}
        identities = {
            stat.pid: procfs.identity(stat) for stat in stats if str(stat.start_ticks) in start_ticks
        }
        uses = Counter(identities.values())  # two containers can each start a pid 1 in the same clock tick
        records = {
            pid: self._hooked.get(identity) for pid, identity in identities.items() if uses[identity] == 1
        }
        return {pid: record for pid, record in records.items() if record}


def _is_witness(stat: procfs.Stat) -> bool:
    """Whether the process is the helper that `ci-gpu run` keeps beside the job's command."""
    if stat.parent_pid != os.getppid() or stat.state == b"D":  # the next read can hang on a stuck process
        return False
    return procfs.read_or_empty(stat.pid, "cmdline").split(b"\0")[1:2] == [WITNESS_FLAGS.encode()]


def _launch(record: PythonProcess) -> tuple[object, ...]:
    """What the ranks that are started together have in common."""
    return record.parent, record.test
