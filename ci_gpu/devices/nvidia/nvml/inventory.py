"""Reads the facts about a GPU that do not change during a job."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml

from ci_gpu.devices.common.quantities import inventory_of
from ci_gpu.devices.nvidia.identity import is_whole
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.model.devices import Device, Inventory

# NVML's codes, and their names.
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "GRID",
    5: "GeForce",
    6: "Titan",
    **dict.fromkeys(range(7, 12), "NVIDIA vGPU"),
    12: "Quadro RTX",
    13: "NVIDIA RTX",
    14: "NVIDIA",
    15: "GeForce RTX",
    16: "Titan RTX",
}
_COMPUTE_MODES = {0: "Default", 1: "Exclusive_Thread", 2: "Prohibited", 3: "Exclusive_Process"}
_CPU_WORDS = 16
_WORD_BITS = 64

FactQuery = tuple[str, str, Callable[[Any], object]]  # (inventory key, NVML function, result converter)
_LIBRARY_FACTS: tuple[FactQuery, ...] = (
    ("driver_version", "nvmlSystemGetDriverVersion", str),
    ("runtime_version", "nvmlSystemGetCudaDriverVersion", lambda cuda: f"{cuda // 1000}.{cuda % 1000 // 10}"),
)
_COMMON_FACTS: tuple[FactQuery, ...] = (
    ("compute_capability", "nvmlDeviceGetCudaComputeCapability", lambda pair: f"{pair[0]}.{pair[1]}"),
    ("architecture", "nvmlDeviceGetArchitecture", _ARCHITECTURES.get),
    ("brand", "nvmlDeviceGetBrand", _BRANDS.get),
    (
        "vgpu",
        "nvmlDeviceGetVirtualizationMode",
        lambda mode: mode == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
    ),
    ("compute_mode", "nvmlDeviceGetComputeMode", _COMPUTE_MODES.get),
)
_POWER_LIMITS: tuple[FactQuery, ...] = (
    ("power_limit_w", "nvmlDeviceGetEnforcedPowerLimit", lambda limit_mw: limit_mw / 1000),
    ("default_power_limit_w", "nvmlDeviceGetPowerManagementDefaultLimit", lambda limit_mw: limit_mw / 1000),
)
_WHOLE_CARD_FACTS: tuple[FactQuery, ...] = (
    ("cores", "nvmlDeviceGetNumGpuCores", int),
    ("fan_percent", "nvmlDeviceGetFanSpeed", int),
    ("display_active", "nvmlDeviceGetDisplayActive", bool),
)


def read_library_inventory(library: Handle) -> Inventory:
    """Reads the versions of the driver and of CUDA."""
    return _read_facts(library, _LIBRARY_FACTS)


def read_power_limits(card: Handle) -> Inventory:
    """Reads the power limit that is in force, and the default one."""
    return _read_facts(card, _POWER_LIMITS)


def read_inventory(device: Device, card: Handle) -> Iterator[Inventory]:
    """Yields a device's facts, one call at a time. For a slice, whole-card facts are left out."""
    queries = _COMMON_FACTS
    if is_whole(device):
        yield read_power_limits(card)
        queries = _WHOLE_CARD_FACTS + _COMMON_FACTS
    for query in queries:
        yield _read_facts(card, [query])
    cpu_mask = card.ask("nvmlDeviceGetCpuAffinity", _CPU_WORDS)
    yield inventory_of(cpu_affinity=_cpu_list(cpu_mask) if cpu_mask else None)


def _read_facts(handle: Handle, queries: Sequence[FactQuery]) -> Inventory:
    facts = {}
    for key, function, convert in queries:
        answer = handle.ask(function)
        if answer is not None:
            facts[key] = convert(answer)
    return inventory_of(**facts)


def _cpu_list(words: Sequence[int]) -> str | None:
    """Turns a bit mask of CPUs into a list such as `0-15,32`, or None if it is empty."""
    mask = sum(word << (position * _WORD_BITS) for position, word in enumerate(words))
    if mask == 0:
        return None
    digits = f"{mask:b}"[::-1]  # so that a digit's position is its CPU's number
    ranges = []
    for run in re.finditer("1+", digits):
        first = run.start()
        last = run.end() - 1
        ranges.append(str(first) if first == last else f"{first}-{last}")
    return ",".join(ranges)
