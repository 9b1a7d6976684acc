"""Decides which of the host's processes belong to the job."""

import os
import threading
from collections import deque
from collections.abc import Mapping
from queue import SimpleQueue

from ci_gpu.ci.processes import is_same_job
from ci_gpu.host.cgroup import Cgroup
from ci_gpu.host.new_pids import NewPids
from ci_gpu.host.tree import ProcessTree
from ci_gpu.host.variables import DIRECTORY_VARIABLE, as_environ
from ci_gpu.model.devices import Container, Owner
from ci_gpu.system import procfs

_KERNEL_THREAD_PARENT_PID = 2  # on a host
_HOST_INIT_NAMES = ("systemd", "init")


class Membership:
    """Adds the job's processes to a tree: the watched process and its descendants, or those of a container.

    Every other process is a bystander or a neighbour. A process that may have left the job's tree, such as a
    daemon, is undecided until a background thread has read its environment or its cgroup.
    """

    def __init__(self, tree: ProcessTree, watched_pid: int | None, variables: Mapping[str, str]) -> None:
        self.has_new_others = False  # Set when a neighbour appears, and cleared by the meter.
        # Set while the job has a cgroup to itself. An orphan in that cgroup can only belong to the job.
        self.own_cgroup: Cgroup | None = None
        self.launcher_pid: int | None = None  # Its children are tasks, which may have samplers of their own.
        self._tree = tree
        self._pids = NewPids()
        ancestry = list(procfs.ancestry(watched_pid)) if watched_pid else []
        self._watched = ancestry[0] if ancestry else None
        self._root_pid = self._watched.pid if self._watched else None
        self._ancestor_pids = {ancestor.pid for ancestor in ancestry[1:]}
        self._sidecar_pids = {os.getpid()}
        self._takes_every_process = watched_pid is None and _is_in_a_container()
        self._container: Container | None = None
        self._environ = as_environ(variables)
        self._undecided_pids: set[int] = set()
        self._lookups: SimpleQueue[procfs.Stat] | None = None  # None until the thread is needed
        self._finished_lookups: deque[tuple[procfs.Stat, Owner]] = deque()

    @property
    def bystanders(self) -> set[int]:
        """The pids of the job's ancestors and of ci-gpu, which count as neither the job nor neighbours."""
        return self._ancestor_pids | self._sidecar_pids

    def others(self) -> set[int]:
        """Returns the pids of the job's neighbours."""
        return self._pids.seen - self._tree.members.keys() - self.bystanders - self._undecided_pids

    def follow(self, container: Container) -> None:
        """Treats a container's processes as the job. Call it before the first `update`."""
        self._container = container
        self._root_pid = container.pid
        self._takes_every_process = False

    def add_task(self, pid: int) -> None:
        """Treats a process and its descendants as the job's, from the next `update` on."""
        if stat := procfs.stat(pid):
            self._finished_lookups.append((stat, "job"))

    def update(self, since_ticks: int) -> None:
        """Adds the job's new processes to the tree.

        For a process that started before `since_ticks`, only future usage is counted.
        """
        while self._finished_lookups:
            stat, owner = self._finished_lookups.popleft()
            self._decide(stat, owner, since_ticks)
        new_pids = self._pids.take()
        if not new_pids:
            return
        self._sidecar_pids &= self._pids.seen
        stats = [procfs.stat(pid) for pid in new_pids if pid not in self._tree.members]
        for stat in sorted(filter(None, stats), key=lambda stat: stat.start_ticks):  # parents first
            self._classify(stat, since_ticks)

    def _classify(self, stat: procfs.Stat, since_ticks: int) -> None:
        if stat.pid in self._sidecar_pids or stat.parent_pid in self._sidecar_pids:
            self._sidecar_pids.add(stat.pid)
        elif self._takes_every_process or self._is_in_tree(stat):
            self._tree.add(stat, is_newborn=stat.start_ticks >= since_ticks)
        elif self._may_have_left_tree(stat):
            self._start_lookup(stat)
        else:
            self.has_new_others = True

    def _is_in_tree(self, stat: procfs.Stat) -> bool:
        return stat.pid == self._root_pid or stat.parent_pid in self._tree.members

    def _may_have_left_tree(self, stat: procfs.Stat) -> bool:
        """Whether a process may belong to the job although its parent does not."""
        if self._container:  # the parent of `docker exec` is outside the container
            is_kernel_thread = stat.parent_pid == _KERNEL_THREAD_PARENT_PID and procfs.in_host_pid_namespace()
            return not is_kernel_thread
        if self._watched is None or stat.start_ticks <= self._watched.start_ticks:
            return False
        if stat.parent_pid == self.launcher_pid:
            return False
        # A daemon's parent is init or a subreaper.
        return stat.parent_pid <= 1 or stat.parent_pid in self._ancestor_pids

    def _decide(self, stat: procfs.Stat, owner: Owner, since_ticks: int) -> None:
        """Adds a process to the tree or marks it as a neighbour, once its owner has been looked up."""
        self._undecided_pids.discard(stat.pid)
        is_unclaimed_orphan = owner == "unknown" and stat.parent_pid <= 1
        if owner == "job" or (is_unclaimed_orphan and self._is_in_own_cgroup(stat)):
            self._adopt(stat, since_ticks)
        else:
            self.has_new_others = True

    def _is_in_own_cgroup(self, stat: procfs.Stat) -> bool:
        return self.own_cgroup is not None and stat.pid in self.own_cgroup.pids()

    def _adopt(self, root: procfs.Stat, since_ticks: int) -> None:
        """Adds a process to the tree, with any descendants that were classified as neighbours meanwhile."""
        family = {root.pid: root}
        younger_pids = sorted(pid for pid in self.others() if pid > root.pid)
        for stat in filter(None, map(procfs.stat, younger_pids)):
            if stat.parent_pid in family:
                family[stat.pid] = stat
        for stat in family.values():
            if stat.pid not in self._tree.members:
                self._tree.add(stat, is_newborn=stat.start_ticks >= since_ticks)
        self._pids.seen.update(family)

    def _start_lookup(self, stat: procfs.Stat) -> None:
        if self._lookups is None:
            self._lookups = SimpleQueue()
            threading.Thread(target=self._run_lookups, args=(self._lookups,), daemon=True).start()
        self._undecided_pids.add(stat.pid)
        self._lookups.put(stat)

    def _run_lookups(self, lookups: "SimpleQueue[procfs.Stat]") -> None:
        """Looks up owners on a background thread, because reading a stuck process's environment can hang."""
        while True:
            stat = lookups.get()
            self._finished_lookups.append((stat, self._look_up_owner(stat)))

    def _look_up_owner(self, stat: procfs.Stat) -> Owner:
        if self._container:
            is_inside = self._container.id.encode() in procfs.read_or_empty(stat.pid, "cgroup")
            return "job" if is_inside else "foreign"
        environ = procfs.environ(stat.pid)
        has_jobs_id = is_same_job(self._environ, environ)
        if has_jobs_id is not None:
            return "job" if has_jobs_id else "foreign"
        if DIRECTORY_VARIABLE in environ and stat.parent_pid == 1:
            has_same_directory = environ[DIRECTORY_VARIABLE] == self._environ.get(DIRECTORY_VARIABLE)
            return "job" if has_same_directory else "foreign"
        return "unknown"


def _is_in_a_container() -> bool:
    """Whether this process seems to be in a container made for a job, judging by pid 1."""
    init = procfs.stat(1)
    if init is None or init.name in _HOST_INIT_NAMES:
        return False
    return not procfs.in_host_pid_namespace()
