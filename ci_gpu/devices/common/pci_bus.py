"""Detects vendors whose software may be installed, but whose cards are not in the host."""

import os
from collections.abc import Mapping

from ci_gpu.devices.common.sysfs import pci_vendors, read_text
from ci_gpu.devices.common.tegra import find_tegra_gpu
from ci_gpu.devices.vendors import VENDORS, PciCards


def vendors_without_cards(sysroot: str) -> set[str]:
    """Names the vendors that have no card on the PCI bus.

    Returns an empty set if the bus is not reliable evidence: in a sandbox that hides the bus, and under WSL,
    whose GPUs are virtual.
    """
    vendor_ids = pci_vendors(sysroot)
    is_hidden = not vendor_ids or None in vendor_ids.values()
    is_wsl = os.path.exists(os.path.join(sysroot, "dev/dxg"))
    if is_hidden or is_wsl:
        return set()
    without = {vendor.name for vendor in VENDORS if vendor.cards and not _has_card(vendor.cards, vendor_ids)}
    if find_tegra_gpu(sysroot):
        without.discard("nvidia")  # a Jetson's GPU is not on the bus
    return without


def _has_card(cards: PciCards, vendor_ids: Mapping[str, str | None]) -> bool:
    """Whether any of the vendor's PCI functions is a card. An unreadable class counts as a card."""
    folders = [folder for folder, vendor_id in vendor_ids.items() if vendor_id == cards.vendor_id]
    classes = (read_text(f"{folder}/class") for folder in folders)
    return any(pci_class is None or pci_class.startswith(cards.classes) for pci_class in classes)
