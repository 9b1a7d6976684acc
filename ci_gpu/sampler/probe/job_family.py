"""Decides from its ancestors, variables and age whether a process outside the watched tree is the job's."""

import os
from collections.abc import Sequence
from itertools import pairwise, takewhile

from ci_gpu.host.callers import callers, is_shell, is_wrapper
from ci_gpu.host.job_ids import Environ, is_same_job
from ci_gpu.model.devices import Owner
from ci_gpu.system import procfs

_DIRECTORY = b"CI_GPU_DIR"
_GITHUB_JOB = "Runner.Worker"  # one for each job, and the parent of its steps
_SET_BY_SHELLS = (b"_", b"PWD", b"OLDPWD", b"SHLVL")


class JobFamily:
    """The watched process, and the processes above it that began with the job."""

    def __init__(self, watched_pid: int, start_ticks: int, environ: Environ) -> None:
        self._environ = environ
        self._watched_ticks = start_ticks
        self._line = list(procfs.ancestry(watched_pid))
        own_line = self._line[: self._count_own_ancestors() + 1]
        self._job_start_ticks = own_line[-1].start_ticks if own_line else start_ticks
        # A watched shell is the job's shell itself.
        above = [] if is_shell(watched_pid) else list(callers(watched_pid))
        self._caller_pids = {caller.pid for caller in above}
        self._shell_pids = {caller.pid for caller in above if is_shell(caller.pid)}
        self._inherited = _inherited_variables(watched_pid, environ)

    def owner(self, ancestry: Sequence[procfs.Stat]) -> Owner:
        """Takes the process, and then its ancestors."""
        process = ancestry[0]
        shared_pids = {each.pid for each in self._line}
        branch = list(takewhile(lambda each: each.pid not in shared_pids, ancestry)) or [process]
        # A process that changes its title loses its variables in /proc, but its parent may have them.
        environs = [procfs.environ(each.pid) for each in branch]
        if any(is_same_job(self._environ, environ) for environ in environs):
            return "job"
        if process.start_ticks < self._watched_ticks:
            return self._owner_of_older(branch[-1], environs[0])
        is_inherited = any(map(self._has_jobs_variables, environs))
        return "job" if is_inherited and self._may_be_daemon(branch[-1]) else "unknown"

    def _count_own_ancestors(self) -> int:
        """The shells and wrappers right above the watched process, or all up to the CI job's first."""
        count = 0
        for place, (child, parent) in enumerate(pairwise(self._line), 1):
            is_next = place == count + 1
            if is_next and (is_shell(parent.pid) or is_wrapper(parent, child)):
                count = place
            if parent.name == _GITHUB_JOB or is_same_job(self._environ, procfs.environ(parent.pid)):
                count = place
        return count

    def _owner_of_older(self, root: procfs.Stat, environ: Environ) -> Owner:
        """`root` is its first ancestor that the watched process does not share."""
        directory = environ.get(_DIRECTORY, b"")
        has_same_directory = bool(directory) and directory == self._environ.get(_DIRECTORY)
        if root.parent_pid in self._shell_pids:
            # One shell can start several jobs side by side, each with a recording of its own.
            return "unknown" if os.path.isabs(directory) and not has_same_directory else "job"
        if root.start_ticks >= self._job_start_ticks or has_same_directory:
            return "unknown"  # an earlier step may have started it
        return "foreign"

    def _has_jobs_variables(self, environ: Environ) -> bool:
        return bool(self._inherited) and self._inherited.items() <= environ.items()

    def _may_be_daemon(self, root: procfs.Stat) -> bool:
        """A daemon's parent is init or a subreaper. A child of the job's own caller runs beside the job."""
        is_adopted = root.parent_pid <= 1 or root.parent_pid not in self._caller_pids
        return is_adopted and root.start_ticks >= self._watched_ticks


def _inherited_variables(watched_pid: int, environ: Environ) -> Environ:
    """What the job's processes carry: its directory, or else all that the job has not changed so far."""
    if environ.get(_DIRECTORY):
        return {_DIRECTORY: environ[_DIRECTORY]}
    unchanged = procfs.environ(watched_pid).items() & environ.items()
    return {name: value for name, value in unchanged if name not in _SET_BY_SHELLS}
