"""Notices when the kernel kills a process of the job's cgroup for lack of memory."""

from ci_gpu.host.cgroup import Cgroups

_FILES = {1: "memory.oom_control", 2: "memory.events"}  # by the cgroup's version


class OomKills:
    """Tracks OOM kills in the job's cgroup. `are_counted` says whether the cgroup has such a counter."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroup = cgroups.find("memory")
        self._count = self._read_count()
        self.are_counted = self._count is not None

    def take_new(self) -> int:
        """Returns how many kills have been seen since the last call."""
        count = self._read_count()
        if count is None:
            return 0
        earlier = self._count
        self._count = count
        return 0 if earlier is None else count - earlier

    def _read_count(self) -> int | None:
        if self._cgroup is None:
            return None
        return self._cgroup.number(_FILES[self._cgroup.version], b"oom_kill ")
