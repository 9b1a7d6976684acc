"""Small files of the kernel's, and what they say of any PCI device."""

import os
from collections.abc import Collection, Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Inventory

_PAGE_BYTES = 4096  # no attribute is longer


def read_bytes(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PAGE_BYTES)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str | None:
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError:
        return None


def read_int(path: str) -> int | None:
    try:
        return int(read_bytes(path))
    except (OSError, ValueError):
        return None


def read_pairs(path: str, separator: str) -> dict[str, str]:
    parts = (line.partition(separator) for line in (read_text(path) or "").splitlines())
    return {key.strip(): value.strip() for key, found, value in parts if found}


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: str, prefix: str = "") -> list[int]:
    """The N of each `<prefix>N` in the folder, in order."""
    names = [name for name in names_in(folder) if name.startswith(prefix)]
    return sorted(number for name in names if (number := quantities.whole(name[len(prefix) :])) is not None)


def pci_vendors(sysroot: str) -> dict[str, str | None]:
    """The vendor's id of each PCI function, by its folder, in the order of their addresses."""
    bus = os.path.join(sysroot, "sys/bus/pci/devices")
    return {f"{bus}/{address}": read_text(f"{bus}/{address}/vendor") for address in names_in(bus)}


def pci_functions(sysroot: str, vendor_id: str, device_ids: Collection[str]) -> list[tuple[str, str]]:
    """The folder and the device id of each that matches, in the order of their addresses."""
    found = (
        (f, read_text(f"{f}/device") or "") for f, each in pci_vendors(sysroot).items() if each == vendor_id
    )
    return [(folder, device_id) for folder, device_id in found if device_id in device_ids]


def pci_folder(host: Host, device: Device) -> str | None:
    address = device.inventory.get("pci_address")
    return host.path(f"sys/bus/pci/devices/{address}") if address else None


def pci_inventory(folder: str | None) -> Inventory:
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
    """Whether the driver also runs cards of the same model that were not listed: /sys shows them all."""
    folders = [pci_folder(host, device) for device in devices]
    if not folders or None in folders or host.set_aside:
        return False
    try:
        bound = [name for name in os.listdir(f"{folders[0]}/driver") if quantities.pci_address(name)]
    except OSError:
        return False
    model = read_text(f"{folders[0]}/device")
    others = {host.path(f"sys/bus/pci/devices/{address}") for address in bound}.difference(folders)
    return any(read_text(f"{folder}/device") == model for folder in others)


def render_nodes(host: Host, device: Device) -> tuple[str, ...]:
    """What a container may be given to reach the device: its render node, or the folder of them all."""
    folder = pci_folder(host, device)
    minors = numbered(f"{folder}/drm", "renderD") if folder else []
    return (*(f"/dev/dri/renderD{minor}" for minor in minors), "/dev/dri")


def can_open(path: str) -> bool:
    """A node can exist and be denied by the device cgroup, which only opening it shows."""
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return False
    return True
