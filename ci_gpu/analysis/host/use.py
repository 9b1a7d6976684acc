"""Adds up samples of the host."""

from collections.abc import Sequence
from typing import Any

from ci_gpu.model.metrics import HOST_METRICS, HostSample
from ci_gpu.report.coverage import is_enough

_PICKS: dict[str, Any] = {"max": max, "min": min, "last": lambda values: values[-1]}


class HostUse:
    """That of a phase, a test or an idle stretch. Each is given every sample, so it is kept lean."""

    def __init__(self) -> None:
        self._cpu = self._disk = self._network = 0.0  # each times its duration
        self._all_ns = self._cpu_ns = self._disk_ns = self._network_ns = self._memory_peak_bytes = 0
        self._has_memory = False

    def add(self, sample: HostSample) -> None:
        duration_ns = sample.duration_ns
        self._all_ns += duration_ns
        if sample.cpu_cores is not None:
            self._cpu += sample.cpu_cores * duration_ns
            self._cpu_ns += duration_ns
        if sample.memory_bytes is not None:
            self._memory_peak_bytes = max(sample.memory_bytes, self._memory_peak_bytes)
            self._has_memory = True
        if (rate := sample.disk_bytes_per_s) is not None:
            self._disk += rate * duration_ns
            self._disk_ns += duration_ns
        if (rate := sample.network_bytes_per_s) is not None:
            self._network += rate * duration_ns
            self._network_ns += duration_ns

    def figures(self) -> dict[str, Any]:
        """By the names of a phase's or a test's fields."""
        disk = self._mean(self._disk, self._disk_ns)
        network = self._mean(self._network, self._network_ns)
        return {
            "cpu_cores_mean": self._mean(self._cpu, self._cpu_ns),
            "host_memory_peak_bytes": self._memory_peak_bytes if self._has_memory else None,
            "disk_bytes_per_s": disk and round(disk),
            "network_bytes_per_s": network and round(network),
        }

    def _mean(self, total: float, known_ns: int) -> float | None:
        return total / known_ns if known_ns and is_enough(known_ns, self._all_ns) else None


def merged(samples: Sequence[HostSample]) -> HostSample:
    """Several as one. A mean is unknown unless most of them have it."""
    if len(samples) == 1:
        return samples[0]
    columns = dict(zip(HostSample._fields, zip(*samples, strict=True), strict=True))
    durations_ns = columns["duration_ns"]
    all_ns = sum(durations_ns) or 1
    fields = dict[str, Any]()
    for name, metric in HOST_METRICS.items():
        known = [pair for pair in zip(columns[name], durations_ns, strict=True) if pair[0] is not None]
        if known and metric.downsample != "mean":
            fields[name] = _PICKS[metric.downsample]([value for value, _ in known])
        elif is_enough(known_ns := sum([time_ns for _, time_ns in known]), all_ns):
            fields[name] = sum([value * time_ns for value, time_ns in known]) / known_ns
    cpu_ns: dict[str, float] = {}
    for sample in samples:
        add_process(cpu_ns, sample)
    fields["process"] = process = busiest(cpu_ns)
    fields["process_cores"] = cpu_ns[process] / all_ns if process else None
    return HostSample(samples[-1].time_ns, all_ns, **fields, misses_work=any(columns["misses_work"]))


def add_process(cpu_ns_by_name: dict[str, float], sample: HostSample) -> None:
    if name := sample.process:
        cpu_ns_by_name[name] = cpu_ns_by_name.get(name, 0) + (sample.process_cores or 0) * sample.duration_ns


def busiest(cpu_ns_by_name: dict[str, float]) -> str | None:
    return max(cpu_ns_by_name, key=cpu_ns_by_name.__getitem__, default=None)
