"""The public values. They are dataclasses, so that a field can be added without breaking a caller."""

from dataclasses import dataclass


class Error(Exception):
    """A bad argument or setting, or a recording that cannot be read. The message names the cause."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device at one moment. A figure that was not read is None."""

    uuid: str
    index: int
    name: str
    vendor: str  # "simulated" for a made-up device
    utilization: float | None
    memory_used_bytes: int | None
    memory_free_bytes: int | None
    memory_total_bytes: int | None
    temperature_c: float | None
    power_w: float | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The least, the mean and the highest of one metric."""

    min: float
    mean: float
    max: float


@dataclass(frozen=True, kw_only=True)
class DeviceUsage:
    """One device through a recording. A figure that was never read is None."""

    uuid: str
    index: int
    name: str
    vendor: str
    samples: int
    coverage: float
    utilization: Stats | None
    memory_used_bytes: Stats | None
    temperature_c: Stats | None
    power_w: Stats | None
    memory_peak_bytes: int | None  # includes reads between samples
    memory_total_bytes: int | None
    owner_is_unknown: bool = False  # the host has a neighbour, and these figures may be that one's


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A named part of a recording."""

    name: str
    duration_s: float
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest on any one device
