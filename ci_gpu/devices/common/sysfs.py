"""Reads sysfs files, including the attributes that every PCI device has."""

import os
from collections.abc import Collection, Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Inventory

_PAGE_BYTES = 4096  # no sysfs attribute is longer than a page


def read_bytes(path: str) -> bytes:
    """Reads a sysfs file in three system calls, and raises OSError if that fails."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PAGE_BYTES)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str | None:
    """Returns a file's text, trimmed, or None if it cannot be read."""
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError:
        return None


def read_int(path: str) -> int | None:
    """Returns the number in a file, or None if it cannot be read or holds something else."""
    try:
        return int(read_bytes(path))
    except (OSError, ValueError):
        return None


def read_text_or_empty(path: str) -> str:
    """Returns a file's text, trimmed, or an empty string if the file cannot be read."""
    return read_text(path) or ""


def read_pairs(path: str, separator: str) -> dict[str, str]:
    """Reads a file with a key and a value on each line. Returns {} if the file cannot be read."""
    pairs = {}
    for line in read_text_or_empty(path).splitlines():
        if separator in line:
            key, value = line.split(separator, 1)
            pairs[key.strip()] = value.strip()
    return pairs


def names_in(folder: str) -> list[str]:
    """Lists a folder in sorted order. Returns [] if the folder cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: str, prefix: str = "") -> list[int]:
    """Returns the N of each `<prefix>N` in the folder, in rising order."""
    endings = [name.removeprefix(prefix) for name in names_in(folder) if name.startswith(prefix)]
    return sorted(number for number in map(quantities.whole, endings) if number is not None)


def pci_vendors(sysroot: str) -> dict[str, str | None]:
    """Maps each PCI function's folder to its vendor id, in address order."""
    bus = os.path.join(sysroot, "sys/bus/pci/devices")
    return {f"{bus}/{address}": read_text(f"{bus}/{address}/vendor") for address in names_in(bus)}


def pci_functions(sysroot: str, vendor_id: str, device_ids: Collection[str]) -> list[tuple[str, str]]:
    """Returns the folder and device id of each PCI function with these ids, in the order of addresses."""
    functions = []
    for folder, found_vendor_id in pci_vendors(sysroot).items():
        if found_vendor_id != vendor_id:
            continue
        device_id = read_text_or_empty(f"{folder}/device")
        if device_id in device_ids:
            functions.append((folder, device_id))
    return functions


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


def can_open(path: str) -> bool:
    """Whether this process may open a device node.

    The device cgroup can deny access to a node that exists, and the only way to find out is to open it.
    """
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return False
    return True
