"""Decides whether a process outside the watched tree belongs to the job.

The evidence is the process's ancestors, environment and start time.
"""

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
    """Classifies processes by how they are related to the watched process and its ancestors.

    A process outside the watched tree can still belong to the job: for example a server that an earlier line
    of the job's script started, or a daemon that has detached itself.
    """

    def __init__(self, watched_pid: int, start_ticks: int, environ: Environ) -> None:
        self._environ = environ
        self._watched_start_ticks = start_ticks
        ancestry = list(procfs.ancestry(watched_pid))
        self._watched_ancestry_pids = {process.pid for process in ancestry}
        self._job_start_ticks = self._first_of_job(ancestry).start_ticks if ancestry else start_ticks
        # If the watched process is a shell, it is the job's shell, and its callers are outside the job.
        watched_callers = [] if is_shell(watched_pid) else list(callers(watched_pid))
        self._caller_pids = {caller.pid for caller in watched_callers}
        self._calling_shell_pids = set(filter(is_shell, self._caller_pids))
        self._inherited_variables = _inherited_variables(watched_pid, environ)

    def owner(self, ancestry: Sequence[procfs.Stat]) -> Owner:
        """Returns the owner of a process. `ancestry` lists that process and then its ancestors."""
        process = ancestry[0]
        # The branch is the process and its ancestors, up to but excluding the first ancestor that it shares
        # with the watched process.
        branch = list(takewhile(lambda stat: stat.pid not in self._watched_ancestry_pids, ancestry))
        if not branch:
            branch = [process]
        branch_root = branch[-1]
        # Check the whole branch, because a process that changes its title loses its environment in /proc.
        environs = [procfs.environ(stat.pid) for stat in branch]
        if any(is_same_job(self._environ, environ) for environ in environs):
            return "job"
        if process.start_ticks < self._watched_start_ticks:
            return self._owner_of_older(branch_root, environs[0])
        if any(map(self._has_jobs_variables, environs)) and self._may_be_daemon(branch_root):
            return "job"
        return "unknown"

    def _first_of_job(self, ancestry: list[procfs.Stat]) -> procfs.Stat:
        """Returns the job's oldest process, among the watched process and its ancestors.

        An ancestor is part of the job if the CI system marks it so, or if it is a shell or wrapper directly
        above a process that is part of the job.
        """
        first = ancestry[0]
        for child, parent in pairwise(ancestry):
            is_direct_caller = child is first and _is_shell_or_wrapper(parent, child)
            if is_direct_caller or self._is_marked_by_ci(parent):
                first = parent
        return first

    def _is_marked_by_ci(self, process: procfs.Stat) -> bool:
        if process.name in JOB_PROCESS_NAMES:
            return True
        return is_same_job(self._environ, procfs.environ(process.pid)) is True

    def _owner_of_older(self, branch_root: procfs.Stat, environ: Environ) -> Owner:
        """Returns the owner of a process that started before the watched process."""
        directory = environ.get(DIRECTORY_VARIABLE, b"")
        has_same_directory = bool(directory) and directory == self._environ.get(DIRECTORY_VARIABLE)
        if branch_root.parent_pid in self._calling_shell_pids:
            if has_same_directory:
                return "job"
            # One shell can start several jobs in parallel, each with its own recording directory.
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
        # A child of the job's caller is a sibling of the job and not a daemon, unless the caller is init.
        return branch_root.parent_pid not in self._caller_pids - {_INIT_PID}


def _is_shell_or_wrapper(parent: procfs.Stat, child: procfs.Stat) -> bool:
    return is_shell(parent.pid) or is_wrapper(parent, child)


def _inherited_variables(watched_pid: int, environ: Environ) -> Environ:
    """Returns the variables that every process of the job should have.

    This is CI_GPU_DIR if it is set. Otherwise it is every variable that the watched process and the sidecar
    have in common, except those that shells set.
    """
    if directory := environ.get(DIRECTORY_VARIABLE):
        return {DIRECTORY_VARIABLE: directory}
    unchanged = procfs.environ(watched_pid).items() & environ.items()
    return {name: value for name, value in unchanged if name not in _SET_BY_SHELLS}
