"""Adds up samples of the host."""

from collections.abc import Callable, Sequence
from operator import itemgetter, mul
from typing import Any, TypedDict

from ci_gpu.analysis.figures import reaches
from ci_gpu.model.meters import known
from ci_gpu.model.metrics import HOST_METRICS, HostSample
from ci_gpu.report.coverage import is_enough

# A job is limited by its CPU quota if it uses at least this share of the quota, and is throttled in at least
# this percentage of the scheduler's periods.
_AT_QUOTA_SHARE = 0.8
_THROTTLED_PERIODS_PERCENT = 50

_PICKS: dict[str, Callable[[list[float]], float]] = {"max": max, "min": min, "last": itemgetter(-1)}


class HostFigures(TypedDict, total=False):
    """The host fields that PhaseReport and TestReport have in common."""

    cpu_cores_mean: float | None
    host_memory_peak_bytes: int | None
    host_memory_is_lower_bound: bool
    disk_bytes_per_s: int | None
    network_bytes_per_s: int | None


class HostUse:
    """The job's use of the host during one phase or test.

    Every sample is added to every running test, so the sums are plain attributes, which are faster than
    meters.
    """

    def __init__(self) -> None:
        self._sampled_ns = 0
        self._memory_peak_bytes: int | None = None
        self._memory_is_lower_bound = False
        # For each mean: the sum of the values times their durations, and the time in which it was read.
        self._cpu_sum = 0.0
        self._cpu_known_ns = 0
        self._disk_sum = 0.0
        self._disk_known_ns = 0
        self._network_sum = 0.0
        self._network_known_ns = 0

    def add(self, sample: HostSample) -> None:
        """Adds the next sample."""
        duration_ns = sample.duration_ns
        self._sampled_ns += duration_ns
        if sample.cpu_cores is not None:
            self._cpu_sum += sample.cpu_cores * duration_ns
            self._cpu_known_ns += duration_ns
        if self._memory_peak_bytes is None:
            self._memory_peak_bytes = sample.memory_bytes
        elif sample.memory_bytes is not None:
            self._memory_peak_bytes = max(sample.memory_bytes, self._memory_peak_bytes)
        self._memory_is_lower_bound |= sample.memory_is_lower_bound
        disk_bytes_per_s = sample.disk_bytes_per_s
        if disk_bytes_per_s is not None:
            self._disk_sum += disk_bytes_per_s * duration_ns
            self._disk_known_ns += duration_ns
        network_bytes_per_s = sample.network_bytes_per_s
        if network_bytes_per_s is not None:
            self._network_sum += network_bytes_per_s * duration_ns
            self._network_known_ns += duration_ns

    def figures(self) -> HostFigures:
        """The means and the peak. A mean is unknown unless it was read for most of the time."""
        disk_bytes_per_s = _mean(self._disk_sum, self._disk_known_ns, self._sampled_ns)
        network_bytes_per_s = _mean(self._network_sum, self._network_known_ns, self._sampled_ns)
        return HostFigures(
            cpu_cores_mean=_mean(self._cpu_sum, self._cpu_known_ns, self._sampled_ns),
            host_memory_peak_bytes=self._memory_peak_bytes,
            host_memory_is_lower_bound=self._memory_is_lower_bound,
            disk_bytes_per_s=None if disk_bytes_per_s is None else round(disk_bytes_per_s),
            network_bytes_per_s=None if network_bytes_per_s is None else round(network_bytes_per_s),
        )


class CpuTimes:
    """Sums CPU time by process name. Each sample contributes only its busiest process."""

    def __init__(self) -> None:
        self.ns_by_name: dict[str, float] = {}

    def add(self, sample: HostSample) -> None:
        """Adds the CPU time of a sample's busiest process."""
        if not sample.process:
            return
        cpu_ns = self.ns_by_name.get(sample.process, 0)
        if sample.process_cores is not None:
            cpu_ns += sample.process_cores * sample.duration_ns
        self.ns_by_name[sample.process] = cpu_ns

    def busiest(self, least_ns: float = 0) -> str | None:
        """The name with the most CPU time, if it has at least `least_ns`."""
        if not self.ns_by_name:
            return None
        name = max(self.ns_by_name, key=self.ns_by_name.__getitem__)
        return name if self.ns_by_name[name] >= least_ns else None

    def keep_busiest(self, count: int) -> None:
        """Keeps only the `count` names with the most CPU time."""
        self.ns_by_name = dict(sorted(self.ns_by_name.items(), key=itemgetter(1))[-count:])


def merged(samples: Sequence[HostSample]) -> HostSample:
    """Merges consecutive samples into one, combining each metric as its `downsample` field specifies."""
    if len(samples) == 1:
        return samples[0]
    columns = dict(zip(HostSample._fields, zip(*samples, strict=True), strict=True))
    durations_ns = columns["duration_ns"]
    sampled_ns = max(sum(durations_ns), 1)
    fields: dict[str, object] = {}
    for name, metric in HOST_METRICS.items():
        if metric.downsample == "mean":
            weighted_sum, known_ns = sum_over_time(columns[name], durations_ns)
            fields[name] = _mean(weighted_sum, known_ns, sampled_ns)
        elif values := known(columns[name]):
            fields[name] = _PICKS[metric.downsample](values)
    cpu_times = CpuTimes()
    for sample in samples:
        cpu_times.add(sample)
    process = cpu_times.busiest()
    fields["process"] = process
    fields["process_cores"] = cpu_times.ns_by_name[process] / sampled_ns if process else None
    fields["misses_work"] = any(columns["misses_work"])
    fields["memory_is_lower_bound"] = any(columns["memory_is_lower_bound"])
    return HostSample(samples[-1].time_ns, sampled_ns, **fields)  # type: ignore[arg-type]  # by their names


def sum_over_time(values: Sequence[Any], durations_ns: Sequence[int]) -> tuple[float, int]:
    """The sum of the known values times their durations, and the sum of those durations."""
    if None not in values:  # saves the loop
        return sum(map(mul, values, durations_ns), 0.0), sum(durations_ns)
    weighted_sum = 0.0
    known_ns = 0
    for value, duration_ns in zip(values, durations_ns, strict=True):
        if value is not None:
            weighted_sum += value * duration_ns
            known_ns += duration_ns
    return weighted_sum, known_ns


def is_at_quota(host: HostSample) -> bool:
    """Whether the job's CPU quota is known to have held it back in the sample."""
    if not host.cpu_quota_cores:
        return False
    is_throttled = reaches(host.cpu_throttled_percent, _THROTTLED_PERIODS_PERCENT)
    return is_throttled and reaches(host.cpu_cores, host.cpu_quota_cores * _AT_QUOTA_SHARE)


def _mean(weighted_sum: float, known_ns: int, sampled_ns: int) -> float | None:
    """A mean over time, or None unless the metric was read for most of the sampled time."""
    if not known_ns:
        return None
    return weighted_sum / known_ns if is_enough(known_ns, sampled_ns) else None
