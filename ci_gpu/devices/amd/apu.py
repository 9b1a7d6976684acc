"""An APU's memory: a carve-out that the driver calls VRAM, and the system memory that it maps, GTT."""

import os

from ci_gpu.devices.amd.inventory import gfx_target, hwmon_folder, pci_device_id
from ci_gpu.devices.amd.topology import Gpu
from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import MIB

_APU_TARGETS = (
    *("gfx700", "gfx703", "gfx705", "gfx801", "gfx810", "gfx902", "gfx909", "gfx90c"),
    *("gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115"),  # the last is a family
)
_FILES_OF_A_CARD = ("mem_busy_percent", "mem_info_vram_vendor", "pcie_bw", "pcie_replay_count")
_SENSORS_OF_A_CARD = ("fan1_input", "pwm1", "temp2_input", "temp3_input")
_USUAL_CARVE_OUT_BYTES = 512 * MIB
_MI300A_DEVICE_ID = 0x74A0


def has_no_carve_out(gpu: Gpu, listed_name: str | None) -> bool:
    """Whether this is an APU that has only GTT, as an MI300A does.

    Its gfx target and its sensors are those of an MI300X, which is a card.
    """
    if pci_device_id(gpu) == _MI300A_DEVICE_ID:
        return True
    if listed_name and "MI300A" in listed_name.upper():
        return True
    return gpu.folder is not None and sysfs.read_int(f"{gpu.folder}/mem_info_vram_total") == 0


def is_apu(gpu: Gpu, listed_name: str | None, listed_target: str | None) -> bool:
    """The surest sign comes first. Sizes prove little: a carve-out can be larger than any card's memory."""
    if has_no_carve_out(gpu, listed_name):
        return True
    hwmon = hwmon_folder(gpu)
    if hwmon and sysfs.read_text(f"{hwmon}/in1_label") == "vddnb":  # the voltage of the north bridge
        return True
    if target := gfx_target(gpu) or listed_target:
        return target.startswith(_APU_TARGETS)
    if _existing(gpu.folder, *_FILES_OF_A_CARD) or _existing(hwmon, *_SENSORS_OF_A_CARD):
        return False
    vram_bytes = sysfs.read_int(f"{gpu.folder}/mem_info_vram_total") if gpu.folder else None
    is_small = vram_bytes is not None and vram_bytes <= _USUAL_CARVE_OUT_BYTES
    return is_small or _existing(hwmon, "power1_average", "power1_input") == 2


def _existing(folder: str | None, *names: str) -> int:
    return sum(os.path.exists(f"{folder}/{name}") for name in names) if folder else 0


def with_both_pools(reading: Reading, gpu: Gpu, host: Host) -> Reading:
    """`reading` has the carve-out alone, which is no figure for the device: without GTT there is none."""
    vram_used = reading.memory_used_bytes
    vram_total = reading.memory_total_bytes
    gtt_used = reading.gtt_used_bytes
    gtt_total = reading.gtt_total_bytes
    if gpu.folder:
        # A library or tool may give GTT's figures as VRAM's, so the kernel's word comes first.
        vram_total = _size_bytes(gpu, "vram_total", vram_total)
        if vram_used is not None and reading.memory_total_bytes != vram_total:
            vram_used = _size_bytes(gpu, "vram_used", None)
        gtt_used = _size_bytes(gpu, "gtt_used", gtt_used)
        gtt_total = _size_bytes(gpu, "gtt_total", gtt_total)
    elif gtt_used and (vram_used, vram_total) == (gtt_used, gtt_total):
        vram_used = vram_total = None
    vram_used = 0 if vram_total == 0 else vram_used
    used = None if vram_used is None or gtt_used is None else vram_used + gtt_used
    total = free = None
    if vram_total is not None and gtt_total is not None:
        # GTT is only a limit, which may be set above the RAM that the carve-out leaves.
        ram = sysfs.read_pairs(host.path("proc/meminfo"), ":")
        total = max(vram_total + _at_most(gtt_total, ram.get("MemTotal")), used or 0)
        if vram_used is not None and gtt_used is not None:
            gtt_free = _at_most(max(0, gtt_total - gtt_used), ram.get("MemAvailable"))
            free = min(max(0, vram_total - vram_used) + gtt_free, total - vram_used - gtt_used)
    return reading._replace(
        memory_used_bytes=used,
        memory_total_bytes=total,
        memory_free_bytes=free,
        gtt_used_bytes=gtt_used,
        gtt_total_bytes=gtt_total,
    )


def _size_bytes(gpu: Gpu, name: str, otherwise: int | None) -> int | None:
    size_bytes = quantities.held_bytes(sysfs.read_int(f"{gpu.folder}/mem_info_{name}"))
    return otherwise if size_bytes is None else size_bytes


def _at_most(size_bytes: int, limit: str | None) -> int:
    limit_bytes = quantities.size_bytes(limit)
    return size_bytes if limit_bytes is None else min(size_bytes, limit_bytes)
