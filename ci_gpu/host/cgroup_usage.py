"""Measures the job's use of the host from the cgroups that no neighbour shares.

Unlike the process tree, a cgroup also counts the job's orphans and processes that run as other users.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from ci_gpu.host.cgroup import Cgroup, Cgroups
from ci_gpu.model.units import KIB, NS_PER_MS
from ci_gpu.system import procfs

_NS_PER_US = 1000
_LEAST_UNSEEN_NS = 20 * NS_PER_MS  # A smaller excess of cgroup CPU time over the tree's is ignored.
_HIDDEN_PID = 0  # how a cgroup lists a process of another PID namespace
_MAX_SKIPPED_REVIEWS = 5  # in a row, since a neighbour can also move to another cgroup
_CONTROLLERS = {"cpu": "cpuacct", "memory": "memory", "disk": "blkio", "disk_wait": ""}  # by metric

# By the cgroup's version.
_MEMORY_FILES = {1: "memory.usage_in_bytes", 2: "memory.current"}
_SHARED_MEMORY_KEYS = {1: b"total_shmem ", 2: b"shmem "}
_RECLAIMABLE_KEYS = {
    1: (b"total_active_file ", b"total_inactive_file "),
    2: (b"active_file ", b"inactive_file ", b"slab_reclaimable "),
}
_DISK_FILES = {1: "blkio.throttle.io_service_bytes", 2: "io.stat"}

_DISK_WORD = re.compile(
    rb"(?P<device>\d+:\d+|\(unknown\))|\b(?:rbytes=|Read )(?P<read>\d+)|\b(?:wbytes=|Write )(?P<written>\d+)"
)


def disk_counts(text: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Parses a cgroup's disk statistics, of either version, into (device, bytes read, bytes written).

    Each count belongs to the last device named before it. Line breaks are ignored, because some kernels omit
    the newline after a device that has no counts: `8:0 8:16 rbytes=512 wbytes=0`.
    """
    device = b""
    for word in _DISK_WORD.finditer(text):
        if word["device"]:
            device = word["device"]
        elif word["read"]:
            yield device, int(word["read"]), 0
        else:
            yield device, 0, int(word["written"])


def memory_without_cache_bytes(cgroup: Cgroup) -> int | None:
    """Returns a cgroup's memory usage minus reclaimable caches, or None if the cgroup does not count it.

    Shared memory is included: it cannot be reclaimed, and is on neither of the kernel's lists of file pages.
    """
    used_bytes = cgroup.number(_MEMORY_FILES[cgroup.version])
    stat = cgroup.read("memory.stat")
    if not used_bytes or b"inactive_file " not in stat:
        return None
    caches_bytes = [procfs.number(stat, key) for key in _RECLAIMABLE_KEYS[cgroup.version]]
    # Version 1 does not report dentry and inode caches separately, so treat all kernel memory as cache.
    if cgroup.version == 1:
        caches_bytes.append(cgroup.number("memory.kmem.usage_in_bytes"))
    # Skip any cache that this kernel does not list, since the total does not include it either.
    return max(0, used_bytes - sum(filter(None, caches_bytes)))


