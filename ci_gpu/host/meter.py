"""Makes a HostSample of the job's processes, cgroups and network, each metric from the best scope it has."""

import os

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.host.cgroup_usage import CgroupUsage
from ci_gpu.host.limits import Limits
from ci_gpu.host.membership import Membership
from ci_gpu.host.network import Network
from ci_gpu.host.tree import ProcessTree, Usage
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Scope
from ci_gpu.model.units import NS_PER_S
from ci_gpu.system import procfs

_REVIEW_EVERY_NS = 10 * NS_PER_S
_FREE_MEMORY_MOVES_BYTES = 1 << 22
# These have a daemon or another machine do the work, in neither the job's cgroup nor its process tree.
_CLIENTS = frozenset(("docker", "docker-compose", "podman", "nerdctl", "kubectl", "srun", "ssh", "bazel"))


class HostMeter:
    """It reads only files that answer at once, also for a process that is stuck."""

    def __init__(self, tree: ProcessTree, membership: Membership, cgroups: Cgroups, sysroot: str) -> None:
        self.scopes: dict[str, Scope] = {}  # by metric, once it has been read
        self._tree = tree
        self._membership = membership
        self._cgroups, self._limits = CgroupUsage(cgroups, sysroot), Limits(cgroups)
        self._network = Network(membership.others)
        self._has_false_zeros = has_false_zeros()
        self._hides_processes = procfs.stat(1) is None
        self._most_cores = (os.cpu_count() or 1) * 1.25 + 0.5  # a parent's count comes in steps of 10 ms
        self._earlier_ns = self._review_ns = 0
        self._free_bytes: int | None = None
        self._free_read_at_bytes = 0

    def read(self, now_ns: int) -> HostSample | None:
        """None at first, as most metrics are differences."""
        duration_ns = now_ns - self._earlier_ns
        is_first = not self._earlier_ns
        self._earlier_ns = now_ns
        reviews = self._review(now_ns)
        usage = self._tree.take_usage()
        per_s = NS_PER_S / max(1, duration_ns)
        cores = self._cpu_cores(usage, duration_ns)
        disk_bytes = self._disk_bytes(usage)
        traffic = self._network.take_traffic(self._tree.namespaces, reviews=reviews)
        throttled = self._limits.take_throttled_percent()
        wait = self._disk_wait_percent(duration_ns, cores)
        if is_first or not self._tree.members:
            return None
        if traffic.received_bytes is not None or traffic.shared_bytes is not None:
            self.scopes["network"] = "shared" if traffic.received_bytes is None else "namespace"
        memory_bytes = self._memory_bytes(reviews)
        process = max(usage.cpu_ns_by_name, key=usage.cpu_ns_by_name.__getitem__, default=None)
        if (
            process and usage.cpu_ns_by_name[process] < (cores or 0) * duration_ns / 50
        ):  # the work was not seen
            process = None
        states = usage.loader_states
        return HostSample(
            now_ns,
            duration_ns,
            cores,
            self._limits.quota_cores,
            None if self._has_false_zeros or throttled is None else round(throttled),
            memory_bytes,
            self._limits.memory_bytes,
            self._free_bytes,
            disk_bytes and round(disk_bytes[0] * per_s),
            disk_bytes and round(disk_bytes[1] * per_s),
            wait,
            traffic.received_bytes and round(traffic.received_bytes * per_s),
            traffic.sent_bytes and round(traffic.sent_bytes * per_s),
            traffic.shared_bytes and round(traffic.shared_bytes * per_s),
            process,
            None if process is None else _cores(usage.cpu_ns_by_name[process], duration_ns),
            round(100 * states.count(b"R") / len(states)) if states else None,
            round(100 * states.count(b"D") / len(states)) if states else None,
            self._misses_work(),
        )

    def _review(self, now_ns: int) -> bool:
        membership = self._membership
        if is_due := now_ns >= self._review_ns:
            self._review_ns = now_ns + _REVIEW_EVERY_NS
            self._limits.review()
        elif not membership.has_new_others:
            return False
        if is_due or self._cgroups.own:
            self._cgroups.review(membership.others, membership.bystanders)
        membership.has_new_others = False
        membership.adopts_orphans = "cpu" in self._cgroups.own
        return True

    def _use(self, metric: str, *, is_cgroups: bool) -> None:
        version = self._cgroups.own[metric].version if is_cgroups else 0
        self.scopes[metric] = "cgroup_v2" if version == 2 else "cgroup_v1" if version else "process_tree"

    def _cpu_cores(self, usage: Usage, duration_ns: int) -> float | None:
        tree_ns = sum(usage.cpu_ns_by_name.values())
        time_ns = self._cgroups.take_cpu_ns(tree_ns)
        self._use("cpu", is_cgroups=time_ns is not None)
        cores = _cores(tree_ns if time_ns is None else time_ns, duration_ns)
        return cores if cores <= self._most_cores else None  # a hidden child's whole life has come at once

    def _memory_bytes(self, reviews: bool) -> int:
        own_bytes = self._cgroups.memory_bytes()
        self._use("memory", is_cgroups=own_bytes is not None)
        used_bytes = self._tree.memory_bytes if own_bytes is None else max(own_bytes, self._tree.shared_bytes)
        if reviews or abs(used_bytes - self._free_read_at_bytes) >= _FREE_MEMORY_MOVES_BYTES:
            self._free_bytes = self._limits.free_memory_bytes()
            self._free_read_at_bytes = used_bytes
        return used_bytes

    def _disk_bytes(self, usage: Usage) -> tuple[int, int] | None:
        """Processes count a write when it is made, and a cgroup only when it reaches the disk."""
        if self._has_false_zeros:
            return None
        if (
            usage.is_disk_known
            and not self._hides_processes
            and not self.scopes.get("disk", "").startswith("cgroup")
        ):
            self._use("disk", is_cgroups=False)
            return usage.read_bytes, usage.written_bytes
        if counted := self._cgroups.take_disk_bytes():
            self._use("disk", is_cgroups=True)
        elif "disk" not in self._cgroups.own:
            self.scopes.pop("disk", None)
        return counted

    def _disk_wait_percent(self, duration_ns: int, cores: float | None) -> int | None:
        if self._has_false_zeros:
            return None
        time_ns = self._cgroups.take_disk_wait_ns()
        self._use("disk_wait", is_cgroups=time_ns is not None)
        if time_ns is not None:
            return min(100, round(100 * time_ns / duration_ns))
        # A state is that of one moment, so it stands only for the time that was not spent on a CPU.
        return round(100 * max(0, 1 - (cores or 0))) if self._tree.blocked else 0

    def _misses_work(self) -> bool:
        is_blind = self._hides_processes and "cpu" not in self._cgroups.own
        return is_blind or not _CLIENTS.isdisjoint(self._tree.names)


def has_false_zeros() -> bool:
    """gVisor and WSL 1 give 0 for disk, throttling and OOM kills, and also for this process's page faults."""
    own = procfs.stat(os.getpid())
    return own is not None and not own.page_faults


def _cores(time_ns: int, duration_ns: int) -> float:
    """Only a true 0 stays 0."""
    return time_ns and max(0.001, round(time_ns / max(1, duration_ns), 3))
