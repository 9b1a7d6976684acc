"""Decides which processes ci-gpu may end.

The rules are stricter than those by which a report counts a process as the job's. A process must be younger
than the sampler, and one of these must hold for it or for an ancestor:

- It carries the sampler's run id, which `run`, the Action and the plugin give to the job.
- It runs below the watched process, or was seen there earlier. This does not count if the watched process is
  the CI system's, which may serve other jobs too.

A process that holds a device may also be recognized by the CI job's id or by the job's container, except
under `run`, which speaks only for its own command.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable

from ci_gpu.ci.processes import Environ, is_same_job
from ci_gpu.host.variables import as_environ
from ci_gpu.model.devices import Process
from ci_gpu.recording.live_samplers import RUN_ID_VARIABLE
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.container_wait import ContainerWait
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.system import procfs

_MAX_REMEMBERED = 100_000


class JobProcesses:
    """Lists the running processes that are known to be the job's. Parents come before their children."""

    def __init__(self, plan: SessionPlan, container: ContainerWait | None) -> None:
        self._started_by = plan.started_by
        self._run_id = plan.sampler.run_id.encode()
        self._environ = as_environ(plan.environ)
        self._container = container
        self._watched = plan.watched
        self._watched_identity = plan.sampler.watched
        sidecar = procfs.stat(os.getpid())
        self._since_ticks = sidecar.start_ticks if sidecar else None
        above = procfs.ancestry(plan.watched.pid) if plan.watched else ()
        self._spared = {process.key for process in above}
        self._seen_below_watched: set[str] = set()  # identities
        self._unreadable: set[tuple[int, int]] = set()

    def remember(self, holders: Iterable[Process]) -> None:
        """Notes which of a device's processes run below the watched one, since they may be orphaned later."""
        if self._started_by == "ci_hook" or len(self._seen_below_watched) >= _MAX_REMEMBERED:
            return
        for holder in holders:
            if self._watched_identity in holder.lineage[1:]:
                self._seen_below_watched.add(holder.lineage[0])

    def find(self, holder_identities: set[str]) -> list[procfs.Stat]:
        """Returns all of the job's processes. The identities are of the processes that hold its devices."""
        if self._since_ticks is None:
            return []
        candidates = _without_sidecar(procfs.running_processes())
        roots = []
        for process in candidates:
            if process.key in self._spared:
                continue
            is_young = process.start_ticks >= self._since_ticks
            if self._is_known(process, is_young, procfs.identity(process) in holder_identities):
                roots.append(process)
        return _families(roots, candidates)

    def _is_known(self, process: procfs.Stat, is_young: bool, is_holder: bool) -> bool:
        """Whether a process is the job's on evidence of its own, and not by its ancestors'."""
        if not is_young and not (is_holder and self._started_by == "ci_hook"):
            return False
        is_below_watched = self._is_or_was_below_watched(process)
        if self._started_by == "run" and is_below_watched:
            return True
        environ = self._environ_of(process)
        if environ.get(RUN_ID_VARIABLE.encode()) == self._run_id:
            return True
        if self._started_by == "run":
            return False
        has_jobs_id = is_same_job(self._environ, environ)
        if has_jobs_id is False:
            return False
        if is_below_watched:
            return True
        if not is_holder:
            return False
        return has_jobs_id is True or self._is_in_container(process)

    def _is_or_was_below_watched(self, process: procfs.Stat) -> bool:
        if self._watched is None or self._started_by == "ci_hook":
            return False
        if procfs.identity(process) in self._seen_below_watched:
            return True
        if process.parent_pid != self._watched.pid:
            return False
        if self._watched.pid == 1 and self._started_by != "run":
            return False  # init adopts the orphans of other jobs too
        return self._watched.start_ticks is not None and not self._watched.has_ended()

    def _is_in_container(self, process: procfs.Stat) -> bool:
        found = self._container.found if self._container else None
        return found is not None and found.id.encode() in procfs.read_or_empty(process.pid, "cgroup")

    def _environ_of(self, process: procfs.Stat) -> Environ:
        """Reads a process's variables on a thread, because the read can hang on a process that is stuck."""
        if process.key in self._unreadable:
            return {}
        results: list[Environ] = []
        reader = threading.Thread(target=lambda: results.append(procfs.environ(process.pid)), daemon=True)
        reader.start()
        reader.join(timeouts.READ_VARIABLES_S)
        if not results:
            self._unreadable.add(process.key)
            return {}
        return results[0]


def with_descendants(processes: Iterable[procfs.Stat]) -> list[procfs.Stat]:
    """Returns those of the processes that are still running, and all that run below them now."""
    keys = {process.key for process in processes}
    running = _without_sidecar(procfs.running_processes())
    return _families([process for process in running if process.key in keys], running)


def _without_sidecar(processes: list[procfs.Stat]) -> list[procfs.Stat]:
    """Leaves out this process, its probes and the user's commands that it has started."""
    sidecar = [process for process in processes if process.pid == os.getpid()]
    own_pids = {process.pid for process in _families(sidecar, processes)}
    return [process for process in processes if process.pid not in own_pids]


def _families(roots: list[procfs.Stat], processes: list[procfs.Stat]) -> list[procfs.Stat]:
    """Returns the roots and their descendants among `processes`, the oldest first."""
    children = defaultdict(list)
    for process in processes:
        children[process.parent_pid].append(process)
    members = {}
    queue = list(roots)
    for process in queue:
        if process.pid not in members:
            members[process.pid] = process
            # An older "child" belonged to an earlier user of the pid.
            queue += [child for child in children[process.pid] if child.start_ticks >= process.start_ticks]
    return sorted(members.values(), key=procfs.age_order)
