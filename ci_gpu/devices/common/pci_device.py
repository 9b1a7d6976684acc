"""Reads what sysfs says of a device that is on the PCI bus."""

import os
from collections.abc import Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.sysfs import names_in, numbered, read_text
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Inventory


def pci_folder(host: Host, device: Device) -> str | None:
    """Returns the device's folder in sysfs, or None if its PCI address is unknown."""
    address = device.inventory.get("pci_address")
    return host.path(f"sys/bus/pci/devices/{address}") if address else None


def pci_inventory(folder: str | None) -> Inventory:
    """Reads a PCI device's NUMA node, its nearest CPUs, and whether it is an SR-IOV virtual function."""
    if folder is None:
        return {}
    physical = f"{folder}/physfn"
    parent = os.path.basename(os.readlink(physical)) if os.path.islink(physical) else None
    return quantities.inventory_of(
        numa_node=quantities.whole(read_text(f"{folder}/numa_node")),  # -1 where there is none
        cpu_affinity=read_text(f"{folder}/local_cpulist") or None,
        sriov_function=True if parent else None,
        parent=parent,
    )


def host_has_others(devices: Sequence[Device], host: Host) -> bool:
    """Whether the driver also runs cards of the same model that are not among these devices.

    If so, the job is probably in a container, where /sys still shows all of the host's cards.
    """
    if host.set_aside:
        return False  # a card that was set aside would be mistaken for a hidden card
    folders = [pci_folder(host, device) for device in devices]
    if not folders or None in folders:
        return False
    bound_addresses = [name for name in names_in(f"{folders[0]}/driver") if quantities.pci_address(name)]
    others = {host.path(f"sys/bus/pci/devices/{address}") for address in bound_addresses}.difference(folders)
    model = read_text(f"{folders[0]}/device")
    return any(read_text(f"{folder}/device") == model for folder in others)


def render_nodes(host: Host, device: Device) -> tuple[str, ...]:
    """Returns the paths that can grant a container this device: its render nodes, and /dev/dri."""
    folder = pci_folder(host, device)
    minors = numbered(f"{folder}/drm", "renderD") if folder else []
    return (*(f"/dev/dri/renderD{minor}" for minor in minors), "/dev/dri")
