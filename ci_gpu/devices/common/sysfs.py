"""Reads sysfs files, and lists the PCI bus.

Vendors are detected with this module before anything else is loaded, so it imports nothing of ci-gpu.
"""

import os
from collections.abc import Collection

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
    return sorted(int(ending) for ending in endings if ending.isdecimal())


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


def can_open(path: str) -> bool:
    """Whether this process may open a device node.

    The device cgroup can deny access to a node that exists, and the only way to find out is to open it.
    """
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return False
    return True
