"""NVIDIA GPUs and MIG slices.

The way in is `SOURCES` and `select`. Each source has a folder: `nvml/`, `smi/` and `jetson/`. The files here
are what they share.
"""

from collections.abc import Callable

from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.jetson.sources import JetsonNvml, JetsonSysfs
from ci_gpu.devices.nvidia.nvml.source import NvmlSource
from ci_gpu.devices.nvidia.selection import select
from ci_gpu.devices.source import Source

__all__ = ["SOURCES", "select"]


def _smi_source(host: Host) -> Source:
    """Creates the nvidia-smi source. It is imported lazily, as most hosts never need it."""
    from ci_gpu.devices.nvidia.smi.source import SmiSource

    return SmiSource(host)


SOURCES: dict[str, Callable[[Host], Source]] = {
    "jetson-nvml": JetsonNvml,
    "jetson-sysfs": JetsonSysfs,
    "nvml": NvmlSource,
    "nvidia-smi": _smi_source,
}
