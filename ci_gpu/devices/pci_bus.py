"""Whether the host has any card of a vendor whose software is installed."""

import os

from ci_gpu.devices.common.sysfs import pci_vendors, read_text
from ci_gpu.devices.common.tegra import find_tegra_gpu

_DISPLAY = "0x03"
_PROCESSOR = "0x0b"
_ACCELERATOR = "0x12"
_ANY_CARD = (_DISPLAY, _PROCESSOR, _ACCELERATOR)
# The vendor's id, and the classes that count. Several also make bridges, sound or network chips.
_CARDS = {
    "nvidia": ("0x10de", _ANY_CARD),
    "amd": ("0x1002", _ANY_CARD),
    "ascend": ("0x19e5", (_PROCESSOR, _ACCELERATOR)),  # the BMC of Huawei's servers is a display
    "hygon": ("0x1d94", _ANY_CARD),
    "iluvatar": ("0x1e3e", ("",)),
    "mthreads": ("0x1ed5", ("",)),
    "intel": ("0x8086", (_DISPLAY,)),
    "gaudi": ("0x1da3", ("",)),
    "cambricon": ("0xcabc", ("",)),
    "metax": ("0x9999", ("",)),
}


def vendors_without_cards(sysroot: str) -> set[str]:
    """Empty where the bus says nothing: in a sandbox that hides it, and under WSL, whose GPUs are virtual."""
    ids = pci_vendors(sysroot)
    if not ids or None in ids.values() or os.path.exists(os.path.join(sysroot, "dev/dxg")):
        return set()

    def has_card(vendor_id: str, classes: tuple[str, ...]) -> bool:
        found = (read_text(f"{folder}/class") for folder in ids if ids[folder] == vendor_id)
        return any(each is None or each.startswith(classes) for each in found)

    without = {vendor for vendor, card in _CARDS.items() if not has_card(*card)}
    return without - {"nvidia"} if find_tegra_gpu(sysroot) else without  # a Jetson's GPU is not on the bus
