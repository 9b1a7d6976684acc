"""Identifies the processes that use a device, and decides whether each belongs to the job.

It runs in the probe, because a read of /proc can hang.
"""

import os
import pwd
import re
from collections.abc import Mapping
from functools import cached_property

from ci_gpu.ci.processes import JOB_PROCESS_NAMES, Environ, is_same_job
from ci_gpu.host.callers import is_shell
from ci_gpu.host.variables import as_environ
from ci_gpu.inprocess.constants import TEST_PROCESS_VARIABLE
from ci_gpu.model.devices import Container, Owner, Process
from ci_gpu.sampler.probe.job_family import JobFamily
from ci_gpu.sampler.protocol import OwnershipHints
from ci_gpu.system import procfs

_MAX_ANCESTORS = 16
_MAX_REMEMBERED = 1024
# The format of `procfs.identity`. Any other value could be a secret, and is not recorded.
_IDENTITY = "[0-9]{1,10}:[0-9]{1,20}"
_CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "nerdctl")
_STARTING_WORDS = {b"run", b"exec", b"start", b"up"}


class Ownership:
    """Adds a name, a user, an owner and a lineage to the processes that a driver lists.

    Results are cached, because the evidence can disappear: a process is orphaned when its parent exits.
    """

    def __init__(
        self,
        hints: OwnershipHints,
        container: Container | None,
        environ: Mapping[str, str],
        pids_are_local: bool,
    ) -> None:
        # Inside a PID namespace, a host pid refers to a different process or to none.
        self.knows_pids = pids_are_local or procfs.in_host_pid_namespace()
        self._hints = hints
        self._container = container
        self._environ = as_environ(environ)
        self._known: dict[tuple[int, int], Process] = {}  # by pid and start, oldest first

    def describe(self, process: Process) -> Process:
        """Returns the process with all that /proc says of it, or unchanged if it cannot be found there."""
        stat = procfs.stat(process.pid) if self.knows_pids else None
        if stat is None:
            return process
        key = (stat.pid, stat.start_ticks)
        if key not in self._known:
            if len(self._known) >= _MAX_REMEMBERED:
                oldest_key = next(iter(self._known))
                del self._known[oldest_key]
            self._known[key] = self._identify(stat)
        return self._known[key]._replace(memory_bytes=process.memory_bytes, name=stat.name)

    def _identify(self, stat: procfs.Stat) -> Process:
        ancestry = list(procfs.ancestry(stat.pid))
        if not ancestry:  # it has just ended
            ancestry = [stat]
        lineage = tuple(map(procfs.identity, ancestry[:_MAX_ANCESTORS]))
        environ = procfs.environ(stat.pid)
        # A detached server still has the variable that identifies the test process that started it.
        test_process = _test_process_variable(ancestry)
        if re.fullmatch(_IDENTITY, test_process) and test_process not in lineage:
            lineage += (test_process,)
        owner = self._owner(ancestry, environ)
        is_in_container = not lineage[0].startswith(f"{stat.pid}:")
        is_contested = owner == "unknown" and is_in_container and self._sees_other_job()
        return Process(
            stat.pid, user=_user(stat.pid), owner=owner, lineage=lineage, is_contested=is_contested
        )

    def _sees_other_job(self) -> bool:
        """Whether the host has another job that can have started a container.

        The engine's daemon starts a container's processes, so nothing in them says who asked for it.
        """
        own_pids = {process.pid for process in procfs.ancestry(self._hints.watched_pid or os.getpid())}
        others = (process for process in procfs.running_processes() if process.pid not in own_pids)
        return any(map(self._is_of_other_job, others))

    def _is_of_other_job(self, process: procfs.Stat) -> bool:
        if process.name in JOB_PROCESS_NAMES:
            return True
        is_client = process.name in _CONTAINER_CLIENTS
        if not is_client and not is_shell(process.pid):  # Reading a GPU process's variables can hang.
            return False
        environ = procfs.environ(process.pid)
        if not is_client:
            return is_same_job(self._environ, environ) is False
        if _STARTING_WORDS.isdisjoint(procfs.read_or_empty(process.pid, "cmdline").split(b"\0")):
            return False
        # An older client without a job's id is a service of the host, such as an exporter of metrics.
        watched_start_ticks = self._hints.watched_start_ticks
        may_be_new = watched_start_ticks is None or process.start_ticks >= watched_start_ticks
        may_be_job = may_be_new or is_same_job(self._environ, environ) is False
        return may_be_job and self._owner(list(procfs.ancestry(process.pid)) or [process], environ) != "job"

    def _owner(self, ancestry: list[procfs.Stat], environ: Environ) -> Owner:
        """Returns the owner of the first process in `ancestry`, using the strongest evidence available."""
        watched = (self._hints.watched_pid, self._hints.watched_start_ticks)
        if any((process.pid, process.start_ticks) == watched for process in ancestry):
            return "job"
        has_jobs_id = is_same_job(self._environ, environ)
        if has_jobs_id is not None:
            return "job" if has_jobs_id else "foreign"
        if self._is_in_jobs_container(ancestry[0].pid):
            return "job"
        return self._family.owner(ancestry) if self._family else "unknown"

    @cached_property
    def _family(self) -> JobFamily | None:
        hints = self._hints
        if hints.watched_pid is None or hints.watched_start_ticks is None:
            return None
        return JobFamily(hints.watched_pid, hints.watched_start_ticks, self._environ)

    def _is_in_jobs_container(self, pid: int) -> bool:
        cgroup = procfs.read(pid, "cgroup")
        if not cgroup:
            return False
        if self._container:
            return self._container.id.encode() in cgroup
        return self._hints.in_jobs_container and cgroup == procfs.read("self", "cgroup")


def _test_process_variable(ancestry: list[procfs.Stat]) -> str:
    """Returns the nearest value among a process and its ancestors, since a new title erases variables."""
    for process in ancestry[:_MAX_ANCESTORS]:
        if value := procfs.environ(process.pid).get(TEST_PROCESS_VARIABLE.encode()):
            return value.decode(errors="replace")
    return ""


def _user(pid: int) -> str | None:
    """Returns the name of a process's user, or the number if it has no name here."""
    uids = procfs.status_field(pid, "Uid")
    if not uids:
        return None
    try:
        return pwd.getpwuid(int(uids[0])).pw_name
    except KeyError:
        return uids[0]
