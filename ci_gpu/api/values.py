"""The API's public types. They are dataclasses, so that adding a field does not break callers."""

from dataclasses import dataclass


class Error(Exception):
    """A bad argument or setting, or a recording that cannot be read. The message names the cause."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device at one moment. A figure that was not read is None."""

    uuid: str
    index: int
    name: str
    vendor: str  # "simulated" for a simulated device
    utilization: float | None  # in percent
    memory_used_bytes: int | None
    memory_free_bytes: int | None
    memory_total_bytes: int | None
    temperature_c: float | None
    power_w: float | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The minimum, mean and maximum of one metric."""

    min: float
    mean: float
    max: float


@dataclass(frozen=True, kw_only=True)
class DeviceUsage:
    """One device's usage over a whole recording. A figure that was never read is None."""

    uuid: str
    index: int
    name: str
    vendor: str
    samples: int  # the number of samples taken
    coverage: float  # the fraction of ticks that produced a sample, from 0 to 1
    utilization: Stats | None
    memory_used_bytes: Stats | None
    temperature_c: Stats | None
    power_w: Stats | None
    memory_peak_bytes: int | None  # includes reads between samples
    memory_total_bytes: int | None
    owner_is_unknown: bool = False  # the host is shared, and these figures may belong to another job


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A named part of a recording."""

    name: str
    duration_s: float
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest on any one device
