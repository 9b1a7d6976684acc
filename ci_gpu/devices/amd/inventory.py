"""Reads the fixed facts about an AMD or Hygon GPU from sysfs."""

import os
import re

from ci_gpu.devices.amd.topology import Gpu
from ci_gpu.devices.common import pci_device, quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Inventory

_DRIVERS = ("amdgpu", "hycu", "hydcu")
# Detected by device id, because a guest VM has no physfn link.
_MI300X_VIRTUAL_FUNCTION = 0x74B5


def rocm_folder(host: Host) -> str:
    """Returns the folder in which ROCm is installed."""
    for variable in ("ROCM_HOME", "ROCM_PATH"):
        if folder := host.environ.get(variable):
            return folder
    return "/opt/rocm"


def hwmon_folder(gpu: Gpu) -> str | None:
    """Returns the folder of the card's sensors, if it has one."""
    numbers = sysfs.numbered(f"{gpu.folder}/hwmon", "hwmon") if gpu.folder else []
    return f"{gpu.folder}/hwmon/hwmon{numbers[0]}" if numbers else None


def gfx_target(gpu: Gpu) -> str | None:
    """Returns the GPU's instruction set, such as gfx90a, which KFD gives as the number 90010."""
    version = gpu.properties.get("gfx_target_version")
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def pci_device_id(gpu: Gpu) -> int | None:
    """Returns the GPU's PCI device id, from DRM or else from KFD."""
    ids = sysfs.read_pairs(f"{gpu.folder}/uevent", "=").get("PCI_ID", "") if gpu.folder else ""
    match = re.fullmatch(r"\w{4}:([0-9A-Fa-f]{4})", ids)
    return int(match[1], 16) if match else gpu.properties.get("device_id")


def product_name(gpu: Gpu, host: Host, vendor: str) -> str:
    """Returns the GPU's name. Radeons leave `product_name` empty, so libdrm's list is the fallback."""
    if gpu.folder and (name := sysfs.read_text(f"{gpu.folder}/product_name")):
        return name
    device_id = pci_device_id(gpu)
    if device_id is None:
        return f"{vendor} device"
    revision = sysfs.read_text_or_empty(f"{gpu.folder}/revision").removeprefix("0x")
    try:
        with open(host.path("usr/share/libdrm/amdgpu.ids"), errors="replace") as names:
            match = re.search(rf"(?im)^{device_id:04x},\s*{re.escape(revision)},\s*(.+)", names.read())
    except OSError:
        match = None
    return match[1].strip() if match else f"{vendor} device {device_id:#06x}"


def read_inventory(gpu: Gpu, host: Host) -> Inventory:
    """Reads a GPU's fixed facts. For a partition, facts about the whole card are left out."""
    simds = gpu.properties.get("simd_per_cu")
    versions = (sysfs.read_text(host.path(f"sys/module/{driver}/version")) for driver in _DRIVERS)
    inventory = pci_device.pci_inventory(gpu.folder) | quantities.inventory_of(
        driver_version=next(filter(None, versions), None),
        runtime_version=sysfs.read_text(f"{rocm_folder(host)}/.info/version"),
        gfx_target=gfx_target(gpu),
        cores=gpu.properties["simd_count"] // simds if simds else None,
        card_index=gpu.card_number,
        sriov_function=quantities.true_or_unknown(pci_device_id(gpu) == _MI300X_VIRTUAL_FUNCTION),
    )
    return inventory if gpu.partition is not None else inventory | _whole_card_inventory(gpu)


def _whole_card_inventory(gpu: Gpu) -> Inventory:
    """Reads the facts that apply only to a whole card: the power limit, the fan and the display."""
    hwmon = hwmon_folder(gpu)
    limit_uw = sysfs.read_int(f"{hwmon}/power1_cap") if hwmon else None
    return quantities.inventory_of(
        power_limit_w=quantities.power_limit_w(limit_uw, units_per_watt=1e6),
        fan_percent=_fan_percent(hwmon) if hwmon else None,
        display_active=_display_active(os.path.dirname(gpu.folder)) if gpu.folder else None,
    )


def _fan_percent(hwmon: str) -> int | None:
    level = sysfs.read_int(f"{hwmon}/pwm1")
    highest_level = sysfs.read_int(f"{hwmon}/pwm1_max")
    if level is None or not highest_level:
        return None
    return round(100 * level / highest_level)


def _display_active(card_folder: str) -> bool | None:
    connectors = [name for name in sysfs.names_in(card_folder) if name.startswith("card")]
    states = [sysfs.read_text(f"{card_folder}/{connector}/enabled") for connector in connectors]
    return "enabled" in states if states else None
