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
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Gap, HostScopes, OomKill, Record, Sample, Scope, Task
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.declarations import Settings
from ci_gpu.system import procfs
from ci_gpu.system.clock import steady_ns

_OOM_CHECK_EVERY_NS = NS_PER_S // 2
_FAR_FUTURE_TICKS = 1 << 62


class HostSampler:
    """Takes a sample of the host whenever the devices have had a tick.

    It has no schedule of its own, which saves a wake-up and keeps its samples in step with the devices'.
    Give `notice` every record, and call `step` after each wake-up.
    """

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
        self._records_metrics = settings.host_metrics and procfs.shows_own_pid_namespace()
        self._tree = ProcessTree()
        self._membership = Membership(self._tree, watched_pid, variables)
        # These two are None while the job's container has no process yet.
        self._cgroups: Cgroups | None = None
        self._oom_kills: OomKills | None = None
        self._use_cgroups_of(watched_pid or os.getpid())
        self._frameworks = LoadedFrameworks()
        self._meter: HostMeter | None = None
        self._recorded_scopes: dict[str, Scope] = {}
        self._has_ticked = False
        # With metrics off, samples are needed only until the job's cgroup is found, to count OOM kills.
        self._needs_samples = self._records_metrics
        self._last_sample_ns = 0
        self._next_oom_check_ns = 0
        # Processes started since this time are new, so all their usage counts. None is new at first.
        self._newborn_since_ticks = _FAR_FUTURE_TICKS

    def await_container(self) -> None:
        """Suspends sampling until `follow` is called with the job's container."""
        self._needs_samples = False
        self._cgroups = None
        self._oom_kills = None

    def follow(self, container: Container) -> None:
        """Measures this container's processes from now on."""
        self._needs_samples = True
        self._membership.follow(container)

    def await_tasks_of(self, launcher_pid: int) -> None:
        """Measures a launcher's other tasks only once they have joined this sampler."""
        self._membership.launcher_pid = launcher_pid

    def notice(self, record: Record) -> None:
        """Learns from a record whether the devices have had a tick, or a task has joined."""
        if type(record) is Sample:
            self._has_ticked = True
            if self._records_metrics:
                self._frameworks.notice(record.readings)
        elif type(record) is Gap:
            self._has_ticked = True
        elif type(record) is Task and record.exit_status is None:
            self._membership.add_task(record.pid)

    def step(self, now_ns: int) -> None:
        """Records a sample if the devices have had a tick, and now and then any new OOM kills."""
        if self._has_ticked:
            self._has_ticked = False
            # Several vendors may tick in one interval, so wait most of an interval between samples.
            if self._needs_samples and now_ns - self._last_sample_ns >= self._interval_ns * 3 // 4:
                self._try_to_sample(now_ns)
        if now_ns >= self._next_oom_check_ns:
            self._record_oom_kills(now_ns)

    def finish(self, now_ns: int) -> None:
        """Records a final sample, unless the previous one is very recent, and any remaining OOM kills."""
        if self._needs_samples and now_ns - self._last_sample_ns >= self._interval_ns // 4:
            self._try_to_sample(now_ns)
        self._record_oom_kills(now_ns)

    def _try_to_sample(self, now_ns: int) -> None:
        self._last_sample_ns = now_ns
        since_ticks = self._newborn_since_ticks
        self._newborn_since_ticks = (steady_ns() - self._interval_ns) // procfs.NS_PER_TICK
        try:
            self._membership.update(since_ticks)
            if self._cgroups is None and self._tree.members:  # the container has started
                self._use_cgroups_of(next(iter(self._tree.members)))
            self._sample(now_ns)
        except (OSError, ValueError, IndexError) as error:  # a kernel whose files are unlike Linux's
            self._records_metrics = False
            self._warn(f"the host's metrics cannot be read: {type(error).__name__}: {error}")
        self._needs_samples = self._records_metrics or self._cgroups is None

    def _use_cgroups_of(self, pid: int) -> None:
        self._cgroups = Cgroups(pid, self._sysroot)
        self._oom_kills = OomKills(self._cgroups)

    def _sample(self, now_ns: int) -> None:
        if self._cgroups is None or not self._records_metrics:
            return
        if self._meter is None:
            self._meter = HostMeter(self._tree, self._membership, self._cgroups, self._sysroot)
        if sample := self._meter.read(now_ns):
            self._record(sample, self._meter.scopes)
        self._frameworks.scan(self._tree.members.values())

    def _record(self, sample: HostSample, scopes: dict[str, Scope]) -> None:
        if scopes != self._recorded_scopes:
            self._recorded_scopes = scopes.copy()
            self._emit(HostScopes(sample.time_ns, self._recorded_scopes, self._counts_oom_kills()))
        if names := self._frameworks.take_names():
            sample = sample._replace(frameworks=names)
        self._emit(sample)

    def _counts_oom_kills(self) -> bool:
        if self._oom_kills is None:
            return False
        return self._oom_kills.are_counted and not has_false_zeros()

    def _record_oom_kills(self, now_ns: int) -> None:
        if self._oom_kills is None:
            return
        self._next_oom_check_ns = now_ns + _OOM_CHECK_EVERY_NS
        for _ in range(self._oom_kills.take_new()):
            self._emit(OomKill(now_ns))
