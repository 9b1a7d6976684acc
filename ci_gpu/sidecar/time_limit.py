"""Finds a job's time limit: in the settings, in the CI system's variables, or in a `timeout` command."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from ci_gpu.ci.processes import JOB_PROCESS_NAMES, is_same_job
from ci_gpu.ci.system import reader
from ci_gpu.ci.systems import running_systems
from ci_gpu.host.callers import callers
from ci_gpu.host.variables import as_environ
from ci_gpu.model.job import GIVEN_BY_USER, GIVEN_BY_WRAPPER, TimeLimit
from ci_gpu.model.records import Record
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.system import procfs
from ci_gpu.system.clock import steady_ns

_MOST_LEAD_NS = 30 * NS_PER_S
_LATE_ENFORCEMENT_NS = 60 * NS_PER_S  # a CI system checks its limits only now and then
_SECONDS_BY_SUFFIX = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_OPTIONS_WITH_VALUES = ("-k", "--kill-after", "-s", "--signal")


class LimitAlarm:
    """Calls a function now and then, from shortly before a run's time limit until the job should be gone."""

    def __init__(self, start_ns: int, limit: TimeLimit, ring: Callable[[], None]) -> None:
        self._ring = ring
        deadline_ns = start_ns + limit.left_ns
        lead_ns = min(_MOST_LEAD_NS, limit.duration_ns // 3)
        self._pause_ns = lead_ns // 2
        self._due_ns = deadline_ns - lead_ns
        self._until_ns = deadline_ns + _LATE_ENFORCEMENT_NS

    def notice(self, record: Record) -> None:
        """Rings if it is time to."""
        if self._due_ns <= record.time_ns <= self._until_ns:
            self._due_ns = record.time_ns + self._pause_ns
            self._ring()


def find_time_limit(plan: SessionPlan, now_ns: int) -> TimeLimit | None:
    """Returns the limit of a run that starts at `now_ns`: the user's own, or else the first to be reached."""
    if plan.settings.time_limit_s:
        duration_ns = round(plan.settings.time_limit_s * NS_PER_S)
        return TimeLimit(duration_ns, _used_of_given_limit_ns(plan), GIVEN_BY_USER)
    limits = [*_limits_of_systems(plan, now_ns), *_limits_of_wrappers(plan)]
    return min(limits, key=attrgetter("left_ns"), default=None)


def wrapper_limit_s(argv: Sequence[str]) -> float | None:
    """Returns the duration in a command line such as `timeout -k 5 10m pytest`, or None for any other."""
    if not argv or os.path.basename(argv[0]) != "timeout":
        return None
    words = iter(argv[1:])
    for word in words:
        if word in _OPTIONS_WITH_VALUES:
            next(words, None)
        elif not word.startswith("-"):
            duration = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", word)
            return float(duration[1]) * _SECONDS_BY_SUFFIX[duration[2]] if duration else None
    return None


def _used_of_given_limit_ns(plan: SessionPlan) -> int:
    """The user's limit counts from the job's start in an action or plugin, and otherwise from ci-gpu's."""
    if plan.started_by == "ci_hook":
        return _age_of_ci_job_ns(plan)
    if plan.started_by == "run" and plan.watched and plan.watched.start_ticks is not None:
        return _age_ns(plan.watched.start_ticks)
    return 0


def _limits_of_systems(plan: SessionPlan, now_ns: int) -> Iterator[TimeLimit]:
    """Yields the limit of each system that runs the job. A Slurm job inside a CI job has two."""
    for system in running_systems(plan.environ):
        allowance = system.time_allowance(reader(plan.environ))
        if allowance is None:
            allowance = system.ask_time_allowance(plan.environ)
        if allowance is None:
            continue
        if allowance.start_s is None:
            used_ns = _age_of_ci_job_ns(plan)
        else:
            used_ns = max(0, now_ns - round(allowance.start_s * NS_PER_S))
        yield TimeLimit(allowance.duration_s * NS_PER_S, used_ns, system.name)


def _limits_of_wrappers(plan: SessionPlan) -> Iterator[TimeLimit]:
    """Yields the limit of a `timeout` that is the command of `ci-gpu run`, or that runs `ci-gpu run`."""
    if plan.started_by != "run" or plan.watched is None:
        return
    if plan.command_limit_s:
        yield TimeLimit(round(plan.command_limit_s * NS_PER_S), 0, GIVEN_BY_WRAPPER)
    for caller in callers(plan.watched.pid):
        if caller.name != "timeout":
            continue
        argv = os.fsdecode(procfs.read_or_empty(caller.pid, "cmdline")).split("\0")
        if duration_s := wrapper_limit_s(argv):
            yield TimeLimit(round(duration_s * NS_PER_S), _age_ns(caller.start_ticks), GIVEN_BY_WRAPPER)


def _age_of_ci_job_ns(plan: SessionPlan) -> int:
    """Returns the age of the job's oldest process above the watched one. The job is at least that old."""
    if plan.watched is None:
        return 0
    # An allocation may be much older than a CI job that runs inside it, so its id is left out.
    own_environ = as_environ(plan.environ)
    for system in running_systems(plan.environ):
        if system.is_scheduler:
            own_environ.pop(system.process_variables[0].encode(), None)
    age_ns = 0
    for process in procfs.ancestry(plan.watched.pid):
        if process.name in JOB_PROCESS_NAMES or is_same_job(own_environ, procfs.environ(process.pid)):
            age_ns = _age_ns(process.start_ticks)
    return age_ns


def _age_ns(start_ticks: int) -> int:
    return max(0, steady_ns() - start_ticks * procfs.NS_PER_TICK)
