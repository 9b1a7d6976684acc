"""The job's use of its host, through one or more runs."""

from operator import attrgetter

from ci_gpu.analysis.host.bottlenecks import Bottlenecks
from ci_gpu.analysis.host.use import add_process, busiest
from ci_gpu.model.meters import Log, StatsMeter, highest, known
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import HostScopes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.coverage import is_enough
from ci_gpu.report.series import Series
from ci_gpu.report.types import HostReport

_SAMPLES_PER_CHUNK = 256
_MOST_NAMES = 1000
_RATES = [name for name in HostSample._fields if name.endswith("_bytes_per_s")]
_MOST_OF_OTHERS_SHARE = 0.5  # of the used memory, for a lack of it to be the job's


class HostTrack:
    """Times are the Report's. Where runs overlap, the time is the earlier run's."""

    def __init__(self, *, series: bool = False) -> None:
        self._series = Series() if series else None
        self._bottlenecks = Bottlenecks()
        self._samples: Log[HostSample] = Log()
        self._until_ns = self._sampled_ns = 0
        self._cpu_cores = StatsMeter()
        self._totals = dict.fromkeys((*_RATES, "cpu_throttled_percent"), (0.0, 0))  # with the known time
        self._cpu_ns_by_name: dict[str, float] = {}
        self._quota_cores: float | None = None
        self._peak_bytes: int | None = None
        self._limit_bytes: int | None = None
        self._fullest: HostSample | None = None
        self._scopes: dict[str, dict[str, None]] = {}
        self._counts_oom_kills = self._misses_work = False

    def add_scopes(self, record: HostScopes) -> None:
        self._counts_oom_kills |= record.counts_oom_kills
        for metric, scope in record.scopes.items():
            self._scopes.setdefault(metric, {})[scope] = None

    def add(self, sample: HostSample, utilization: float | None) -> None:
        if sample.time_ns <= self._until_ns:
            return
        self._until_ns = sample.time_ns
        self._bottlenecks.add(sample, utilization)
        self._samples.append(sample)
        if len(self._samples) >= _SAMPLES_PER_CHUNK:
            self._add_up()

    def report(self, oom_kills: int) -> HostReport | None:
        self._add_up()
        if not self._sampled_ns:
            return None
        totals = {
            name: total if known_ns and is_enough(known_ns, self._sampled_ns) else None
            for name, (total, known_ns) in self._totals.items()
        }
        throttled = totals.pop("cpu_throttled_percent")
        return HostReport(
            cpu_cores=self._cpu_cores.stats(),
            cpu_quota_cores=self._quota_cores,
            cpu_throttled_ns=None if throttled is None else round(throttled / 100),
            busiest_process=busiest(
                {name: ns for name, ns in self._cpu_ns_by_name.items() if ns >= NS_PER_S / 10}
            ),
            memory_peak_bytes=self._peak_bytes,
            memory_limit_bytes=self._limit_bytes,
            oom_kills=oom_kills if oom_kills or self._counts_oom_kills else None,
            **{
                name.removesuffix("_per_s"): None if total is None else round(total / NS_PER_S)
                for name, total in totals.items()
            },
            scopes={metric: ", ".join(scopes) for metric, scopes in self._scopes.items()},
            sampled_ns=self._sampled_ns,
            misses_work=self._misses_work,
            fullest=self._fullest,
            quota_bottleneck=self._bottlenecks.quota.found,
            loader_bottleneck=self._bottlenecks.loaders.found,
            series=self._series,
        )

    def _add_up(self) -> None:
        samples = self._samples
        self._samples = Log()
        if not samples:
            return
        columns = dict(zip(HostSample._fields, zip(*samples, strict=True), strict=True))
        self._sampled_ns += sum(columns["duration_ns"])
        for name, (total, known_ns) in self._totals.items():
            pairs = [
                pair
                for pair in zip(columns[name], columns["duration_ns"], strict=True)
                if pair[0] is not None
            ]
            total += sum([value * time_ns for value, time_ns in pairs])
            self._totals[name] = (total, known_ns + sum([time_ns for _, time_ns in pairs]))
        self._cpu_cores.add_weighted(columns["cpu_cores"], columns["duration_ns"])
        self._peak_bytes = highest(self._peak_bytes, *columns["memory_bytes"])
        self._quota_cores = next(reversed(known(columns["cpu_quota_cores"])), self._quota_cores)
        self._limit_bytes = next(reversed(known(columns["memory_limit_bytes"])), self._limit_bytes)
        if self._series:
            figures = {
                name: columns[name] for name in ("cpu_cores", "memory_bytes", "shared_network_bytes_per_s")
            }
            figures |= {
                name: tuple(map(attrgetter(name), samples))
                for name in ("disk_bytes_per_s", "network_bytes_per_s")
            }
            self._series.extend([sample.start_ns for sample in samples], columns["duration_ns"], figures)
        self._misses_work |= any(columns["misses_work"])
        self._fullest = min(known([self._fullest, *samples]), key=free_share)
        for sample in samples:
            add_process(self._cpu_ns_by_name, sample)
        if len(self._cpu_ns_by_name) > _MOST_NAMES:
            self._cpu_ns_by_name = dict(sorted(self._cpu_ns_by_name.items(), key=lambda pair: pair[1])[-100:])


def free_share(sample: HostSample) -> float:
    """Of the limit on memory. It is 1 unless that is known, and the job holds most of what is used."""
    free_bytes = sample.memory_free_bytes
    limit_bytes = sample.memory_limit_bytes
    if free_bytes is None or not limit_bytes:
        return 1
    is_the_jobs = (sample.memory_bytes or 0) >= (limit_bytes - free_bytes) * (1 - _MOST_OF_OTHERS_SHARE)
    return free_bytes / limit_bytes if is_the_jobs else 1
