"""Intel GPUs. The way in is `SOURCES` and `select`."""

from ci_gpu.devices.intel.tiles import select
from ci_gpu.devices.intel.xpu_smi import XpuSmi
from ci_gpu.devices.source import Source

__all__ = ["SOURCES", "select"]

SOURCES: dict[str, type[Source]] = {"xpu-smi": XpuSmi}
