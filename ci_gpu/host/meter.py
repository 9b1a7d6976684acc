"""Makes one HostSample from the job's processes, cgroups and network namespaces."""

import os

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.host.cgroup_usage import CgroupUsage
from ci_gpu.host.limits import Limits
from ci_gpu.host.membership import Membership
from ci_gpu.host.network import Network, Traffic
from ci_gpu.host.tree import ProcessTree, TreeUsage
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Scope
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.system import procfs

_REVIEW_EVERY_NS = 10 * NS_PER_S
_LEAST_MEMORY_CHANGE_BYTES = 4 * MIB  # Free memory is reread after usage changes by this much.
# The busiest process is reported only if it used at least this share of the job's CPU time.
_LEAST_NAMED_SHARE = 0.02
_CGROUP_SCOPES: dict[int, Scope] = {1: "cgroup_v1", 2: "cgroup_v2"}
# These programs hand their work to a daemon or another machine, outside the job's cgroup and process tree.
_CLIENTS = frozenset(("docker", "docker-compose", "podman", "nerdctl", "kubectl", "srun", "ssh", "bazel"))


class HostMeter:
    """Reads each metric from a cgroup that the job has to itself, or else from its process tree.

    It reads only files that never block, even for a process that is stuck.
    """

    def __init__(self, tree: ProcessTree, membership: Membership, cgroups: Cgroups, sysroot: str) -> None:
        self.scopes: dict[str, Scope] = {}  # by metric: where it was last read from
        self._tree = tree
        self._membership = membership
        self._cgroups = CgroupUsage(cgroups, sysroot)
        self._limits = Limits(cgroups)
        self._network = Network(membership.others)
        self._has_false_zeros = has_false_zeros()
        self._proc_hides_processes = procfs.stat(1) is None  # as with hidepid
        # Allow a margin above the CPU count, because reaped children's time is reported in steps of 10 ms.
        self._max_believable_cores = (os.cpu_count() or 1) * 1.25 + 0.5
        self._last_read_ns = 0
        self._next_review_ns = 0
        self._free_bytes: int | None = None
        self._used_bytes_when_free_was_read = 0
        self._plain_sample: HostSample | None = None  # the latest sample, if its tick was `_is_plain`

    def read(self, now_ns: int) -> HostSample | None:
        """Returns the job's use since the last call.

        It is None at first, since most metrics are differences, and while the job has no process.
        """
        duration_ns = now_ns - self._last_read_ns
        is_first = self._last_read_ns == 0
        self._last_read_ns = now_ns
        is_review_due = now_ns >= self._next_review_ns
        has_reviewed = is_review_due or self._membership.has_new_others
        if has_reviewed:
            self._review(now_ns, is_due=is_review_due)
        usage = self._tree.take_usage()
        traffic = self._network.take_traffic(self._tree.namespaces, reviews=has_reviewed)
        is_plain = self._is_plain(usage)
        if is_plain and self._plain_sample and not (is_review_due or usage.has_new_totals):
            return self._update_plain(self._plain_sample, now_ns, duration_ns, usage, traffic)
        sample = self._read_whole(now_ns, duration_ns, usage, traffic, has_reviewed, is_first)
        self._plain_sample = sample if is_plain else None
        return sample

    def _is_plain(self, usage: TreeUsage) -> bool:
        """Whether no cgroup has to be read, and the job has neither used the disk nor run a data loader."""
        if self._cgroups.own or self._limits.quota_cores or self._tree.blocked or usage.loader_states:
            return False
        return usage.is_disk_known and usage.read_bytes + usage.written_bytes == 0

    def _update_plain(
        self, earlier: HostSample, now_ns: int, duration_ns: int, usage: TreeUsage, traffic: Traffic
    ) -> HostSample:
        """Makes a plain tick's sample from an earlier one, which saves working out all that cannot differ."""
        cores = self._believable_cores(sum(usage.cpu_ns_by_name.values()), duration_ns)
        process, process_cores = busiest_process(usage, cores, duration_ns)
        self._note_network_scope(traffic)
        received_rate, sent_rate, shared_rate = _per_s(traffic, duration_ns) if any(traffic) else traffic
        return earlier._replace(
            time_ns=now_ns,
            duration_ns=duration_ns,
            cpu_cores=cores,
            network_received_bytes_per_s=received_rate,
            network_sent_bytes_per_s=sent_rate,
            shared_network_bytes_per_s=shared_rate,
            process=process,
            process_cores=process_cores,
        )

    def _read_whole(
        self,
        now_ns: int,
        duration_ns: int,
        usage: TreeUsage,
        traffic: Traffic,
        has_reviewed: bool,
        is_first: bool,
    ) -> HostSample | None:
        cores = self._cpu_cores(usage, duration_ns)
        disk_bytes = self._disk_bytes(usage)
        throttled_percent = self._throttled_percent()
        disk_wait_percent = self._disk_wait_percent(duration_ns, cores)
        if is_first or not self._tree.members:
            return None
        self._note_network_scope(traffic)
        memory_bytes = self._memory_bytes(has_reviewed)
        process, process_cores = busiest_process(usage, cores, duration_ns)
        read_rate, written_rate, received_rate, sent_rate, shared_rate = _per_s(
            (*disk_bytes, *traffic), duration_ns
        )
        states = usage.loader_states
        loaders_busy_percent = _percent_in_state(states, b"R") if states else None
        loaders_blocked_percent = _percent_in_state(states, b"D") if states else None
        return HostSample(  # by position, which is faster than by keyword
            now_ns,
            duration_ns,
            cores,
            self._limits.quota_cores,
            throttled_percent,
            memory_bytes,
            self._limits.memory_bytes,
            self._free_bytes,
            read_rate,
            written_rate,
            disk_wait_percent,
            received_rate,
            sent_rate,
            shared_rate,
            process,
            process_cores,
            loaders_busy_percent,
            loaders_blocked_percent,
            self._misses_work(),
            (),  # the frameworks, which the sampler adds
            self.scopes["memory"] == "process_tree",
        )

    def _review(self, now_ns: int, *, is_due: bool) -> None:
        """Rechecks which cgroups the job has to itself, periodically and whenever a neighbour appears."""
        membership = self._membership
        if is_due:
            self._next_review_ns = now_ns + _REVIEW_EVERY_NS
            self._limits.review()
        if is_due or self._cgroups.own:  # A new neighbour matters only if the job has a cgroup to itself.
            self._cgroups.review(membership.others, membership.bystanders)
        membership.has_new_others = False
        membership.own_cgroup = self._cgroups.own.get("cpu")

    def _note_scope(self, metric: str, *, is_from_cgroup: bool) -> None:
        if is_from_cgroup:
            self.scopes[metric] = _CGROUP_SCOPES[self._cgroups.own[metric].version]
        else:
            self.scopes[metric] = "process_tree"

    def _note_network_scope(self, traffic: Traffic) -> None:
        if traffic.received_bytes is not None:
            self.scopes["network"] = "namespace"
        elif traffic.shared_bytes is not None:
            self.scopes["network"] = "shared"

    def _cpu_cores(self, usage: TreeUsage, duration_ns: int) -> float | None:
        tree_ns = sum(usage.cpu_ns_by_name.values())
        cgroup_ns = self._cgroups.take_cpu_ns(tree_ns)
        self._note_scope("cpu", is_from_cgroup=cgroup_ns is not None)
        return self._believable_cores(tree_ns if cgroup_ns is None else cgroup_ns, duration_ns)

    def _believable_cores(self, cpu_ns: int, duration_ns: int) -> float | None:
        cores = _cores(cpu_ns, duration_ns)
        # An unseen child's lifetime CPU time was added all at once, so the value is meaningless.
        if cores > self._max_believable_cores:
            return None
        return cores

    def _throttled_percent(self) -> int | None:
        percent = self._limits.take_throttled_percent()
        if percent is None or self._has_false_zeros:
            return None
        return round(percent)

    def _memory_bytes(self, has_reviewed: bool) -> int:
        """Returns the job's memory, and updates the free memory if that may have changed."""
        cgroup_bytes = self._cgroups.memory_bytes()
        self._note_scope("memory", is_from_cgroup=cgroup_bytes is not None)
        if cgroup_bytes is None:
            used_bytes = self._tree.memory_bytes
        else:
            used_bytes = max(cgroup_bytes, self._tree.shared_bytes)
        change_bytes = abs(used_bytes - self._used_bytes_when_free_was_read)
        if has_reviewed or change_bytes >= _LEAST_MEMORY_CHANGE_BYTES:
            self._free_bytes = self._limits.free_memory_bytes()
            self._used_bytes_when_free_was_read = used_bytes
        return used_bytes

    def _disk_bytes(self, usage: TreeUsage) -> tuple[int, int] | tuple[None, None]:
        """Returns the bytes read and written, or (None, None) if they are unknown.

        Per-process counters are preferred: they count a write when it is made, whereas a cgroup counts it
        when it reaches the disk. After switching to the cgroup it does not switch back, or a write could
        count twice.
        """
        if self._has_false_zeros:
            return None, None
        are_processes_readable = usage.is_disk_known and not self._proc_hides_processes
        if are_processes_readable and self.scopes.get("disk") in (None, "process_tree"):
            self._note_scope("disk", is_from_cgroup=False)
            return usage.read_bytes, usage.written_bytes
        cgroup_bytes = self._cgroups.take_disk_bytes()
        if cgroup_bytes is not None:
            self._note_scope("disk", is_from_cgroup=True)
            return cgroup_bytes
        if "disk" not in self._cgroups.own:
            self.scopes.pop("disk", None)
        return None, None

    def _disk_wait_percent(self, duration_ns: int, cores: float | None) -> int | None:
        if self._has_false_zeros:
            return None
        wait_ns = self._cgroups.take_disk_wait_ns()
        self._note_scope("disk_wait", is_from_cgroup=wait_ns is not None)
        if wait_ns is not None:
            return min(100, round(100 * wait_ns / duration_ns))
        return blocked_percent(cores) if self._tree.blocked else 0

    def _misses_work(self) -> bool:
        """Whether some of the job's work may be missing from the measurements."""
        if self._proc_hides_processes and "cpu" not in self._cgroups.own:
            return True
        return not _CLIENTS.isdisjoint(self._tree.names)


