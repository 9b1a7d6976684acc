"""Finds the time in which the CPU quota or the data loaders keep the devices waiting."""

from collections.abc import Callable
from operator import attrgetter

from ci_gpu.analysis.figures import reaches
from ci_gpu.analysis.host.use import is_at_quota, merged
from ci_gpu.analysis.observations import Bottleneck
from ci_gpu.model.meters import known
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import Stretch

_FED_UTILIZATION = 80  # a device this busy is not held back by the host
# A device is starved of data if its utilization is below _STARVED_UTILIZATION while the loaders are busy or
# blocked for at least _LOADERS_OCCUPIED_PERCENT of the time.
_STARVED_UTILIZATION = 50
_LOADERS_OCCUPIED_PERCENT = 70

_Judge = Callable[[HostSample, float | None], bool]
"""Says whether a window was a bottleneck, from the host's means and the busiest device's utilization."""


class _BottleneckFinder:
    """Splits time into windows of a few seconds, and sums those that `judge` finds to be a bottleneck."""

    def __init__(self, judge: _Judge, window_ns: int) -> None:
        self.found: Bottleneck | None = None
        self._judge = judge
        self._window_ns = window_ns
        self._samples: list[HostSample] = []
        self._utilizations: list[float] = []
        self._latest: Stretch | None = None  # the latest stretch of consecutive bottleneck windows

    @property
    def is_in_window(self) -> bool:
        return bool(self._samples)

    def add(self, host: HostSample, utilization: float | None) -> None:
        if self._samples and host.start_ns - self._samples[-1].time_ns > self._window_ns:
            self._begin_window()
        self._samples.append(host)
        if utilization is not None:
            self._utilizations.append(utilization)
        # Allow 10% for jitter in the ticks.
        if host.time_ns - self._samples[0].start_ns >= self._window_ns * 9 // 10:
            self._judge_window()
            self._begin_window()

    def _begin_window(self) -> None:
        self._samples = []
        self._utilizations = []

    def _judge_window(self) -> None:
        host = merged(self._samples)
        utilization = sum(self._utilizations) / len(self._utilizations) if self._utilizations else None
        if not self._judge(host, utilization):
            return
        start_ns = host.start_ns
        if self._latest and host.start_ns - self._latest.end_ns <= self._window_ns:
            start_ns = self._latest.start_ns
        self._latest = Stretch(start_ns, host.time_ns)
        window = Bottleneck(host.duration_ns, self._latest, utilization, host)
        self.found = _joined(self.found, window) if self.found else window


class Bottlenecks:
    """Detects both kinds of bottleneck. It does no work for a job with no CPU quota and no data loaders."""

    def __init__(self) -> None:
        self._quota = _BottleneckFinder(_is_held_by_quota, NS_PER_S)
        self._loaders = _BottleneckFinder(_is_starved, 5 * NS_PER_S)

    @property
    def by_quota(self) -> Bottleneck | None:
        """The time in which the CPU quota held the job back, if any."""
        return self._quota.found

    @property
    def by_loaders(self) -> Bottleneck | None:
        """The time in which the data loaders held the job back, if any."""
        return self._loaders.found

    def add(self, host: HostSample, utilization: float | None) -> None:
        """Adds a host sample, with the busiest device's utilization during that sample."""
        if host.cpu_throttled_percent or self._quota.is_in_window:
            self._quota.add(host, utilization)
        if host.loaders_busy_percent is not None:
            self._loaders.add(host, utilization)
        # No loader ran in this sample, for example because their queues were full.
        elif self._loaders.is_in_window:
            self._loaders.add(host._replace(loaders_busy_percent=0, loaders_blocked_percent=0), utilization)


def _joined(earlier: Bottleneck, later: Bottleneck) -> Bottleneck:
    duration_ns = earlier.duration_ns + later.duration_ns
    utilization = later.utilization
    if utilization is not None and earlier.utilization is not None:
        difference = utilization - earlier.utilization
        utilization = earlier.utilization + difference * later.duration_ns / duration_ns
    longest = max(earlier.longest, later.longest, key=attrgetter("duration_ns"))
    return Bottleneck(duration_ns, longest, utilization, merged([earlier.host, later.host]))


def _is_held_by_quota(host: HostSample, utilization: float | None) -> bool:
    if reaches(utilization, _FED_UTILIZATION):
        # A thread spins while it waits for a busy device, and throttling that thread is harmless.
        return False
    return is_at_quota(host)


def _is_starved(host: HostSample, utilization: float | None) -> bool:
    if not utilization:
        return False  # if the device did no work at all, the job is testing the loader itself
    occupied_percent = sum(known([host.loaders_busy_percent, host.loaders_blocked_percent]))
    return utilization < _STARVED_UTILIZATION and occupied_percent >= _LOADERS_OCCUPIED_PERCENT
