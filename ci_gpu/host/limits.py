"""Reads the CPU quota and memory limit that apply to the job, even if other processes share them."""

from ci_gpu.host.cgroup import Cgroup, Cgroups
from ci_gpu.host.cgroup_usage import memory_without_cache_bytes
from ci_gpu.model.units import KIB
from ci_gpu.system import procfs

_MEMORY_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}  # by the cgroup's version


class Limits:
    """The tightest CPU quota and memory limit among the job's cgroups and their ancestors.

    If no cgroup limits memory, the limit is the machine's total memory.
    """

    def __init__(self, cgroups: Cgroups) -> None:
        self.quota_cores: float | None = None
        self.memory_bytes: int | None = None
        cpu = cgroups.find("cpu")
        memory = cgroups.find("memory")
        self._cpu_lineage = list(cpu.lineage()) if cpu else []
        self._memory_lineage = list(memory.lineage()) if memory else []
        self._quota_cgroup: Cgroup | None = None
        self._limit_cgroup: Cgroup | None = None  # None: the machine is the limit
        self._period_counts: tuple[int, int] | None = None  # all periods, and the throttled ones

    def review(self) -> None:
        """Reads the limits again, since an operator or an autoscaler can change them."""
        self._review_cpu_quota()
        self._review_memory_limit()

    def take_throttled_percent(self) -> float | None:
        """Returns the percentage of scheduler periods since the last call in which the job was throttled.

        It counts periods rather than time, because the kernel sums throttled time over all CPUs.
        """
        if not self._cpu_lineage:
            return None
        if self._quota_cgroup is None:
            return 0
        earlier = self._period_counts
        self._period_counts = _period_counts(self._quota_cgroup)
        if earlier is None or self._period_counts is None:
            return None
        earlier_periods, earlier_throttled = earlier
        periods, throttled = self._period_counts
        return min(100, 100 * (throttled - earlier_throttled) / max(1, periods - earlier_periods))

    def free_memory_bytes(self) -> int | None:
        """Returns the memory still available under the limit, taking every process's usage into account."""
        if self._limit_cgroup is None or self.memory_bytes is None:
            return _machine_memory_bytes(b"MemAvailable:")
        used_bytes = memory_without_cache_bytes(self._limit_cgroup)
        if used_bytes is None:
            return None
        return max(0, self.memory_bytes - used_bytes)

    def _review_cpu_quota(self) -> None:
        cgroups_by_quota = {}
        for cgroup in self._cpu_lineage:
            if cores := _quota_cores(cgroup):
                cgroups_by_quota[cores] = cgroup
        self.quota_cores = min(cgroups_by_quota, default=None)
        tightest = None if self.quota_cores is None else cgroups_by_quota[self.quota_cores]
        if tightest is not self._quota_cgroup:
            self._quota_cgroup = tightest
            self._period_counts = None

    def _review_memory_limit(self) -> None:
        cgroups_by_limit: dict[int, Cgroup | None] = {}
        for cgroup in self._memory_lineage:
            if limit_bytes := cgroup.number(_MEMORY_LIMIT_FILES[cgroup.version]):
                cgroups_by_limit[limit_bytes] = cgroup
        if total_bytes := _machine_memory_bytes(b"MemTotal:"):
            cgroups_by_limit[total_bytes] = None
        self.memory_bytes = min(cgroups_by_limit, default=None)
        self._limit_cgroup = None if self.memory_bytes is None else cgroups_by_limit[self.memory_bytes]


def _machine_memory_bytes(key: bytes) -> int | None:
    size_kib = procfs.number(procfs.read_page("/proc/meminfo"), key)
    return None if size_kib is None else size_kib * KIB


def _period_counts(cgroup: Cgroup) -> tuple[int, int] | None:
    """Returns how many scheduler periods a cgroup has had, and in how many it was throttled."""
    stat = cgroup.read("cpu.stat")
    periods = procfs.number(stat, b"nr_periods ")
    throttled = procfs.number(stat, b"nr_throttled ")
    if periods is None or throttled is None:
        return None
    return periods, throttled


def _quota_cores(cgroup: Cgroup) -> float | None:
    """Returns a cgroup's own CPU quota, or None if it has none."""
    if cgroup.version == 1:
        quota_us = cgroup.read("cpu.cfs_quota_us").strip()
        period_us = cgroup.read("cpu.cfs_period_us").strip()
    else:
        quota_us, _, period_us = cgroup.read("cpu.max").strip().partition(b" ")
    if quota_us.isdigit() and period_us.isdigit():  # no quota is "max" or -1
        return int(quota_us) / int(period_us)
    return None
