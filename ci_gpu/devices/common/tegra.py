"""Detects whether the host is a Jetson, and finds its GPU in sysfs."""

import os
import re
from typing import NamedTuple

from ci_gpu.devices.common.sysfs import names_in, pci_vendors, read_text_or_empty

RELEASE_FILE = "etc/nv_tegra_release"
_LOAD_FILES = ("sys/devices/gpu.0/load", "sys/devices/platform/gpu.0/load")
_DEVFREQ = "sys/class/devfreq"
_GPU_DEVFREQ = r"[0-9a-f]+\.(gpu|g[a-z][0-9]+b)"  # matches 17000000.gpu or 17000000.gv11b, not video engines
_THOR_DEVFREQ = "gpu-gpc-0"
_NVIDIA_PCI_ID = "0x10de"
_DISPLAY_CLASS = "0x03"


class TegraGpu(NamedTuple):
    """The sysfs locations of a Tegra chip's integrated GPU."""

    load_file: str | None  # Thor has none
    devfreq_folder: str | None
    is_on_pci: bool


def find_tegra_gpu(sysroot: str) -> TegraGpu | None:
    """Finds the GPU of a Tegra chip. Returns None on other hosts, and on a Tegra that has no GPU."""
    if not _is_tegra(sysroot):
        return None
    devfreq = os.path.join(sysroot, _DEVFREQ)
    names = [name for name in names_in(devfreq) if name == _THOR_DEVFREQ or re.fullmatch(_GPU_DEVFREQ, name)]
    load_files = [os.path.join(sysroot, path) for path in _LOAD_FILES]
    load_files += [f"{devfreq}/{name}/device/load" for name in names]
    load_file = next(filter(os.path.exists, load_files), None)
    if names:
        return TegraGpu(load_file, f"{devfreq}/{names[0]}", is_on_pci=_THOR_DEVFREQ in names)
    if load_file:
        return TegraGpu(load_file, devfreq_folder=None, is_on_pci=False)
    return None


def _is_tegra(sysroot: str) -> bool:
    family = read_text_or_empty(os.path.join(sysroot, "sys/devices/soc0/family"))
    return family.lower().startswith("tegra") or os.path.exists(os.path.join(sysroot, RELEASE_FILE))


def is_jetson(sysroot: str) -> bool:
    """Whether a Tegra's integrated GPU is the host's only NVIDIA GPU.

    A Tegra with a discrete card does not count as a Jetson, because only NVML would list that card.
    """
    gpu = find_tegra_gpu(sysroot)
    if gpu is None:
        return False
    folders = [folder for folder, vendor_id in pci_vendors(sysroot).items() if vendor_id == _NVIDIA_PCI_ID]
    classes = [read_text_or_empty(f"{folder}/class") for folder in folders]
    gpus_on_bus = sum(pci_class.startswith(_DISPLAY_CLASS) for pci_class in classes)
    return gpus_on_bus <= (1 if gpu.is_on_pci else 0)
