"""The job's use, from each cgroup that it has to itself. Orphans and other users count there too."""

import os
import re
from collections.abc import Callable, Iterator

from ci_gpu.host.cgroup import Cgroup, Cgroups
from ci_gpu.model.units import KIB, NS_PER_MS
from ci_gpu.system import procfs

_LEAST_UNSEEN_NS = 20 * NS_PER_MS
_CONTROLLERS = {"cpu": "cpuacct", "memory": "memory", "disk": "blkio", "disk_wait": ""}
_RECLAIMABLE = {
    1: (b"total_active_file ", b"total_inactive_file "),
    2: (b"active_file ", b"inactive_file ", b"slab_reclaimable "),
}
_DISK_FILES = {1: "blkio.throttle.io_service_bytes", 2: "io.stat"}
_DISK_WORD = re.compile(
    rb"(?P<device>\d+:\d+|\(unknown\))|\b(?:rbytes=|Read )(?P<read>\d+)|\b(?:wbytes=|Write )(?P<written>\d+)"
)


def disk_counts(text: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each count in either version's file, as a device, bytes read and bytes written.

    A count belongs to the last device before it. Lines do not matter, since some kernels end none after
    a device that has no counts: `8:0 8:16 rbytes=512 wbytes=0`.
    """
    device = b""
    for word in _DISK_WORD.finditer(text):
        if word["device"]:
            device = word["device"]
        else:
            yield device, int(word["read"] or 0), int(word["written"] or 0)


def memory_without_cache_bytes(cgroup: Cgroup) -> int | None:
    """Shared memory cannot be dropped, and is on neither list of files."""
    used_bytes = cgroup.number("memory.usage_in_bytes" if cgroup.version == 1 else "memory.current")
    stat = cgroup.read("memory.stat")
    if not used_bytes or b"inactive_file " not in stat:
        return None
    if cgroup.version == 1:  # it does not say how much of the kernel's is a cache of names and inodes
        used_bytes -= cgroup.number("memory.kmem.usage_in_bytes") or 0
    return max(0, used_bytes - sum([procfs.number(stat, key) or 0 for key in _RECLAIMABLE[cgroup.version]]))


class CgroupUsage:
    """Each figure is None unless its cgroup is the job's own. What bystanders use in there is taken off."""

    def __init__(self, cgroups: Cgroups, sysroot: str) -> None:
        self.own: dict[str, Cgroup] = {}  # by metric
        found = {metric: cgroups.find(controller) for metric, controller in _CONTROLLERS.items()}
        self._candidates = {m: each for m, each in found.items() if each and not each.is_the_machines()}
        self._sysroot = sysroot
        self._bystanders_ns: dict[int, int] = {}  # the CPU time of each
        self._bystanders_bytes = 0
        self._reaped_ns: dict[int, int] = {}  # by each bystander
        self._left_over_bytes: int | None = None  # shared memory from before the job, as in /dev/shm
        self._counts: dict[str, int] = {}
        self._is_stacked: dict[bytes, bool] = {}

    def review(self, others: Callable[[], set[int]], bystanders: set[int]) -> None:
        if not self._candidates:
            return
        foreign = others() | {0}
        by_folder = {each.folder: each for each in self._candidates.values()}
        pids = {folder: cgroup.pids() or {0} for folder, cgroup in by_folder.items()}
        self.own = {m: each for m, each in self._candidates.items() if foreign.isdisjoint(pids[each.folder])}
        self._counts = {
            key: count for key, count in self._counts.items() if key.partition(" ")[0] in self.own
        }
        inside = {metric: bystanders & pids[each.folder] for metric, each in self.own.items()}
        known_ns = self._bystanders_ns
        self._bystanders_ns = {
            pid: known_ns.get(pid) or procfs.cpu_ns(pid) or 0 for pid in inside.get("cpu", ())
        }
        if self._reaped_ns.keys() != self._bystanders_ns.keys():
            self._take_reaped_ns()
        statuses = (procfs.read_page(f"/proc/{pid}/status") for pid in inside.get("memory", ()))
        self._bystanders_bytes = sum(procfs.number(status, b"RssAnon:") or 0 for status in statuses) * KIB

    def take_cpu_ns(self, tree_ns: int = 0) -> int | None:
        """`tree_ns` is what the job's processes are known to have used."""
        if not (cgroup := self.own.get("cpu")):
            return None
        if cgroup.version == 1:
            new_ns = self._take("cpu", cgroup.number("cpuacct.usage"))
        else:
            new_ns = self._take("cpu", (cgroup.number("cpu.stat", b"usage_usec ") or 0) * 1000)
        for pid, earlier_ns in self._bystanders_ns.items():
            self._bystanders_ns[pid] = time_ns = procfs.cpu_ns(pid) or earlier_ns
            new_ns = new_ns and max(0, new_ns - time_ns + earlier_ns)
        if (
            new_ns and new_ns > tree_ns + _LEAST_UNSEEN_NS
        ):  # perhaps an ancestor's other children, too brief to see
            return max(tree_ns, new_ns - self._take_reaped_ns())
        return new_ns

    def _take_reaped_ns(self) -> int:
        earlier = self._reaped_ns
        self._reaped_ns = {pid: stat.reaped_ns for pid in self._bystanders_ns if (stat := procfs.stat(pid))}
        return sum(time_ns - earlier.get(pid, time_ns) for pid, time_ns in self._reaped_ns.items())

    def memory_bytes(self) -> int | None:
        if not (cgroup := self.own.get("memory")) or not (used_bytes := memory_without_cache_bytes(cgroup)):
            return None
        if self._left_over_bytes != 0:
            shared_bytes = (
                cgroup.number("memory.stat", b"total_shmem " if cgroup.version == 1 else b"shmem ") or 0
            )
            self._left_over_bytes = min(shared_bytes, self._left_over_bytes or shared_bytes)
        return max(0, used_bytes - self._bystanders_bytes - (self._left_over_bytes or 0))

    def take_disk_bytes(self) -> tuple[int, int] | None:
        """Read and written. Version 1 has no line for a disk unless it counts it."""
        if not (cgroup := self.own.get("disk")):
            return None
        read_bytes = written_bytes = 0
        text = cgroup.read(_DISK_FILES[cgroup.version])
        for device, more_read_bytes, more_written_bytes in disk_counts(text):
            if not self._stands_on_others(device):
                read_bytes += more_read_bytes
                written_bytes += more_written_bytes
        if not read_bytes and not written_bytes:
            return None
        read = self._take("disk read", read_bytes + 1)
        written = self._take("disk written", written_bytes + 1)
        return None if read is None or written is None else (read, written)

    def take_disk_wait_ns(self) -> int | None:
        if not (cgroup := self.own.get("disk_wait")):
            return None
        total_us = cgroup.read("io.pressure").partition(b"\n")[0].partition(b"total=")[2]
        return self._take("disk_wait", int(total_us) * 1000 + 1) if total_us else None

    def _take(self, key: str, count: int | None) -> int | None:
        """A count of 0 is one that is not kept."""
        earlier = self._counts.get(key)
        self._counts[key] = count or 0
        return count - earlier if count and earlier and count >= earlier else None

    def _stands_on_others(self, device: bytes) -> bool:
        """The traffic of LVM or RAID is counted again on the disks below."""
        if device not in self._is_stacked:
            slaves = os.path.join(self._sysroot, "sys/dev/block", os.fsdecode(device), "slaves")
            self._is_stacked[device] = os.path.isdir(slaves) and bool(os.listdir(slaves))
        return self._is_stacked[device]
