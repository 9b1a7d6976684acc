"""Keeps the highest readings of one device during one test."""

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.list_views import ListView
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES


class Moment:
    """When a reading began, and a snapshot of all devices after it."""

    def __init__(self, time_ns: int, occupancy: Occupancy) -> None:
        self.time_ns = time_ns
        self.occupancy = occupancy


class DevicePeaks:
    """The highest readings of one device during one test.

    The device's used memory is known at every reading. Whose memory it is, only the driver's list of
    processes says, and that list can be stale. So the peaks with a fresh and a stale list are kept apart.
    """

    def __init__(
        self, view: ListView, moment: Moment, lists_from_ns: int, unexplained_before_bytes: int | None
    ) -> None:
        """Takes the test's first reading of the device. Most devices have no other, so it is not `add`ed."""
        is_list_fresh = view.fresh_until_ns >= lists_from_ns
        own_bytes = view.own_bytes if is_list_fresh else None
        self.first = moment
        self.first_view = view
        self.last_view = view
        # The highest reading of the whole device.
        self.fullest = moment
        self.fullest_bytes = view.used_bytes
        # Whether a subprocess of the test's process was on the device at that reading.
        self.shows_subprocess = view.shows_subprocess
        # The highest reading of the test's process plus its subprocesses.
        self.own = None if own_bytes is None else moment
        self.own_bytes = 0 if own_bytes is None else own_bytes
        # Whether every fresh list so far has shown what the test's processes hold.
        self.is_own_known = own_bytes is not None or not is_list_fresh
        # The device's highest usage while its process list was fresh, and while it was stale.
        self.listed_bytes = view.used_bytes if is_list_fresh else 0
        self.unlisted_bytes = 0 if is_list_fresh else view.used_bytes
        # "Unexplained" memory is in no test's process tree. It grows during a test that starts a detached
        # server.
        self._least_unexplained_bytes = unexplained_before_bytes
        self.unexplained_growth_bytes = 0
        if view.unexplained_bytes != unexplained_before_bytes:
            self._add_unexplained(view.unexplained_bytes)

    @property
    def idle_bytes(self) -> int:
        """The device's usage with no process on it."""
        return self.first_view.idle_bytes

    def add(self, view: ListView, moment: Moment, lists_from_ns: int) -> None:
        """Adds a reading. A list that was fresh only before `lists_from_ns` is stale."""
        self.last_view = view
        used_bytes = view.used_bytes
        if used_bytes >= self.fullest_bytes:  # on a tie, the later reading has the fresher process list
            self.fullest = moment
            self.fullest_bytes = used_bytes
            self.shows_subprocess = view.shows_subprocess
        if view.unexplained_bytes != self._least_unexplained_bytes:  # usually equal, which saves the call
            self._add_unexplained(view.unexplained_bytes)
        is_list_stale = view.fresh_until_ns < lists_from_ns
        if is_list_stale:
            self.unlisted_bytes = max(self.unlisted_bytes, used_bytes)
            return
        if used_bytes > self.listed_bytes:
            self.listed_bytes = used_bytes
        if view.own_bytes is None:
            self.is_own_known = False
        elif self.own is None or view.own_bytes > self.own_bytes:
            self.own = moment
            self.own_bytes = view.own_bytes

    def may_have_peaked_unlisted(self, own_bytes: int) -> bool:
        """Whether a reading with a stale process list shows extra memory that may belong to the test."""
        # One worker can allocate exactly what another frees, so lists explain nothing until they show the
        # test holding memory.
        explained_bytes = self.listed_bytes if own_bytes > self.idle_bytes else 0
        return self.unlisted_bytes > max(explained_bytes, own_bytes, self.idle_bytes) + MEMORY_NOISE_BYTES

    def _add_unexplained(self, size_bytes: int | None) -> None:
        """Records the memory that one process list attributes to neither a neighbour nor a test."""
        if size_bytes is None:
            return
        if self._least_unexplained_bytes is None or size_bytes < self._least_unexplained_bytes:
            self._least_unexplained_bytes = size_bytes
            return
        growth_bytes = size_bytes - self._least_unexplained_bytes
        if growth_bytes > max(self.idle_bytes, self.unexplained_growth_bytes):
            self.unexplained_growth_bytes = growth_bytes
            self.is_own_known = False  # this memory may be the test's, and only the device's total has it
