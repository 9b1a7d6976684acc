"""Notices when the kernel kills a process of the job's cgroup for lack of memory."""

from ci_gpu.host.cgroup import Cgroups

_FILES = {1: "memory.oom_control", 2: "memory.events"}


class OomKills:
    """Where the count cannot be read, there never is a new one."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroup = cgroups.find("memory")
        self._count = self._read()
        self.are_counted = self._count is not None

    def take_new(self) -> int:
        earlier = self._count
        count = self._read()
        self._count = earlier if count is None else count
        return 0 if earlier is None or count is None else count - earlier

    def _read(self) -> int | None:
        return self._cgroup.number(_FILES[self._cgroup.version], b"oom_kill ") if self._cgroup else None
