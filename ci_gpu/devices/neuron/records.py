"""Reads a line of `neuron-monitor`. Only figures are kept, and never its instance, image or subnet ids."""

from typing import Any, NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import dig, read_json
from ci_gpu.devices.common.rows import UnknownLayout

_LEAST_PERIOD_S = 0.05  # the first record spans under a millisecond


class Runtime(NamedTuple):
    """One process, by logical core. It lists others' cores too, as 0. None: the monitor could not tell."""

    pid: int | None
    load_percent: dict[int, float] | None
    used_bytes: dict[int, int] | None


class Record(NamedTuple):
    """One period."""

    runtimes: list[Runtime]
    device_count: int | None  # 0 if it can use none, when it still lists no runtime as if all were idle
    cores_per_device: int | None  # logical
    cores_per_logical: int | None
    total_bytes: int | None  # of each device


def parse_record(line: str) -> Record:
    document = read_json(line)
    runtimes = dig(document, "neuron_runtime_data")
    if not isinstance(runtimes, list):
        raise UnknownLayout("no list of runtimes")
    hardware = dig(document, "neuron_hardware_info")
    return Record(
        [_runtime(runtime) for runtime in runtimes],
        0 if dig(hardware, "error") else quantities.whole(dig(hardware, "neuron_device_count")),
        quantities.whole(dig(hardware, "neuroncore_per_device_count")),
        quantities.whole(dig(hardware, "logical_neuroncore_config")),
        quantities.whole(dig(hardware, "neuron_device_memory_size")),
    )


def _runtime(runtime: Any) -> Runtime:
    report = None if dig(runtime, "error") else dig(runtime, "report")
    pid = quantities.whole(dig(runtime, "pid"))
    return Runtime(pid, _loads(dig(report, "neuroncore_counters")), _sizes(dig(report, "memory_used")))


def _by_core(group: Any, *keys: str) -> dict[int, Any] | None:
    cores = dig(group, *keys)
    if dig(group, "error") or not isinstance(cores, dict) or None in map(quantities.whole, cores):
        return None
    return {int(core): value for core, value in cores.items()}


def _loads(group: Any) -> dict[int, float] | None:
    cores = _by_core(group, "neuroncores_in_use")
    period_s = dig(group, "period")
    if cores is None or (isinstance(period_s, int | float) and period_s < _LEAST_PERIOD_S):
        return None
    loads = {core: dig(value, "neuroncore_utilization") for core, value in cores.items()}
    return loads if all(type(load) in (int, float) and 0 <= load <= 100 for load in loads.values()) else None


def _sizes(group: Any) -> dict[int, int] | None:
    cores = _by_core(group, "neuron_runtime_used_bytes", "usage_breakdown", "neuroncore_memory_usage")
    if cores is None or not all(isinstance(kinds, dict) for kinds in cores.values()):
        return None
    return {
        core: sum(quantities.whole(size) or 0 for size in kinds.values()) for core, kinds in cores.items()
    }
