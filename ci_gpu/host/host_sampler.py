"""Records the job's use of its host at each tick of its devices, and the kernel's OOM kills."""

import os
from collections.abc import Callable, Mapping

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.host.frameworks import LoadedFrameworks
from ci_gpu.host.membership import Membership
from ci_gpu.host.meter import HostMeter, has_false_zeros
from ci_gpu.host.oom_kills import OomKills
from ci_gpu.host.tree import ProcessTree
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Gap, HostScopes, OomKill, Record, Sample, Scope
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.declarations import Settings
from ci_gpu.system import procfs
from ci_gpu.system.clock import steady_ns


class HostSampler:
    """It has no schedule of its own, which saves a wake and keeps its samples in step with the devices'."""

    def __init__(
        self,
        watched_pid: int | None,
        settings: Settings,
        variables: Mapping[str, str],
        emit: Callable[[Record], None],
        warn: Warn,
    ) -> None:
        self._sysroot = settings.sysroot
        self._emit = emit
        self._warn = warn
        self._interval_ns = round(settings.interval_s * NS_PER_S)
        self._is_on = settings.host_metrics and procfs.shows_own_pid_namespace()
        self._tree = ProcessTree()
        self._membership = Membership(self._tree, watched_pid, variables)
        self._cgroups: Cgroups | None = Cgroups(watched_pid or os.getpid(), self._sysroot)
        self._oom_kills: OomKills | None = OomKills(self._cgroups)
        self._frameworks = LoadedFrameworks()
        self._meter: HostMeter | None = None
        self._scopes: dict[str, Scope] = {}
        self._has_ticked = self._awaits_container = False
        self._sampled_ns = self._next_oom_check_ns = 0
        self._since_ticks = 1 << 62

    def await_container(self) -> None:
        self._awaits_container = True
        self._cgroups = None
        self._oom_kills = None

    def follow(self, container: Container) -> None:
        self._awaits_container = False
        self._membership.follow(container)

    def notice(self, record: Record) -> None:
        if type(record) is Sample or type(record) is Gap:
            self._has_ticked = True
        if type(record) is Sample and self._is_on:
            self._frameworks.notice(record.readings)

    def step(self, now_ns: int, *, is_last: bool = False) -> None:
        has_ticked = self._has_ticked
        self._has_ticked = False
        # Several vendors tick in one interval.
        is_due = (has_ticked or is_last) and now_ns - self._sampled_ns >= self._interval_ns * (
            1 if is_last else 3
        ) // 4
        if is_due and not self._awaits_container and (self._is_on or self._cgroups is None):
            self._sampled_ns = now_ns
            try:
                self._sample(now_ns)
            except (OSError, ValueError, IndexError) as error:  # a kernel whose files are unlike Linux's
                self._is_on = False
                self._warn(f"the host's metrics cannot be read: {type(error).__name__}: {error}")
        if self._oom_kills and (is_last or now_ns >= self._next_oom_check_ns):
            self._next_oom_check_ns = now_ns + NS_PER_S // 2
            for _ in range(self._oom_kills.take_new()):
                self._emit(OomKill(now_ns))

    def _sample(self, now_ns: int) -> None:
        since_ticks = self._since_ticks
        self._since_ticks = (steady_ns() - self._interval_ns) // procfs.NS_PER_TICK
        self._membership.update(since_ticks)
        if self._cgroups is None and self._tree.members:  # the container has started
            self._cgroups = Cgroups(next(iter(self._tree.members)), self._sysroot)
            self._oom_kills = OomKills(self._cgroups)
        if not (self._is_on and self._cgroups):
            return
        meter = self._meter = self._meter or HostMeter(
            self._tree, self._membership, self._cgroups, self._sysroot
        )
        if sample := meter.read(now_ns):
            if meter.scopes != self._scopes:
                self._scopes = meter.scopes.copy()
                counts_kills = self._oom_kills and self._oom_kills.are_counted and not has_false_zeros()
                self._emit(HostScopes(now_ns, self._scopes, counts_oom_kills=bool(counts_kills)))
            if names := self._frameworks.take_names():
                sample = sample._replace(frameworks=names)
            self._emit(sample)
        self._frameworks.look(self._tree.members.values())
