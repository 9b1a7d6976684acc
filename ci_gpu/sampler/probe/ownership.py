"""Says of a process that uses a device what it is, and whether it is the job's.

It runs in the probe, since a read of /proc can hang.
"""

import os
import pwd
import re
from collections.abc import Mapping
from functools import cached_property

from ci_gpu.host.job_ids import Environ, is_same_job
from ci_gpu.inprocess.constants import TEST_PROCESS_VARIABLE
from ci_gpu.model.devices import Container, Owner, Process
from ci_gpu.sampler.probe.job_family import JobFamily
from ci_gpu.sampler.protocol import JobSigns
from ci_gpu.system import procfs

_MAX_ANCESTORS = 16
_MAX_REMEMBERED = 1024


class Ownership:
    """A verdict is kept, because its evidence can go: a process is orphaned when its parent ends."""

    def __init__(
        self, signs: JobSigns, container: Container | None, environ: Mapping[str, str], pids_are_local: bool
    ) -> None:
        self._signs = signs
        self._container = container
        self._environ = {os.fsencode(name): os.fsencode(value) for name, value in environ.items()}
        # A host's pid means another process, or none, inside a PID namespace.
        self.knows_pids = pids_are_local or procfs.in_host_pid_namespace()
        self._known: dict[tuple[int, int], Process] = {}

    def describe(self, process: Process) -> Process:
        stat = procfs.stat(process.pid) if self.knows_pids else None
        if stat is None:
            return process
        key = (stat.pid, stat.start_ticks)
        if key not in self._known:
            if len(self._known) >= _MAX_REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[key] = self._identify(stat)
        return self._known[key]._replace(memory_bytes=process.memory_bytes, name=stat.name)

    def _identify(self, stat: procfs.Stat) -> Process:
        ancestry = list(procfs.ancestry(stat.pid)) or [stat]
        lineage = tuple(map(procfs.identity, ancestry[:_MAX_ANCESTORS]))
        environ = procfs.environ(stat.pid)
        # A server that has detached itself still carries the name of the test process that started it.
        starter = environ.get(TEST_PROCESS_VARIABLE.encode(), b"").decode(errors="replace")
        if re.fullmatch("[0-9]{1,10}:[0-9]{1,20}", starter) and starter not in lineage:
            lineage += (starter,)
        return Process(stat.pid, None, None, _user(stat.pid), self._owner(ancestry, environ), lineage)

    def _owner(self, ancestry: list[procfs.Stat], environ: Environ) -> Owner:
        watched = (self._signs.watched_pid, self._signs.watched_start_ticks)
        if any((each.pid, each.start_ticks) == watched for each in ancestry):
            return "job"
        has_jobs_id = is_same_job(self._environ, environ)
        if has_jobs_id is not None:
            return "job" if has_jobs_id else "foreign"
        if self._in_jobs_container(ancestry[0].pid):
            return "job"
        return self._family.owner(ancestry) if self._family else "unknown"

    @cached_property
    def _family(self) -> JobFamily | None:
        signs = self._signs
        if signs.watched_pid is None or signs.watched_start_ticks is None:
            return None
        return JobFamily(signs.watched_pid, signs.watched_start_ticks, self._environ)

    def _in_jobs_container(self, pid: int) -> bool:
        cgroup = procfs.read(pid, "cgroup")
        if cgroup and self._container:
            return self._container.id.encode() in cgroup
        return bool(cgroup) and self._signs.own_container and cgroup == procfs.read("self", "cgroup")


def _user(pid: int) -> str | None:
    uids = procfs.status_field(pid, "Uid")
    try:
        return pwd.getpwuid(int(uids[0])).pw_name if uids else None
    except KeyError:
        return uids[0]
