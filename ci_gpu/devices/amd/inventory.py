"""What sysfs says of an AMD or Hygon GPU that does not change during a job."""

import os
import re

from ci_gpu.devices.amd.topology import Gpu
from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Inventory

_DRIVERS = ("amdgpu", "hycu", "hydcu")
_MI300X_VIRTUAL_FUNCTION = 0x74B5  # a guest sees no physfn link


def rocm_folder(host: Host) -> str:
    return host.environ.get("ROCM_HOME") or host.environ.get("ROCM_PATH") or "/opt/rocm"


def hwmon_folder(gpu: Gpu) -> str | None:
    numbers = sysfs.numbered(f"{gpu.folder}/hwmon", "hwmon") if gpu.folder else []
    return f"{gpu.folder}/hwmon/hwmon{numbers[0]}" if numbers else None


def gfx_target(gpu: Gpu) -> str | None:
    version = gpu.properties.get("gfx_target_version")
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def pci_device_id(gpu: Gpu) -> int | None:
    """The number of the model on the PCI bus, from DRM or else from KFD."""
    ids = sysfs.read_pairs(f"{gpu.folder}/uevent", "=").get("PCI_ID", "") if gpu.folder else ""
    match = re.fullmatch(r"\w{4}:([0-9A-Fa-f]{4})", ids)
    return int(match[1], 16) if match else gpu.properties.get("device_id")


def product_name(gpu: Gpu, host: Host, vendor: str) -> str:
    """Radeons leave `product_name` empty, and libdrm's list has their names."""
    if gpu.folder and (name := sysfs.read_text(f"{gpu.folder}/product_name")):
        return name
    device_id = pci_device_id(gpu)
    if device_id is None:
        return f"{vendor} device"
    revision = (sysfs.read_text(f"{gpu.folder}/revision") or "").removeprefix("0x")
    try:
        with open(host.path("usr/share/libdrm/amdgpu.ids"), errors="replace") as names:
            match = re.search(rf"(?im)^{device_id:04x},\s*{re.escape(revision)},\s*(.+)", names.read())
    except OSError:
        match = None
    return match[1].strip() if match else f"{vendor} device {device_id:#06x}"


def read_inventory(gpu: Gpu, host: Host) -> Inventory:
    simds = gpu.properties.get("simd_per_cu")
    versions = (sysfs.read_text(host.path(f"sys/module/{driver}/version")) for driver in _DRIVERS)
    inventory = sysfs.pci_inventory(gpu.folder) | quantities.inventory_of(
        driver_version=next(filter(None, versions), None),
        runtime_version=sysfs.read_text(f"{rocm_folder(host)}/.info/version"),
        gfx_target=gfx_target(gpu),
        cores=gpu.properties["simd_count"] // simds if simds else None,
        card_index=gpu.card_number,
        sriov_function=True if pci_device_id(gpu) == _MI300X_VIRTUAL_FUNCTION else None,
    )
    return inventory if gpu.partition is not None else inventory | _of_whole_card(gpu)


def _of_whole_card(gpu: Gpu) -> Inventory:
    hwmon = hwmon_folder(gpu)
    cap_uw, fan, fan_max = (
        sysfs.read_int(f"{hwmon}/{name}") if hwmon else None for name in ("power1_cap", "pwm1", "pwm1_max")
    )
    return quantities.inventory_of(
        power_limit_w=quantities.power_limit_w((cap_uw or 0) / 1e6),
        fan_percent=round(100 * fan / fan_max) if fan is not None and fan_max else None,
        display_active=_display_active(os.path.dirname(gpu.folder)) if gpu.folder else None,
    )


def _display_active(card_folder: str) -> bool | None:
    try:
        connectors = [name for name in os.listdir(card_folder) if name.startswith("card")]
    except OSError:
        return None
    states = [sysfs.read_text(f"{card_folder}/{connector}/enabled") for connector in connectors]
    return "enabled" in states if states else None
