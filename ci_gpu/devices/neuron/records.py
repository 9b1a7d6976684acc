"""Parses a line of `neuron-monitor`. Only figures are kept, never the instance, image or subnet ids."""

from typing import Any, NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import dig, read_json
from ci_gpu.devices.common.rows import UnknownLayout

_MIN_PERIOD_S = 0.05  # loads over a shorter period are ignored; the first record spans under 1 ms


class NeuronRuntime(NamedTuple):
    """One process's figures, by logical core.

    The monitor also lists other processes' cores here, with the value 0. A field is None if it is unknown.
    """

    pid: int | None
    load_percent: dict[int, float] | None
    used_bytes: dict[int, int] | None

    def cores(self) -> set[int]:
        """Returns the logical cores that it has any figure for."""
        known = [figures for figures in (self.load_percent, self.used_bytes) if figures is not None]
        return {core for figures in known for core in figures}


class MonitorRecord(NamedTuple):
    """What the monitor printed for one period."""

    runtimes: list[NeuronRuntime]
    # 0 if the monitor can use no device. It then lists no runtimes, which must not be mistaken for idle
    # devices.
    device_count: int | None
    cores_per_device: int | None  # logical cores per device
    cores_per_logical: int | None  # physical cores per logical core
    total_bytes: int | None  # the memory of each device

    @property
    def has_every_load(self) -> bool:
        """Whether the load of every runtime is known."""
        return all(runtime.load_percent is not None for runtime in self.runtimes)


def parse_record(line: str) -> MonitorRecord:
    """Reads one line of JSON, and raises UnknownLayout if it is not a record."""
    document = read_json(line)
    runtimes = dig(document, "neuron_runtime_data")
    if not isinstance(runtimes, list):
        raise UnknownLayout("no list of runtimes")
    hardware = dig(document, "neuron_hardware_info")
    return MonitorRecord(
        [_runtime(runtime) for runtime in runtimes],
        0 if dig(hardware, "error") else quantities.whole(dig(hardware, "neuron_device_count")),
        quantities.whole(dig(hardware, "neuroncore_per_device_count")),
        quantities.whole(dig(hardware, "logical_neuroncore_config")),
        quantities.whole(dig(hardware, "neuron_device_memory_size")),
    )


def _runtime(runtime: object) -> NeuronRuntime:
    report = None if dig(runtime, "error") else dig(runtime, "report")
    pid = quantities.whole(dig(runtime, "pid"))
    return NeuronRuntime(pid, _loads(dig(report, "neuroncore_counters")), _sizes(dig(report, "memory_used")))


def _by_core(group: object, *keys: str) -> dict[int, Any] | None:
    """Returns the values under these keys by core, or None if the group has an error or another layout."""
    if dig(group, "error"):
        return None
    cores = dig(group, *keys)
    if not isinstance(cores, dict) or None in map(quantities.whole, cores):
        return None
    return {int(core): value for core, value in cores.items()}


def _loads(group: object) -> dict[int, float] | None:
    period_s = dig(group, "period")
    if isinstance(period_s, int | float) and period_s < _MIN_PERIOD_S:
        return None
    cores = _by_core(group, "neuroncores_in_use")
    if cores is None:
        return None
    loads = {core: dig(value, "neuroncore_utilization") for core, value in cores.items()}
    return loads if all(type(load) in (int, float) and 0 <= load <= 100 for load in loads.values()) else None


def _sizes(group: object) -> dict[int, int] | None:
    """Adds up each core's kinds of memory. Returns None if any of them is not a number."""
    cores = _by_core(group, "neuron_runtime_used_bytes", "usage_breakdown", "neuroncore_memory_usage")
    if cores is None:
        return None
    sizes = {}
    for core, by_kind in cores.items():
        if not isinstance(by_kind, dict):
            return None
        size_bytes = quantities.sum_if_all_known(map(quantities.whole, by_kind.values()))
        if size_bytes is None:
            return None
        sizes[core] = size_bytes
    return sizes
