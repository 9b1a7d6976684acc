"""An APU's memory: a carve-out of RAM that the driver calls VRAM, plus mapped system memory (GTT)."""

import os
from typing import NamedTuple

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
_DISCRETE_CARD_FILES = ("mem_busy_percent", "mem_info_vram_vendor", "pcie_bw", "pcie_replay_count")
_DISCRETE_CARD_SENSORS = ("fan1_input", "pwm1", "temp2_input", "temp3_input")
_USUAL_CARVE_OUT_BYTES = 512 * MIB
_MI300A_DEVICE_ID = 0x74A0


def has_no_carve_out(gpu: Gpu, listed_name: str | None) -> bool:
    """Whether this is an APU that has only GTT, as an MI300A does.

    An MI300A needs a check of its own, because its gfx target and sensors match those of the discrete MI300X.
    """
    if pci_device_id(gpu) == _MI300A_DEVICE_ID:
        return True
    if listed_name and "MI300A" in listed_name.upper():
        return True
    return gpu.folder is not None and sysfs.read_int(f"{gpu.folder}/mem_info_vram_total") == 0


def is_apu(gpu: Gpu, listed_name: str | None, listed_target: str | None) -> bool:
    """Whether the GPU shares the system's memory, given the name and gfx target that a source lists.

    The most reliable checks come first.
    """
    if has_no_carve_out(gpu, listed_name):
        return True
    hwmon = hwmon_folder(gpu)
    if hwmon and sysfs.read_text(f"{hwmon}/in1_label") == "vddnb":  # the voltage of the north bridge
        return True
    if target := gfx_target(gpu) or listed_target:
        return target.startswith(_APU_TARGETS)
    return _has_files_of_an_apu(gpu, hwmon)


def _has_files_of_an_apu(gpu: Gpu, hwmon: str | None) -> bool:
    """Guesses from sysfs whether the GPU is an APU.

    A large VRAM size proves nothing, because a carve-out can exceed any discrete card's memory.
    """
    if _count_existing(gpu.folder, *_DISCRETE_CARD_FILES) or _count_existing(hwmon, *_DISCRETE_CARD_SENSORS):
        return False
    vram_bytes = sysfs.read_int(f"{gpu.folder}/mem_info_vram_total") if gpu.folder else None
    if vram_bytes is not None and vram_bytes <= _USUAL_CARVE_OUT_BYTES:
        return True
    return _count_existing(hwmon, "power1_average", "power1_input") == 2


def _count_existing(folder: str | None, *names: str) -> int:
    return sum(os.path.exists(f"{folder}/{name}") for name in names) if folder else 0


class _Pool(NamedTuple):
    """The figures of one kind of memory."""

    used_bytes: int | None
    total_bytes: int | None


def with_both_pools(reading: Reading, gpu: Gpu, host: Host) -> Reading:
    """Returns an APU's reading with its carve-out and its GTT added together.

    On entry, the memory in `reading` covers only the carve-out. The carve-out alone would be misleading, so
    if GTT is unknown, the sum is unknown too.
    """
    vram, gtt = _pools(reading, gpu)
    if vram.total_bytes == 0:
        vram = _Pool(0, 0)
    total_bytes, free_bytes = _total_and_free_bytes(vram, gtt, host)
    return reading._replace(
        memory_used_bytes=quantities.sum_if_all_known((vram.used_bytes, gtt.used_bytes)),
        memory_total_bytes=total_bytes,
        memory_free_bytes=free_bytes,
        gtt_used_bytes=gtt.used_bytes,
        gtt_total_bytes=gtt.total_bytes,
    )


def _pools(reading: Reading, gpu: Gpu) -> tuple[_Pool, _Pool]:
    """Returns the carve-out and GTT pools. Sysfs is preferred, as a source may report GTT as VRAM."""
    vram = _Pool(reading.memory_used_bytes, reading.memory_total_bytes)
    gtt = _Pool(reading.gtt_used_bytes, reading.gtt_total_bytes)
    if gpu.folder is None:
        if gtt.used_bytes and vram == gtt:
            vram = _Pool(None, None)
        return vram, gtt
    total_bytes = _size_bytes(gpu, "vram_total", vram.total_bytes)
    used_bytes = vram.used_bytes
    if used_bytes is not None and total_bytes != vram.total_bytes:
        used_bytes = _size_bytes(gpu, "vram_used", None)
    gtt = _Pool(_size_bytes(gpu, "gtt_used", gtt.used_bytes), _size_bytes(gpu, "gtt_total", gtt.total_bytes))
    return _Pool(used_bytes, total_bytes), gtt


def _total_and_free_bytes(vram: _Pool, gtt: _Pool, host: Host) -> tuple[int | None, int | None]:
    """Adds up the two pools' sizes and free bytes, counting no more GTT than there is RAM for."""
    if vram.total_bytes is None or gtt.total_bytes is None:
        return None, None
    # GTT's size is only a limit, and may be set higher than the RAM that remains after the carve-out.
    ram = sysfs.read_pairs(host.path("proc/meminfo"), ":")
    total_bytes = vram.total_bytes + _at_most(gtt.total_bytes, ram.get("MemTotal"))
    if vram.used_bytes is None or gtt.used_bytes is None:
        return total_bytes, None
    used_bytes = vram.used_bytes + gtt.used_bytes
    total_bytes = max(total_bytes, used_bytes)
    vram_free_bytes = max(0, vram.total_bytes - vram.used_bytes)
    gtt_free_bytes = _at_most(max(0, gtt.total_bytes - gtt.used_bytes), ram.get("MemAvailable"))
    return total_bytes, min(vram_free_bytes + gtt_free_bytes, total_bytes - used_bytes)


def _size_bytes(gpu: Gpu, name: str, default: int | None) -> int | None:
    """Reads one of the card's `mem_info_*` files, and returns `default` if that fails."""
    size_bytes = quantities.held_bytes(sysfs.read_int(f"{gpu.folder}/mem_info_{name}"))
    return default if size_bytes is None else size_bytes


def _at_most(size_bytes: int, limit: str | None) -> int:
    """Caps a size by a value from /proc/meminfo, if that is known."""
    limit_bytes = quantities.size_bytes(limit)
    return size_bytes if limit_bytes is None else min(size_bytes, limit_bytes)