class CgroupUsage:
    """Reads the job's CPU time, memory and disk use from its cgroups.

    Each value is None if a neighbour shares the cgroup. Bystanders (the job's ancestors and ci-gpu's
    processes) may share it, and their CPU time and memory are subtracted.
    """

    def __init__(self, cgroups: Cgroups, sysroot: str) -> None:
        self.own: dict[str, Cgroup] = {}  # by metric: the cgroups that the job has to itself
        self._candidates: dict[str, Cgroup] = {}  # by metric
        for metric, controller in _CONTROLLERS.items():
            cgroup = cgroups.find(controller)
            if cgroup and not cgroup.is_root():
                self._candidates[metric] = cgroup
        self._sysroot = sysroot
        self._bystander_cpu_ns: dict[int, int] = {}  # by pid
        self._bystander_reaped_ns: dict[int, int] = {}  # by pid
        self._bystander_memory_bytes = 0
        self._least_shared_bytes: int | None = None
        self._counts: dict[tuple[str, str], int] = {}  # by metric and counter: the latest value
        self._is_stacked: dict[bytes, bool] = {}  # by disk
        self._sharer_pids: set[int] = set()  # a neighbour in each cgroup, if all of them are shared
        self._skipped_reviews = 0

    def review(self, others: Callable[[], set[int]], bystanders: set[int]) -> None:
        """Rechecks which cgroups the job has to itself. `others` returns the pids of the job's neighbours."""
        if not self._candidates or self._is_still_shared():
            return
        foreign_pids = others() | {_HIDDEN_PID}
        by_folder = {cgroup.folder: cgroup for cgroup in self._candidates.values()}
        # If a cgroup's processes cannot be listed, assume that it is shared.
        pids_by_folder = {folder: cgroup.pids() or {_HIDDEN_PID} for folder, cgroup in by_folder.items()}
        self.own = {}
        bystanders_inside = {}
        sharer_pids = set()
        for metric, cgroup in self._candidates.items():
            pids = pids_by_folder[cgroup.folder]
            if foreign_pids.isdisjoint(pids):
                self.own[metric] = cgroup
                bystanders_inside[metric] = bystanders & pids
            else:
                sharer_pids.add(min(foreign_pids & pids))  # the oldest is the likeliest to stay
        self._sharer_pids = set() if self.own or _HIDDEN_PID in sharer_pids else sharer_pids
        self._skipped_reviews = 0
        self._counts = {key: count for key, count in self._counts.items() if key[0] in self.own}
        self._track_bystander_cpu(bystanders_inside.get("cpu", ()))
        self._bystander_memory_bytes = _anonymous_memory_bytes(bystanders_inside.get("memory", ()))

    def take_cpu_ns(self, tree_ns: int = 0) -> int | None:
        """Returns the job's CPU time since the last call. `tree_ns` is the part seen in the process tree."""
        cgroup = self.own.get("cpu")
        if cgroup is None:
            return None
        cgroup_ns = self._take_growth(("cpu", "time"), _total_cpu_ns(cgroup))
        bystanders_ns = self._take_bystander_cpu_ns()
        if cgroup_ns is None:
            return None
        job_ns = max(0, cgroup_ns - bystanders_ns)
        if job_ns <= tree_ns + _LEAST_UNSEEN_NS:
            return job_ns
        # The excess may come from an ancestor's other children, which exited too soon to be seen. Subtract
        # the CPU time of the children that bystanders have reaped.
        return max(tree_ns, job_ns - self._take_bystander_reaped_ns())

    def memory_bytes(self) -> int | None:
        """Returns the job's memory now, without page cache."""
        cgroup = self.own.get("memory")
        if cgroup is None:
            return None
        used_bytes = memory_without_cache_bytes(cgroup)
        if not used_bytes:
            return None
        return max(0, used_bytes - self._bystander_memory_bytes - self._left_over_shared_bytes(cgroup))

    def take_disk_bytes(self) -> tuple[int, int] | None:
        """Returns the bytes that the job has read from disks and written to them since the last call."""
        cgroup = self.own.get("disk")
        if cgroup is None:
            return None
        total_read_bytes = 0
        total_written_bytes = 0
        for device, read_bytes, written_bytes in disk_counts(cgroup.read(_DISK_FILES[cgroup.version])):
            if not self._is_stacked_device(device):
                total_read_bytes += read_bytes
                total_written_bytes += written_bytes
        # Version 1 omits disks that it does not account for, so a total of 0 means unknown.
        if total_read_bytes + total_written_bytes == 0:
            return None
        new_read_bytes = self._take_growth(("disk", "read"), total_read_bytes)
        new_written_bytes = self._take_growth(("disk", "written"), total_written_bytes)
        if new_read_bytes is None or new_written_bytes is None:
            return None
        return new_read_bytes, new_written_bytes

    def take_disk_wait_ns(self) -> int | None:
        """Returns how long at least one of the job's processes waited for disk I/O since the last call."""
        cgroup = self.own.get("disk_wait")
        if cgroup is None:
            return None
        first_line, _, _ = cgroup.read("io.pressure").partition(b"\n")
        _, _, total_us = first_line.partition(b"total=")
        if not total_us:
            return None
        return self._take_growth(("disk_wait", "time"), int(total_us) * _NS_PER_US)

    def _is_still_shared(self) -> bool:
        """Whether the neighbours that were in the cgroups live on. That saves listing every process."""
        if not self._sharer_pids or self._skipped_reviews >= _MAX_SKIPPED_REVIEWS:
            return False
        self._skipped_reviews += 1
        return all(map(procfs.running_stat, self._sharer_pids))

    def _take_growth(self, key: tuple[str, str], count: int | None) -> int | None:
        """Returns how much a counter has grown. None unless it was read both times, and was not reset."""
        earlier = self._counts.pop(key, None)
        if count is None:
            return None
        self._counts[key] = count
        if earlier is None or count < earlier:
            return None
        return count - earlier

    def _track_bystander_cpu(self, pids: Iterable[int]) -> None:
        """Tracks the CPU time of these bystanders from now on, and forgets any others."""
        known_ns = self._bystander_cpu_ns
        self._bystander_cpu_ns = {}
        for pid in pids:
            time_ns = known_ns[pid] if pid in known_ns else procfs.cpu_ns(pid)
            if time_ns is not None:
                self._bystander_cpu_ns[pid] = time_ns
        if self._bystander_reaped_ns.keys() != self._bystander_cpu_ns.keys():
            self._take_bystander_reaped_ns()

    def _take_bystander_cpu_ns(self) -> int:
        """Returns the bystanders' own CPU time since the last call."""
        new_ns = 0
        for pid, earlier_ns in self._bystander_cpu_ns.items():
            if time_ns := procfs.cpu_ns(pid):
                self._bystander_cpu_ns[pid] = time_ns
                new_ns += time_ns - earlier_ns
        return new_ns

    def _take_bystander_reaped_ns(self) -> int:
        """Returns the CPU time of the children that bystanders have reaped since the last call."""
        earlier_ns = self._bystander_reaped_ns
        stats = filter(None, map(procfs.stat, self._bystander_cpu_ns))
        reaped_ns = {stat.pid: stat.reaped_ns for stat in stats}
        self._bystander_reaped_ns = reaped_ns
        return sum(reaped_ns[pid] - earlier_ns[pid] for pid in reaped_ns if pid in earlier_ns)

    def _left_over_shared_bytes(self, cgroup: Cgroup) -> int:
        """Estimates shared memory that predates the job, as in /dev/shm, as the lowest amount seen so far."""
        if self._least_shared_bytes == 0:  # The minimum cannot fall further, so skip the read.
            return 0
        shared_bytes = cgroup.number("memory.stat", _SHARED_MEMORY_KEYS[cgroup.version])
        if shared_bytes is None:  # This kernel does not report it, so subtract nothing.
            shared_bytes = 0
        if self._least_shared_bytes is not None:
            shared_bytes = min(shared_bytes, self._least_shared_bytes)
        self._least_shared_bytes = shared_bytes
        return shared_bytes

    def _is_stacked_device(self, device: bytes) -> bool:
        """Whether a device is stacked on other disks (LVM, RAID), which count the same traffic again."""
        if device not in self._is_stacked:
            slaves = os.path.join(self._sysroot, "sys/dev/block", os.fsdecode(device), "slaves")
            self._is_stacked[device] = os.path.isdir(slaves) and bool(os.listdir(slaves))
        return self._is_stacked[device]


def _total_cpu_ns(cgroup: Cgroup) -> int | None:
    """Returns a cgroup's total CPU time. A count of 0 means that accounting is off, and gives None."""
    if cgroup.version == 1:
        return cgroup.number("cpuacct.usage") or None
    total_us = cgroup.number("cpu.stat", b"usage_usec ")
    return total_us * _NS_PER_US if total_us else None


def _anonymous_memory_bytes(pids: Iterable[int]) -> int:
    """Sums the memory of these processes, excluding mapped files. An exited process counts as 0."""
    sizes_kib = (procfs.number(procfs.read_page(f"/proc/{pid}/status"), b"RssAnon:") for pid in pids)
    return sum(filter(None, sizes_kib)) * KIB
