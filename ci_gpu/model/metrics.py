"""Each metric, declared once: its name, its unit, its wire names and how it is downsampled.

A new metric is a new last field of `Reading` or `HostSample`, since a recording stores both by position.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

Status = Literal["unsupported_mig", "mig_memory_only", "unavailable_mig_memory", "lost", "denied", "error"]


class Instrument(NamedTuple):
    """The OpenTelemetry instrument as which CI_GPU_METRICS sends a metric."""

    name: str
    unit: str
    kind: Literal["gauge", "up_down_counter", "counter"] = "gauge"
    attributes: Mapping[str, str] = {}
    divisor: int = 1


class Metric(NamedTuple):
    """Declares how a metric is downsampled, sent and shown.

    One with a `label` is a gauge: its least, mean and highest value are in the reports.
    """

    unit: str
    downsample: Literal["mean", "max", "min", "last"]
    attribute: str | None = None  # on the event ci.gpu.sample or ci.gpu.host, where it is a whole number
    instrument: Instrument | None = None
    label: str | None = None
    attribute_scale: int = 1


_GPU = {"hw.type": "gpu"}
_UTILIZATION = Instrument("hw.gpu.utilization", "1", attributes={"hw.gpu.task": "general"}, divisor=100)
_USAGE = Instrument("hw.gpu.memory.usage", "By", "up_down_counter")
_LIMIT = Instrument("hw.gpu.memory.limit", "By", "up_down_counter")
_HEAT = Instrument("hw.temperature", "Cel", "gauge", _GPU)
_POWER = Instrument("hw.power", "W", "gauge", _GPU)
_ENERGY = Instrument("hw.energy", "J", "counter", _GPU)


class Reading(NamedTuple):
    """One device at one tick. A metric that was not read is None, never 0."""

    uuid: str
    utilization: Annotated[float | None, Metric("%", "mean", "gpu.utilization", _UTILIZATION)] = None
    # Without the driver's reservation.
    memory_used_bytes: Annotated[int | None, Metric("B", "max", "gpu.memory.used", _USAGE)] = None
    memory_total_bytes: Annotated[int | None, Metric("B", "last", "gpu.memory.total", _LIMIT)] = None
    temperature_c: Annotated[float | None, Metric("°C", "max", "gpu.temperature_c", _HEAT, "temperature")] = (
        None
    )
    power_w: Annotated[float | None, Metric("W", "mean", "gpu.power_mw", _POWER, "power", 1000)] = None
    memory_free_bytes: Annotated[int | None, Metric("B", "last")] = None
    # The driver's counter; a decrease means that it was reset.
    energy_j: Annotated[float | None, Metric("J", "last", instrument=_ENERGY)] = None
    clock_mhz: Annotated[int | None, Metric("MHz", "mean", label="clock")] = None
    throttle_reasons: tuple[str, ...] | None = None  # "power", "thermal", "hardware"; empty when none
    # The highest in the driver's own samples that are new.
    utilization_peak: Annotated[float | None, Metric("%", "max")] = None
    # The highest since the last tick; the sampler fills it in.
    memory_peak_bytes: Annotated[int | None, Metric("B", "max", "gpu.memory.peak")] = None
    status: Status | None = None
    # System memory that an APU has mapped.
    gtt_used_bytes: Annotated[int | None, Metric("B", "max")] = None
    gtt_total_bytes: Annotated[int | None, Metric("B", "last")] = None
    # When its utilization and memory were read, where that is not simply its sample's time.
    read_start_ns: int | None = None
    read_end_ns: int | None = None
    # From performance counters. Utilization says only that some kernel ran.
    sm_activity: Annotated[float | None, Metric("%", "mean", "gpu.sm.activity", label="SMs active")] = None
    sm_occupancy: Annotated[float | None, Metric("%", "mean", "gpu.sm.occupancy", label="SM occupancy")] = (
        None
    )
    tensor_activity: Annotated[
        float | None, Metric("%", "mean", "gpu.tensor.activity", label="tensor activity")
    ] = None
    dram_activity: Annotated[
        float | None, Metric("%", "mean", "gpu.dram.activity", label="DRAM activity")
    ] = None
    # Both ways. A link is NVLink or xGMI.
    pcie_bytes_per_s: Annotated[int | None, Metric("B/s", "mean", "gpu.pcie.bytes_per_s", label="PCIe")] = (
        None
    )
    link_bytes_per_s: Annotated[int | None, Metric("B/s", "mean", "gpu.link.bytes_per_s", label="links")] = (
        None
    )


_OTEL_UNITS = {"cores": "{cpu}", "B": "By", "B/s": "By/s", "%": "%"}
_SUFFIXES = {"cores": "_millicores", "B": "_bytes", "B/s": "_bytes_per_s", "%": "_percent"}


def _host(unit: str, downsample: Literal["mean", "max", "last"], name: str) -> Metric:
    """Declares a metric of the host. OpenTelemetry has no names for a process tree, so these are ours."""
    instrument = Instrument(f"ci.gpu.host.{name}", _OTEL_UNITS[unit])
    suffix = _SUFFIXES[unit]
    scale = 1000 if unit == "cores" else 1
    attribute = None if downsample == "last" else f"host.{name}{suffix}"  # a limit is on the job's span
    return Metric(unit, downsample, attribute, instrument, attribute_scale=scale)


class HostSample(NamedTuple):
    """The job's own use of its host, in the time that ends at `time_ns`. What was not read is None."""

    time_ns: int
    duration_ns: int
    cpu_cores: Annotated[float | None, _host("cores", "mean", "cpu.usage")] = None
    cpu_quota_cores: Annotated[float | None, _host("cores", "last", "cpu.quota")] = None
    cpu_throttled_percent: Annotated[float | None, _host("%", "mean", "cpu.throttled")] = None  # of periods
    memory_bytes: Annotated[int | None, _host("B", "max", "memory.usage")] = None  # without page cache
    memory_limit_bytes: Annotated[int | None, _host("B", "last", "memory.limit")] = None
    # Under that limit, whoever holds the rest.
    memory_free_bytes: Annotated[int | None, Metric("B", "min")] = None
    disk_read_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "disk.read")] = None
    disk_written_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "disk.written")] = None
    disk_wait_percent: Annotated[float | None, Metric("%", "mean")] = None
    network_received_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.received")] = None
    network_sent_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.sent")] = None
    # Both ways, where the job's traffic cannot be told from a neighbour's.
    shared_network_bytes_per_s: Annotated[float | None, _host("B/s", "mean", "network.shared")] = None
    process: str | None = None  # the short name under which the most CPU was used
    process_cores: Annotated[float | None, Metric("cores", "mean")] = None
    # Of the data loaders that ran: those that are on a CPU or wait for one, and those that wait for disk.
    loaders_busy_percent: Annotated[float | None, Metric("%", "mean")] = None
    loaders_blocked_percent: Annotated[float | None, Metric("%", "mean")] = None
    misses_work: bool = False  # some of the job's work may be out of sight, as behind `docker run`
    # Those that the job has loaded. They are read only after device memory has jumped.
    frameworks: tuple[str, ...] = ()

    @property
    def start_ns(self) -> int:
        """When the time that this sample covers began."""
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
    """The `Metric` in the annotation of each field that has one, by the field's name."""
    metrics = {}
    for name, annotation in kind.__annotations__.items():
        for metric in getattr(annotation, "__metadata__", ()):
            metrics[name] = metric
    return metrics


METRICS = _declared(Reading)
HOST_METRICS = _declared(HostSample)
GAUGES = {name: metric for name, metric in METRICS.items() if metric.label}
