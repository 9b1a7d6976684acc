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

Question = tuple[str, str, Callable[[Any], object]]  # the key, the function, and how to read its answer
_OF_LIBRARY: tuple[Question, ...] = (
    ("driver_version", "nvmlSystemGetDriverVersion", str),
    ("runtime_version", "nvmlSystemGetCudaDriverVersion", lambda cuda: f"{cuda // 1000}.{cuda % 1000 // 10}"),
)
_OF_ANY_PART: tuple[Question, ...] = (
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
_POWER_LIMITS: tuple[Question, ...] = (
    ("power_limit_w", "nvmlDeviceGetEnforcedPowerLimit", lambda limit_mw: limit_mw / 1000),
    ("default_power_limit_w", "nvmlDeviceGetPowerManagementDefaultLimit", lambda limit_mw: limit_mw / 1000),
)
_OF_WHOLE_CARD: tuple[Question, ...] = (
    ("cores", "nvmlDeviceGetNumGpuCores", int),
    ("fan_percent", "nvmlDeviceGetFanSpeed", int),
    ("display_active", "nvmlDeviceGetDisplayActive", bool),
)


def read_library_inventory(library: Handle) -> Inventory:
    """Reads the versions of the driver and of CUDA."""
    return _answers(library, _OF_LIBRARY)


def read_power_limits(card: Handle) -> Inventory:
    """Reads the power limit that is in force, and the default one."""
    return _answers(card, _POWER_LIMITS)


def read_inventory(device: Device, card: Handle) -> Iterator[Inventory]:
    """Yields a device's facts, a call at a time. A slice gets only those that also hold for a part."""
    questions = _OF_ANY_PART
    if is_whole(device):
        yield read_power_limits(card)
        questions = _OF_WHOLE_CARD + _OF_ANY_PART
    for question in questions:
        yield _answers(card, [question])
    cpu_mask = card.ask("nvmlDeviceGetCpuAffinity", _CPU_WORDS)
    yield inventory_of(cpu_affinity=_cpu_list(cpu_mask) if cpu_mask else None)


def _answers(handle: Handle, questions: Sequence[Question]) -> Inventory:
    facts = {}
    for key, function, convert in questions:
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
