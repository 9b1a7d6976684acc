"""A process's cgroup, which each controller may have in another place."""

import os
from collections.abc import Iterator

from ci_gpu.system import procfs

_MOST_FOLDERS = 64
_READ_BYTES = 8192


class Cgroup:
    """One folder. A file that is read often stays open, which halves the cost and hinders nobody."""

    def __init__(self, folder: str, version: int, top: str) -> None:
        self.folder = folder
        self.version = version
        self._top = top
        self._descriptors: dict[str, int] = {}

    def read(self, file: str) -> bytes:
        """Empty if there is no such file, or the cgroup is gone."""
        try:
            if file not in self._descriptors:
                self._descriptors[file] = -1
                self._descriptors[file] = os.open(f"{self.folder}/{file}", os.O_RDONLY)
            text = part = os.pread(self._descriptors[file], _READ_BYTES, 0)
            while len(part) == _READ_BYTES:  # as on a host with a hundred disks
                part = os.pread(self._descriptors[file], _READ_BYTES, len(text))
                text += part
            return text
        except OSError:
            return b""

    def number(self, file: str, key: bytes = b"") -> int | None:
        return procfs.number(self.read(file), key)

    def lineage(self) -> Iterator["Cgroup"]:
        """Itself, and each ancestor that is mounted here."""
        yield self
        if self.folder != self._top:
            yield from Cgroup(os.path.dirname(self.folder), self.version, self._top).lineage()

    def is_the_machines(self) -> bool:
        has = os.path.exists
        return (
            has(f"{self.folder}/release_agent")
            if self.version == 1
            else not has(f"{self.folder}/cgroup.type")
        )

    def pids(self) -> set[int] | None:
        """Those of its descendants too. A process in another PID namespace is 0, or left out."""
        pids: set[int] = set()
        for count, (folder, _, _) in enumerate(os.walk(self.folder)):
            if count >= _MOST_FOLDERS:
                return None
            pids.update(map(int, (procfs.read_file(f"{folder}/cgroup.procs") or b"").split()))
        return pids or None


class Cgroups:
    """Those of one process."""

    def __init__(self, pid: int, sysroot: str) -> None:
        self._sysroot = sysroot
        self._paths: dict[str, str] = {}
        for line in os.fsdecode(procfs.read(pid, "cgroup") or b"").splitlines():
            _, controllers, path = line.split(":", 2)
            self._paths |= dict.fromkeys(controllers.split(","), path)
        mounts = os.fsdecode(procfs.read("self", "mountinfo") or b"").splitlines()
        self._mounts = [line.split(" ") for line in mounts if " - cgroup" in line]

    def find(self, controller: str) -> Cgroup | None:
        """A controller that version 1 has is in no cgroup of version 2. With "", it is version 2's."""
        version = 1 if controller and controller in self._paths else 2
        path = self._paths.get(controller if version == 1 else "", "/..")
        for fields in self._mounts:
            root = fields[3]
            mount_point = fields[4]
            kind = fields[-3]
            options = fields[-1].split(",")
            is_its_mount = kind == "cgroup2" if version == 2 else kind == "cgroup" and controller in options
            # A path with ".." lies outside this cgroup namespace.
            if (
                is_its_mount
                and ".." not in path + root
                and not (inner := os.path.relpath(path, root)).startswith("..")
            ):
                top = os.path.normpath(os.path.join(self._sysroot, mount_point.lstrip("/")))
                return Cgroup(os.path.normpath(os.path.join(top, inner)), version, top)
        return None
