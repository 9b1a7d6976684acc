"""Accumulates the job's use of its host over one or more runs."""

from collections.abc import Sequence

from ci_gpu.analysis.host.bottlenecks import Bottlenecks
from ci_gpu.analysis.host.use import CpuTimes, sum_over_time
from ci_gpu.analysis.observations import HostObservations, TightestMemory
from ci_gpu.model.meters import StatsMeter, highest, known
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import HostScopes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.coverage import is_enough
from ci_gpu.report.series import Series
from ci_gpu.report.types import HostReport
from ci_gpu.settings.thresholds import HOST_NEAR_OOM_FREE_SHARE, JOBS_MEMORY_SHARE

_SAMPLES_PER_CHUNK = 256  # samples are aggregated in chunks of this size, for speed
_MOST_PROCESS_NAMES = 1000  # with more process names than this, the least busy are dropped
_KEPT_PROCESS_NAMES = 100  # how many names remain after that
_BUSIEST_PROCESS_LEAST_NS = NS_PER_S / 10  # a process with less CPU time is never named as the busiest

_SUMMED_METRICS = (
    "cpu_throttled_percent",
    "disk_read_bytes_per_s",
    "disk_written_bytes_per_s",
    "network_received_bytes_per_s",
    "network_sent_bytes_per_s",
    "shared_network_bytes_per_s",
)
_DRAWN_METRICS = (
    "cpu_cores",
    "memory_bytes",
    "shared_network_bytes_per_s",
    "disk_bytes_per_s",
    "network_bytes_per_s",
)


