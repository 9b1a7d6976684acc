"""Decides from its ancestors, variables and age whether a process outside the watched tree is the job's."""

import os
from collections.abc import Sequence
from itertools import pairwise, takewhile

from ci_gpu.ci.processes import JOB_PROCESS_NAMES, Environ, is_same_job
from ci_gpu.host.callers import callers, is_shell, is_wrapper
from ci_gpu.host.variables import DIRECTORY_VARIABLE
from ci_gpu.model.devices import Owner
from ci_gpu.system import procfs

_INIT_PID = 1
_SET_BY_SHELLS = (b"_", b"PWD", b"OLDPWD", b"SHLVL")


class JobFamily:
    """Knows the watched process and its ancestors, and judges other processes by how they relate to those.

    Such a process may be a server that an earlier line of the job's script started, or a daemon that has
    detached itself from the job.
    """

    def __init__(self, watched_pid: int, start_ticks: int, environ: Environ) -> None:
        self._environ = environ
        self._watched_start_ticks = start_ticks
        ancestry = list(procfs.ancestry(watched_pid))
        self._watched_ancestry_pids = {process.pid for process in ancestry}
        self._job_start_ticks = self._first_of_job(ancestry).start_ticks if ancestry else start_ticks
        # A watched shell is the job's shell itself.
        watched_callers = [] if is_shell(watched_pid) else list(callers(watched_pid))
        self._caller_pids = {caller.pid for caller in watched_callers}
        self._calling_shell_pids = set(filter(is_shell, self._caller_pids))
        self._inherited_variables = _inherited_variables(watched_pid, environ)

    def owner(self, ancestry: Sequence[procfs.Stat]) -> Owner:
        """Says whose a process is. `ancestry` has that process, and then its ancestors."""
        process = ancestry[0]
        # Its branch reaches up to the first ancestor that it shares with the watched process.
        branch = list(takewhile(lambda stat: stat.pid not in self._watched_ancestry_pids, ancestry))
        if not branch:
            branch = [process]
        branch_root = branch[-1]
        # A process that changes its title loses its variables in /proc, but its parent may have them.
        environs = [procfs.environ(stat.pid) for stat in branch]
        if any(is_same_job(self._environ, environ) for environ in environs):
            return "job"
        if process.start_ticks < self._watched_start_ticks:
            return self._owner_of_older(branch_root, environs[0])
        if any(map(self._has_jobs_variables, environs)) and self._may_be_daemon(branch_root):
            return "job"
        return "unknown"

    def _first_of_job(self, ancestry: list[procfs.Stat]) -> procfs.Stat:
        """Returns the oldest of the watched process and its ancestors that began with the job.

        Those are the ancestors that the CI system marks as the job's, and any shells and wrappers that are
        directly above one that counts.
        """
        first = ancestry[0]
        for child, parent in pairwise(ancestry):
            is_direct_caller = child is first and _only_runs(parent, child)
            if is_direct_caller or self._is_marked_as_jobs(parent):
                first = parent
        return first

    def _is_marked_as_jobs(self, process: procfs.Stat) -> bool:
        if process.name in JOB_PROCESS_NAMES:
            return True
        return is_same_job(self._environ, procfs.environ(process.pid)) is True

    def _owner_of_older(self, branch_root: procfs.Stat, environ: Environ) -> Owner:
        """Says whose a process is that started before the watched one."""
        directory = environ.get(DIRECTORY_VARIABLE, b"")
        has_same_directory = bool(directory) and directory == self._environ.get(DIRECTORY_VARIABLE)
        if branch_root.parent_pid in self._calling_shell_pids:
            if has_same_directory:
                return "job"
            # One shell can start several jobs side by side, each with a recording of its own.
            return "unknown" if os.path.isabs(directory) else "job"
        if has_same_directory or branch_root.start_ticks >= self._job_start_ticks:
            return "unknown"  # an earlier step may have started it
        return "foreign"

    def _has_jobs_variables(self, environ: Environ) -> bool:
        if not self._inherited_variables:
            return False
        return self._inherited_variables.items() <= environ.items()

    def _may_be_daemon(self, branch_root: procfs.Stat) -> bool:
        """Whether a process may have been started by the job, and then adopted by init or a subreaper."""
        if branch_root.start_ticks < self._watched_start_ticks:
            return False
        # A child of the job's own caller runs beside the job, unless that caller is init.
        return branch_root.parent_pid not in self._caller_pids - {_INIT_PID}


def _only_runs(parent: procfs.Stat, child: procfs.Stat) -> bool:
    return is_shell(parent.pid) or is_wrapper(parent, child)


def _inherited_variables(watched_pid: int, environ: Environ) -> Environ:
    """Returns the variables that every process of the job should have.

    That is the recording's directory if the job has one, and else all that the job has not changed so far.
    """
    if directory := environ.get(DIRECTORY_VARIABLE):
        return {DIRECTORY_VARIABLE: directory}
    unchanged = procfs.environ(watched_pid).items() & environ.items()
    return {name: value for name, value in unchanged if name not in _SET_BY_SHELLS}
