"""AMD GPUs. The way in is `SOURCES` and `select`. Every source shares `discovery.py`."""

from ci_gpu.devices.amd.amd_smi import AmdSmi
from ci_gpu.devices.amd.from_sysfs import AmdSysfs
from ci_gpu.devices.amd.library import AmdsmiLibrary
from ci_gpu.devices.amd.rocm_masks import select
from ci_gpu.devices.amd.rocm_tool import RocmSmi
from ci_gpu.devices.source import Source

__all__ = ["SOURCES", "select"]

SOURCES: dict[str, type[Source]] = {
    "amdsmi": AmdsmiLibrary,
    "amd-sysfs": AmdSysfs,
    "amd-smi": AmdSmi,
    "rocm-smi": RocmSmi,
}