def has_false_zeros() -> bool:
    """Whether the kernel always reports 0 for disk use, throttling and OOM kills, as gVisor and WSL 1 do.

    Such kernels are recognized by reporting 0 page faults for this process, which is impossible.
    """
    own = procfs.stat(os.getpid())
    return own is not None and own.page_faults == 0


def blocked_percent(cores: float | None) -> int | None:
    """Estimates the percentage of time that the job waited for disk, given that a process is blocked now.

    The blocked state is a single observation, so it is applied only to the time not spent on a CPU.
    """
    if cores is None:
        return None
    return round(100 * max(0, 1 - cores))


def busiest_process(
    usage: TreeUsage, job_cores: float | None, duration_ns: int
) -> tuple[str, float] | tuple[None, None]:
    """Returns the process name that used the most CPU time and its cores, or (None, None) if unknown."""
    if job_cores is None or not usage.cpu_ns_by_name:
        return None, None
    name = max(usage.cpu_ns_by_name, key=usage.cpu_ns_by_name.__getitem__)
    time_ns = usage.cpu_ns_by_name[name]
    if time_ns < _LEAST_NAMED_SHARE * job_cores * duration_ns:
        return None, None
    return name, _cores(time_ns, duration_ns)


def _cores(time_ns: int, duration_ns: int) -> float:
    """Converts CPU time to cores, with three decimals. A nonzero time never rounds to 0."""
    if time_ns == 0:
        return 0
    millicores = round(1000 * time_ns / max(1, duration_ns))  # `round(cores, 3)` would go through text
    return max(1, millicores) / 1000


def _per_s(sizes_bytes: tuple[int | None, ...], duration_ns: int) -> list[int | None]:
    """Converts sizes to rates. An unknown size gives an unknown rate."""
    scale = NS_PER_S / max(1, duration_ns)
    return [None if size_bytes is None else round(size_bytes * scale) for size_bytes in sizes_bytes]


def _percent_in_state(states: list[bytes], state: bytes) -> int:
    return round(100 * states.count(state) / len(states))
