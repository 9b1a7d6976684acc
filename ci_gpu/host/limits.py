"""The tightest quota of CPU and limit of memory above the job. They bind it even if it shares them."""

from ci_gpu.host.cgroup import Cgroup, Cgroups
from ci_gpu.host.cgroup_usage import memory_without_cache_bytes
from ci_gpu.model.units import KIB
from ci_gpu.system import procfs


class Limits:
    """Where no cgroup limits memory, the machine does."""

    def __init__(self, cgroups: Cgroups) -> None:
        self.quota_cores: float | None = None
        self.memory_bytes: int | None = None
        cpu = cgroups.find("cpu")
        memory = cgroups.find("memory")
        self._cpu_lineage = list(cpu.lineage()) if cpu else []
        self._memory_lineage = list(memory.lineage()) if memory else []
        self._quota_cgroup: Cgroup | None = None
        self._limit_cgroup: Cgroup | None = None
        self._periods: tuple[int, int] | None = None  # all of them, and the throttled ones

    def review(self) -> None:
        """An operator or an autoscaler can change them."""
        earlier = self._quota_cgroup
        quotas = {cores: each for each in self._cpu_lineage if (cores := _quota_cores(each))}
        self.quota_cores = min(quotas, default=None)
        self._quota_cgroup = quotas.get(self.quota_cores or 0)
        self._periods = self._periods if self._quota_cgroup is earlier else None
        limits: dict[int, Cgroup | None] = {
            size: each
            for each in self._memory_lineage
            if (size := each.number("memory.limit_in_bytes" if each.version == 1 else "memory.max"))
        }
        if total_kib := procfs.number(procfs.read_page("/proc/meminfo"), b"MemTotal:"):
            limits[total_kib * KIB] = None
        self.memory_bytes = min(limits, default=None)
        self._limit_cgroup = limits.get(self.memory_bytes or 0)

    def take_throttled_percent(self) -> float | None:
        """Of the scheduler's periods. The throttled time would be summed over CPUs."""
        if not self._cpu_lineage or not self._quota_cgroup:
            return 0 if self._cpu_lineage else None
        stat = self._quota_cgroup.read("cpu.stat")
        periods = procfs.number(stat, b"nr_periods ")
        throttled = procfs.number(stat, b"nr_throttled ")
        earlier = self._periods
        self._periods = None if periods is None or throttled is None else (periods, throttled)
        if not earlier or not self._periods:
            return None
        return min(100, 100 * (self._periods[1] - earlier[1]) / max(1, self._periods[0] - earlier[0]))

    def free_memory_bytes(self) -> int | None:
        """What is left under the limit, whoever holds the rest."""
        if not self._limit_cgroup:
            available_kib = procfs.number(procfs.read_page("/proc/meminfo"), b"MemAvailable:")
            return available_kib and available_kib * KIB
        used_bytes = memory_without_cache_bytes(self._limit_cgroup)
        return None if used_bytes is None else max(0, (self.memory_bytes or 0) - used_bytes)


def _quota_cores(cgroup: Cgroup) -> float | None:
    if cgroup.version == 1:
        words = [cgroup.read("cpu.cfs_quota_us").strip(), cgroup.read("cpu.cfs_period_us").strip()]
    else:
        words = cgroup.read("cpu.max").split()
    if len(words) != 2 or not all(map(bytes.isdigit, words)):  # as "max" and -1 are not
        return None
    return int(words[0]) / int(words[1])
