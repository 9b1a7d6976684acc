"""Finds the time in which the CPU quota or the data loaders hold the devices back."""

from collections.abc import Callable, Sequence

from ci_gpu.analysis.host.use import merged
from ci_gpu.analysis.idle.cause import is_at_quota
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import Bottleneck, Stretch
from ci_gpu.settings import thresholds

_Judge = Callable[[HostSample, Sequence[float]], bool]


class BottleneckFinder:
    """Judges a few seconds at a time, by the host's means and the busiest device's utilization."""

    def __init__(self, judge: _Judge, length_ns: int) -> None:
        self.found: Bottleneck | None = None
        self.samples: list[HostSample] = []
        self._judge = judge
        self._length_ns = length_ns
        self._utilizations: list[float] = []
        self._latest = Stretch(0, 0)

    def add(self, host: HostSample, utilization: float | None) -> None:
        if self.samples and host.start_ns - self.samples[-1].time_ns > self._length_ns:
            self.samples = []
            self._utilizations = []
        self.samples.append(host)
        self._utilizations += [] if utilization is None else [utilization]
        if host.time_ns - self.samples[0].start_ns >= self._length_ns * 9 // 10:
            if self._judge(whole := merged(self.samples), self._utilizations):
                self._count(whole)
            self.samples = []
            self._utilizations = []

    def _count(self, host: HostSample) -> None:
        goes_on = self._latest.end_ns and host.start_ns - self._latest.end_ns <= self._length_ns
        self._latest = Stretch(self._latest.start_ns if goes_on else host.start_ns, host.time_ns)
        mean = sum(self._utilizations) / len(self._utilizations) if self._utilizations else None
        found = self.found or Bottleneck(0, self._latest, mean, host._replace(duration_ns=0))
        duration_ns = found.duration_ns + host.duration_ns
        if mean is not None and found.utilization is not None:
            mean = found.utilization + (mean - found.utilization) * host.duration_ns / duration_ns
        longest = max(found.longest, self._latest, key=lambda stretch: stretch.duration_ns)
        self.found = Bottleneck(duration_ns, longest, mean, merged([found.host, host]))


class Bottlenecks:
    """Both kinds. Most jobs have neither a quota nor loaders, and cost nothing here."""

    def __init__(self) -> None:
        self.quota = BottleneckFinder(_is_held_by_quota, NS_PER_S)
        self.loaders = BottleneckFinder(_is_starved, 5 * NS_PER_S)

    def add(self, host: HostSample, utilization: float | None) -> None:
        if host.cpu_throttled_percent or self.quota.samples:
            self.quota.add(host, utilization)
        if host.loaders_busy_percent is not None:
            self.loaders.add(host, utilization)
        elif self.loaders.samples:  # none of them ran, as when their queues are full
            self.loaders.add(host._replace(loaders_busy_percent=0, loaders_blocked_percent=0), utilization)


def _is_held_by_quota(host: HostSample, utilizations: Sequence[float]) -> bool:
    """A thread that waits for a busy device spins, and throttling that costs nothing."""
    is_fed = bool(utilizations) and sum(utilizations) >= thresholds.FED_UTILIZATION * len(utilizations)
    return is_at_quota(host) and not is_fed


def _is_starved(host: HostSample, utilizations: Sequence[float]) -> bool:
    """The device must work now and then: a loader alone is a test of the loader."""
    occupied = (host.loaders_busy_percent or 0) + (host.loaders_blocked_percent or 0)
    is_bursty = 0 < sum(utilizations) < thresholds.STARVED_UTILIZATION * len(utilizations)
    return is_bursty and occupied >= thresholds.LOADERS_BUSY_PERCENT
