"""Finds a process's cgroups, of version 1 or 2, and reads their files."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from ci_gpu.system import procfs

_MAX_FOLDERS = 64  # `Cgroup.pids` gives up on a cgroup subtree with more folders than this.
_READ_BYTES = 8192
_NO_DESCRIPTOR = -1


class Cgroup:
    """One cgroup's folder. A file stays open once it has been read, which halves the cost of a read."""

    def __init__(self, folder: str, version: int, mount_folder: str) -> None:
        self.folder = folder
        self.version = version
        self._mount_folder = mount_folder
        self._descriptors: dict[str, int] = {}

    def read(self, file: str) -> bytes:
        """Returns a file's text, or no bytes if there is no such file or the cgroup is gone."""
        try:
            if file not in self._descriptors:
                self._descriptors[file] = _NO_DESCRIPTOR  # so that a missing file is tried only once
                self._descriptors[file] = os.open(f"{self.folder}/{file}", os.O_RDONLY)
            part = os.pread(self._descriptors[file], _READ_BYTES, 0)
            text = part
            while len(part) == _READ_BYTES:  # A file can be this long on a host with a hundred disks.
                part = os.pread(self._descriptors[file], _READ_BYTES, len(text))
                text += part
            return text
        except OSError:
            return b""

    def number(self, file: str, key: bytes = b"") -> int | None:
        """Returns the number that follows `key` in a file, or None if there is none."""
        return procfs.number(self.read(file), key)

    def lineage(self) -> Iterator["Cgroup"]:
        """Yields this cgroup, and then each ancestor that is mounted here."""
        yield self
        if self.folder != self._mount_folder:
            parent = Cgroup(os.path.dirname(self.folder), self.version, self._mount_folder)
            yield from parent.lineage()

    def is_root(self) -> bool:
        """Whether this is the root cgroup, which counts the whole machine."""
        if self.version == 1:
            return os.path.exists(f"{self.folder}/release_agent")
        return not os.path.exists(f"{self.folder}/cgroup.type")

    def pids(self) -> set[int]:
        """Returns the pids in this cgroup and its descendants, or an empty set if they cannot be listed.

        The kernel lists a process of another PID namespace as 0, or omits it.
        """
        pids: set[int] = set()
        for count, (folder, _, _) in enumerate(os.walk(self.folder)):
            if count >= _MAX_FOLDERS:
                return set()
            if text := procfs.read_file(f"{folder}/cgroup.procs"):
                pids.update(map(int, text.split()))
        return pids


class _Mount(NamedTuple):
    """A line of /proc/self/mountinfo."""

    root: str  # the cgroup that appears at the mount point
    mount_point: str
    filesystem: str
    options: list[str]


class Cgroups:
    """The cgroups of one process. In version 1, the process may be in a different cgroup per controller."""

    def __init__(self, pid: int, sysroot: str) -> None:
        self._sysroot = sysroot
        self._mounts = _cgroup_mounts()
        self._version_1_paths: dict[str, str] = {}  # by controller
        self._version_2_path: str | None = None
        for line in os.fsdecode(procfs.read_or_empty(pid, "cgroup")).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers:
                self._version_1_paths |= dict.fromkeys(controllers.split(","), path)
            else:
                self._version_2_path = path

    def find(self, controller: str) -> Cgroup | None:
        """Returns the process's cgroup for a controller, or None if that cgroup is not mounted here.

        A controller bound to version 1 is unavailable in version 2, so version 1 is checked first. Pass "" to
        get the version 2 cgroup.
        """
        if controller in self._version_1_paths:
            mounts = [m for m in self._mounts if m.filesystem == "cgroup" and controller in m.options]
            return self._locate(self._version_1_paths[controller], 1, mounts)
        if self._version_2_path is None:
            return None
        mounts = [mount for mount in self._mounts if mount.filesystem == "cgroup2"]
        return self._locate(self._version_2_path, 2, mounts)

    def _locate(self, path: str, version: int, mounts: list[_Mount]) -> Cgroup | None:
        """Finds a cgroup's folder under the first mount that shows it."""
        for mount in mounts:
            if ".." in path + mount.root:  # it lies outside this cgroup namespace
                continue
            inner_path = os.path.relpath(path, mount.root)
            if inner_path.startswith(".."):
                continue
            mount_folder = os.path.normpath(os.path.join(self._sysroot, mount.mount_point.lstrip("/")))
            folder = os.path.normpath(os.path.join(mount_folder, inner_path))
            return Cgroup(folder, version, mount_folder)
        return None


def _cgroup_mounts() -> list[_Mount]:
    mounts = []
    for line in os.fsdecode(procfs.read_or_empty("self", "mountinfo")).splitlines():
        if " - cgroup" in line:
            _, _, _, root, mount_point, *_, filesystem, _, options = line.split(" ")
            mounts.append(_Mount(root, mount_point, filesystem, options.split(",")))
    return mounts
