"""Notices when the kernel kills a process of the job's cgroup for lack of memory."""

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.system import procfs

_FILES = {1: "memory.oom_control", 2: "memory.events"}  # by the cgroup's version


class OomKills:
    """Tracks OOM kills in the job's cgroup. `are_counted` says whether the cgroup has such a counter."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroup = cgroups.find("memory")
        self._text = b""  # the file's latest text
        self._count: int | None = None
        self.take_new()
        self.are_counted = self._count is not None

    def take_new(self) -> int:
        """Returns how many kills have been seen since the last call."""
        if self._cgroup is None:
            return 0
        text = self._cgroup.read(_FILES[self._cgroup.version])
        if text == self._text:  # as at nearly every tick, which saves the parsing
            return 0
        self._text = text
        count = procfs.number(text, b"oom_kill ")
        if count is None:
            return 0
        earlier = self._count
        self._count = count
        return 0 if earlier is None else count - earlier