class HostTrack:
    """Aggregates the host's samples, in Report time. Where runs overlap, only the earlier run counts."""

    def __init__(self, *, series: bool = False) -> None:
        self._series = Series() if series else None
        self._bottlenecks = Bottlenecks()
        self._samples: list[HostSample] = []  # samples that have not been aggregated yet
        self._counted_until_ns = 0
        self._sampled_ns = 0
        self._cpu_cores = StatsMeter()
        self._cpu_times = CpuTimes()
        self._sums = dict.fromkeys(_SUMMED_METRICS, 0.0)  # by metric: the sum of value * duration
        self._known_ns = dict.fromkeys(_SUMMED_METRICS, 0)
        self._quota_cores: float | None = None
        self._peak_bytes: int | None = None
        self._limit_bytes: int | None = None
        self._tightest: TightestMemory | None = None
        self._scopes: dict[str, dict[str, None]] = {}  # an ordered set of scopes for each metric
        self._oom_kills_ns: list[int] = []
        self._counts_oom_kills = False
        self._misses_work = False
        self._memory_is_lower_bound = False
        self._has_unexplained_shortage = False

    def add_scopes(self, record: HostScopes) -> None:
        """Records each metric's scope, which says whose usage the metric includes."""
        self._counts_oom_kills |= record.counts_oom_kills
        self._memory_is_lower_bound |= record.scopes.get("memory") == "process_tree"
        for metric, scope in record.scopes.items():
            self._scopes.setdefault(metric, {})[scope] = None

    def add_oom_kill(self, time_ns: int) -> None:
        """Notes that the kernel killed a process for lack of memory."""
        self._counts_oom_kills = True
        self._oom_kills_ns.append(time_ns)

    def add(self, sample: HostSample, utilization: float | None) -> None:
        """Adds a host sample, with the busiest device's utilization during that sample."""
        if sample.time_ns <= self._counted_until_ns:
            return
        self._counted_until_ns = sample.time_ns
        self._bottlenecks.add(sample, utilization)
        self._samples.append(sample)
        if len(self._samples) >= _SAMPLES_PER_CHUNK:
            self._aggregate_pending()

    def report(self) -> HostReport | None:
        """The host's totals, or None if it was never sampled."""
        self._aggregate_pending()
        if not self._sampled_ns:
            return None
        return HostReport(
            cpu_cores=self._cpu_cores.stats(),
            cpu_quota_cores=self._quota_cores,
            cpu_throttled_ns=self._total("cpu_throttled_percent", divisor=100),
            busiest_process=self._cpu_times.busiest(_BUSIEST_PROCESS_LEAST_NS),
            memory_peak_bytes=self._peak_bytes,
            memory_limit_bytes=self._limit_bytes,
            oom_kills=len(self._oom_kills_ns) if self._counts_oom_kills else None,
            disk_read_bytes=self._total("disk_read_bytes_per_s"),
            disk_written_bytes=self._total("disk_written_bytes_per_s"),
            network_received_bytes=self._total("network_received_bytes_per_s"),
            network_sent_bytes=self._total("network_sent_bytes_per_s"),
            shared_network_bytes=self._total("shared_network_bytes_per_s"),
            scopes={metric: ", ".join(scopes) for metric, scopes in self._scopes.items()},
            sampled_ns=self._sampled_ns,
            misses_work=self._misses_work,
            memory_is_lower_bound=self._memory_is_lower_bound,
            has_unexplained_shortage=self._has_unexplained_shortage and not self._was_near_oom(),
            series=self._series,
        )

    def observations(self) -> HostObservations:
        """The evidence about the host."""
        self._aggregate_pending()
        return HostObservations(
            tightest_memory=self._tightest,
            quota_bottleneck=self._bottlenecks.by_quota,
            loader_bottleneck=self._bottlenecks.by_loaders,
            oom_kills_ns=tuple(self._oom_kills_ns),
        )

    def _total(self, metric: str, divisor: int = NS_PER_S) -> int | None:
        """Integrates a rate over time. None unless the rate was read for most of the time."""
        if not is_enough(self._known_ns[metric], self._sampled_ns):
            return None
        return round(self._sums[metric] / divisor)

    def _aggregate_pending(self) -> None:
        """Adds the pending samples to the totals."""
        samples = self._samples
        if not samples:
            return
        self._samples = []
        columns = dict(zip(HostSample._fields, zip(*samples, strict=True), strict=True))
        durations_ns = columns["duration_ns"]
        self._sampled_ns += sum(durations_ns)
        for metric in _SUMMED_METRICS:
            weighted_sum, known_ns = sum_over_time(columns[metric], durations_ns)
            self._sums[metric] += weighted_sum
            self._known_ns[metric] += known_ns
        self._cpu_cores.add_weighted(columns["cpu_cores"], durations_ns)
        self._peak_bytes = highest(self._peak_bytes, *columns["memory_bytes"])
        if quotas_cores := known(columns["cpu_quota_cores"]):
            self._quota_cores = quotas_cores[-1]
        if limits_bytes := known(columns["memory_limit_bytes"]):
            self._limit_bytes = limits_bytes[-1]
        self._misses_work |= any(columns["misses_work"])
        self._memory_is_lower_bound |= any(columns["memory_is_lower_bound"])
        for sample in samples:
            self._cpu_times.add(sample)
            self._note_if_tightest(sample)
        if len(self._cpu_times.ns_by_name) > _MOST_PROCESS_NAMES:
            self._cpu_times.keep_busiest(_KEPT_PROCESS_NAMES)
        if self._series:
            _extend_series(self._series, samples, durations_ns)

    def _note_if_tightest(self, sample: HostSample) -> None:
        free_bytes = sample.memory_free_bytes
        limit_bytes = sample.memory_limit_bytes
        if free_bytes is None or not limit_bytes:
            return
        if self._tightest and free_bytes / limit_bytes >= self._tightest.free_share:
            return
        held_bytes = sample.memory_bytes
        if held_bytes is not None and held_bytes >= (limit_bytes - free_bytes) * JOBS_MEMORY_SHARE:
            self._tightest = TightestMemory(sample.time_ns, held_bytes, free_bytes, limit_bytes)
        elif sample.memory_is_lower_bound and free_bytes <= limit_bytes * HOST_NEAR_OOM_FREE_SHARE:
            self._has_unexplained_shortage = True

    def _was_near_oom(self) -> bool:
        return self._tightest is not None and self._tightest.free_share <= HOST_NEAR_OOM_FREE_SHARE


def _extend_series(series: Series, samples: Sequence[HostSample], durations_ns: Sequence[int]) -> None:
    figures = {metric: [getattr(sample, metric) for sample in samples] for metric in _DRAWN_METRICS}
    series.extend([sample.start_ns for sample in samples], durations_ns, figures)
