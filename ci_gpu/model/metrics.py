"""Declares each metric: its name, its unit, its OpenTelemetry names and how it is downsampled.

Add a new metric as the last field of `Reading` or `HostSample`, because recordings store their fields by
position.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

Status = Literal["unsupported_mig", "mig_memory_only", "unavailable_mig_memory", "lost", "denied", "error"]


class Instrument(NamedTuple):
    """The OpenTelemetry instrument that a metric is exported as when CI_GPU_METRICS is on."""

    name: str
    unit: str
    kind: Literal["gauge", "up_down_counter", "counter"] = "gauge"
    attributes: Mapping[str, str] = {}
    divisor: int = 1  # converts ci-gpu's unit to the instrument's unit


class Metric(NamedTuple):
    """Declares how a metric is downsampled, exported and shown.

    A metric that has a `label` is a gauge: reports show its minimum, mean and maximum.
    """

    unit: str
    downsample: Literal["mean", "max", "min", "last"]
    # The name of its integer attribute on the ci.gpu.sample or ci.gpu.host event.
    attribute: str | None = None
    instrument: Instrument | None = None
    label: str | None = None  # the metric's name in reports
    attribute_scale: int = 1  # multiplies the value for `attribute`, such as 1000 for watts to milliwatts


_GPU = {"hw.type": "gpu"}
_UTILIZATION = Instrument("hw.gpu.utilization", "1", attributes={"hw.gpu.task": "general"}, divisor=100)
_USAGE = Instrument("hw.gpu.memory.usage", "By", "up_down_counter")
_LIMIT = Instrument("hw.gpu.memory.limit", "By", "up_down_counter")
_TEMPERATURE = Instrument("hw.temperature", "Cel", "gauge", _GPU)
_POWER = Instrument("hw.power", "W", "gauge", _GPU)
_ENERGY = Instrument("hw.energy", "J", "counter", _GPU)


class Reading(NamedTuple):
    """One device at one tick. A metric that was not read is None, never 0."""

    uuid: str
    utilization: Annotated[float | None, Metric("%", "mean", "gpu.utilization", _UTILIZATION)] = None
    # Used memory excludes the memory that the driver reserves.
    memory_used_bytes: Annotated[int | None, Metric("B", "max", "gpu.memory.used", _USAGE)] = None
    memory_total_bytes: Annotated[int | None, Metric("B", "last", "gpu.memory.total", _LIMIT)] = None
    temperature_c: Annotated[
        float | None, Metric("°C", "max", "gpu.temperature_c", _TEMPERATURE, "temperature")
    ] = None
    power_w: Annotated[float | None, Metric("W", "mean", "gpu.power_mw", _POWER, "power", 1000)] = None
    memory_free_bytes: Annotated[int | None, Metric("B", "last")] = None
    # The driver's cumulative energy counter. A decrease means that the counter was reset.
    energy_j: Annotated[float | None, Metric("J", "last", instrument=_ENERGY)] = None
    clock_mhz: Annotated[int | None, Metric("MHz", "mean", label="clock")] = None
    throttle_reasons: tuple[str, ...] | None = None  # "power", "thermal", "hardware"; empty when none
    # The highest utilization among the driver's own samples since the previous tick.
    utilization_peak: Annotated[float | None, Metric("%", "max")] = None
    # The highest used memory since the previous tick. The sampler fills it in, not the source.
    memory_peak_bytes: Annotated[int | None, Metric("B", "max", "gpu.memory.peak")] = None
    status: Status | None = None  # why some or all of the metrics are missing
    # System memory that an APU has mapped.
    gtt_used_bytes: Annotated[int | None, Metric("B", "max")] = None
    gtt_total_bytes: Annotated[int | None, Metric("B", "last")] = None
    # When utilization and memory were read. None means at the time of the enclosing `Sample`.
    read_start_ns: int | None = None
    read_end_ns: int | None = None
    # The next four come from performance counters. They show how busy the device was, whereas utilization
    # only shows that some kernel was running.
    sm_activity: Annotated[
        float | None, Metric("%", "mean", "gpu.sm.activity", label="multiprocessors active")
    ] = None
    sm_occupancy: Annotated[float | None, Metric("%", "mean", "gpu.sm.occupancy", label="SM occupancy")] = (
        None
    )
    tensor_activity: Annotated[
        float | None, Metric("%", "mean", "gpu.tensor.activity", label="tensor activity")
    ] = None
    dram_activity: Annotated[
        float | None, Metric("%", "mean", "gpu.dram.activity", label="DRAM activity")
    ] = None
    # Traffic in both directions combined. A link is NVLink or xGMI.
    pcie_bytes_per_s: Annotated[int | None, Metric("B/s", "mean", "gpu.pcie.bytes_per_s", label="PCIe")] = (
        None
    )
    link_bytes_per_s: Annotated[int | None, Metric("B/s", "mean", "gpu.link.bytes_per_s", label="links")] = (
        None
    )


_OTEL_UNITS = {"cores": "{cpu}", "B": "By", "B/s": "By/s", "%": "%"}
_SUFFIXES = {"cores": "_millicores", "B": "_bytes", "B/s": "_bytes_per_s", "%": "_percent"}


def _host(unit: str, downsample: Literal["mean", "max", "last"], name: str) -> Metric:
    """Declares a host metric.

    It is named `ci.gpu.host.*`, because OpenTelemetry defines no metrics for a process tree.
    """
    instrument = Instrument(f"ci.gpu.host.{name}", _OTEL_UNITS[unit])
    suffix = _SUFFIXES[unit]
    scale = 1000 if unit == "cores" else 1
    # Limits, which are downsampled by "last", are attributes of the job's span instead of each event.
    attribute = None if downsample == "last" else f"host.{name}{suffix}"
    return Metric(unit, downsample, attribute, instrument, attribute_scale=scale)


class HostSample(NamedTuple):
    """The job's use of its host during the interval that ends at `time_ns`.

    A metric that was not read is None.
    """

    time_ns: int
    duration_ns: int
    cpu_cores: Annotated[float | None, _host("cores", "mean", "cpu.usage")] = None
    cpu_quota_cores: Annotated[float | None, _host("cores", "last", "cpu.quota")] = None
    # The percentage of CPU quota periods in which the job was throttled.
    cpu_throttled_percent: Annotated[float | None, _host("%", "mean", "cpu.throttled")] = None
    memory_bytes: Annotated[int | None, _host("B", "max", "memory.usage")] = None  # without page cache
    memory_limit_bytes: Annotated[int | None, _host("B", "last", "memory.limit")] = None
    # The memory that is still free under the limit, counting other users of the limit as well as the job.
    memory_free_bytes: Annotated[int | None, Metric("B", "min")] = None
    disk_read_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "disk.read")] = None
    disk_written_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "disk.written")] = None
    disk_wait_percent: Annotated[float | None, Metric("%", "mean")] = None
    network_received_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.received")] = None
    network_sent_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.sent")] = None
    # Traffic in both directions, for hosts where the job's traffic cannot be separated from other jobs'
    # traffic.
    shared_network_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.shared")] = None
    process: str | None = None  # the short name of the program that used the most CPU
    # The CPU usage of `process`.
    process_cores: Annotated[float | None, Metric("cores", "mean")] = None
    # The percentage of data loader processes that are running or runnable (busy), and that are waiting for
    # the disk (blocked).
    loaders_busy_percent: Annotated[float | None, Metric("%", "mean")] = None
    loaders_blocked_percent: Annotated[float | None, Metric("%", "mean")] = None
    misses_work: bool = False  # some of the job's work may not be measured, such as under `docker run`
    # The frameworks that the job has loaded. They are looked up only after a jump in device memory.
    frameworks: tuple[str, ...] = ()
    memory_is_lower_bound: bool = False  # `memory_bytes` is a sum over processes, which misses some pages

    @property
    def start_ns(self) -> int:
        """The start of the interval that this sample covers."""
        return self.time_ns - self.duration_ns

    @property
    def disk_bytes_per_s(self) -> float | None:
        """Reads and writes together, or None unless both are known."""
        read = self.disk_read_bytes_per_s
        written = self.disk_written_bytes_per_s
        return None if read is None or written is None else read + written

    @property
    def network_bytes_per_s(self) -> float | None:
        """Traffic in both directions, or None unless both are known."""
        received = self.network_received_bytes_per_s
        sent = self.network_sent_bytes_per_s
        return None if received is None or sent is None else received + sent


def _declared(kind: type) -> dict[str, Metric]:
    """Returns the `Metric` of each field of `kind` that is annotated with one, keyed by field name."""
    metrics = {}
    for name, annotation in kind.__annotations__.items():
        for metric in getattr(annotation, "__metadata__", ()):
            metrics[name] = metric
    return metrics


METRICS = _declared(Reading)
HOST_METRICS = _declared(HostSample)
GAUGES = {name: metric for name, metric in METRICS.items() if metric.label}
