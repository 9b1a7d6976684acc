"""Decides which processes are the job's."""

import os
import threading
from collections import deque
from collections.abc import Mapping
from queue import SimpleQueue

from ci_gpu.host.job_ids import is_same_job
from ci_gpu.host.new_pids import NewPids
from ci_gpu.host.tree import ProcessTree
from ci_gpu.model.devices import Container, Owner
from ci_gpu.system import procfs

_KERNEL_THREADS = 2  # their parent, on a host
_HOST_INITS = ("systemd", "init")
_DIRECTORY = b"CI_GPU_DIR"


class Membership:
    """The watched process and its descendants, or a container's processes. ci-gpu's own are left out."""

    def __init__(self, tree: ProcessTree, watched_pid: int | None, variables: Mapping[str, str]) -> None:
        self.has_new_others = False
        self.adopts_orphans = False  # in a cgroup that the job has to itself, they can be nobody else's
        self._tree = tree
        self._pids = NewPids()
        line = list(procfs.ancestry(watched_pid or 0))
        self._root_pid, self._start_ticks = (line[0].pid, line[0].start_ticks) if line else (0, 0)
        self._ancestors = {each.pid for each in line[1:]}
        self._own = {os.getpid()}
        self._takes_all = watched_pid is None and _is_in_a_container()
        self._container: Container | None = None
        self._environ = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        self._undecided: set[int] = set()
        self._questions: SimpleQueue[procfs.Stat] | None = None
        self._answers: deque[tuple[procfs.Stat, Owner]] = deque()

    @property
    def bystanders(self) -> set[int]:
        """The job's ancestors and ci-gpu's processes: neither the job's work nor a neighbour's."""
        return self._ancestors | self._own

    def others(self) -> set[int]:
        return self._pids.seen - self._tree.members.keys() - self.bystanders - self._undecided

    def follow(self, container: Container) -> None:
        """Call it before the first `update`."""
        self._container = container
        self._root_pid = container.pid
        self._takes_all = False

    def update(self, since_ticks: int) -> None:
        """Adds new processes to the tree. Those from before `since_ticks` bring no use along."""
        members = self._tree.members
        while self._answers:
            stat, owner = self._answers.popleft()
            self._undecided.discard(stat.pid)
            if owner == "job" or (owner == "unknown" and self.adopts_orphans and stat.parent_pid <= 1):
                self._pids.seen.discard(stat.pid)
                self._adopt(stat, since_ticks)
            else:
                self.has_new_others = True
        pids = self._pids.take()
        if not pids:
            return
        self._own &= self._pids.seen
        stats = [each for pid in pids if pid not in members and (each := procfs.stat(pid))]
        for stat in sorted(stats, key=lambda stat: stat.start_ticks):
            if stat.pid in self._own or stat.parent_pid in self._own:
                self._own.add(stat.pid)
            elif stat.pid == self._root_pid or stat.parent_pid in members or self._takes_all:
                self._tree.add(stat, is_newborn=stat.start_ticks >= since_ticks)
            elif self._may_have_strayed(stat):
                self._ask(stat)
            else:
                self.has_new_others = True

    def _adopt(self, stat: procfs.Stat, since_ticks: int) -> None:
        """With its descendants, which were taken for others' meanwhile."""
        family = {stat.pid}
        young = (each for pid in self.others() if pid > stat.pid and (each := procfs.stat(pid)))
        for each in (stat, *sorted(young)):
            if each.pid in family or each.parent_pid in family:
                family.add(each.pid)
                if each.pid not in self._tree.members:
                    self._tree.add(each, is_newborn=each.start_ticks >= since_ticks)
        self._pids.seen |= family

    def _may_have_strayed(self, stat: procfs.Stat) -> bool:
        """A daemon's parent is init or a subreaper, and that of `docker exec` is outside the container."""
        if self._container:
            return stat.parent_pid != _KERNEL_THREADS or not procfs.in_host_pid_namespace()
        is_orphan = stat.parent_pid <= 1 or stat.parent_pid in self._ancestors
        return bool(self._root_pid) and is_orphan and stat.start_ticks > self._start_ticks

    def _ask(self, stat: procfs.Stat) -> None:
        if self._questions is None:
            self._questions = SimpleQueue()
            threading.Thread(target=self._answer, args=(self._questions,), daemon=True).start()
        self._undecided.add(stat.pid)
        self._questions.put(stat)

    def _answer(self, questions: "SimpleQueue[procfs.Stat]") -> None:
        """On a thread of its own, as reading the environment of a stuck process can hang."""
        while True:
            stat = questions.get()
            self._answers.append((stat, self._owner(stat)))

    def _owner(self, stat: procfs.Stat) -> Owner:
        if self._container:
            is_inside = self._container.id.encode() in (procfs.read(stat.pid, "cgroup") or b"")
            return "job" if is_inside else "foreign"
        environ = procfs.environ(stat.pid)
        has_jobs_id = is_same_job(self._environ, environ)
        if has_jobs_id is not None:
            return "job" if has_jobs_id else "foreign"
        if _DIRECTORY in environ and stat.parent_pid == 1:
            return "job" if environ[_DIRECTORY] == self._environ.get(_DIRECTORY) else "foreign"
        return "unknown"


def _is_in_a_container() -> bool:
    """One that was made for a job, as far as its first process tells."""
    init = procfs.stat(1)
    return init is not None and init.name not in _HOST_INITS and not procfs.in_host_pid_namespace()
