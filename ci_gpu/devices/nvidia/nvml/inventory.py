"""What does not change during a job."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import pynvml

from ci_gpu.devices.common.quantities import inventory_of
from ci_gpu.devices.nvidia.identity import is_whole
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.model.devices import Device, Inventory

_ARCHITECTURES = dict(
    enumerate(("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada", "Hopper", "Blackwell"), 2)
) | {13: "Rubin"}
_BRANDS = dict(enumerate(("Quadro", "Tesla", "NVS", "GRID", "GeForce", "Titan"), 1)) | {
    **dict.fromkeys(range(7, 12), "NVIDIA vGPU"),
    **dict(enumerate(("Quadro RTX", "NVIDIA RTX", "NVIDIA", "GeForce RTX", "Titan RTX"), 12)),
}
_COMPUTE_MODES = dict(enumerate(("Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process")))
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
    return _answers(library, _OF_LIBRARY)


def read_power_limits(card: Handle) -> Inventory:
    return _answers(card, _POWER_LIMITS)


def read_inventory(device: Device, card: Handle) -> Iterator[Inventory]:
    if is_whole(device):
        yield read_power_limits(card)
    for question in (*(_OF_WHOLE_CARD if is_whole(device) else ()), *_OF_ANY_PART):
        yield _answers(card, [question])
    yield inventory_of(cpu_affinity=_cpu_list(card.ask("nvmlDeviceGetCpuAffinity", _CPU_WORDS) or ()))


def _answers(handle: Handle, questions: Sequence[Question]) -> Inventory:
    answers = ((key, handle.ask(function), convert) for key, function, convert in questions)
    return inventory_of(**{key: convert(answer) for key, answer, convert in answers if answer is not None})


def _cpu_list(words: Sequence[int]) -> str | None:
    cpus = [
        n * _WORD_BITS + bit for n, word in enumerate(words) for bit in range(_WORD_BITS) if word >> bit & 1
    ]
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(cpus), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or None
