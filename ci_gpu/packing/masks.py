"""Reads and makes masks, such as CUDA_VISIBLE_DEVICES, which give a process its devices in some order.

An order lists positions among the job's devices: the process's first device, its second, and so on. A rotated
mask has all the job's devices, and begins at another one than the first.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from .feed import PublishedDevice, Readings

_UUID_PREFIX_LENGTH = len("GPU-")


def rotated_order(device_count: int, rotation: int) -> list[int]:
    """The order of so many devices that begins at the position `rotation`."""
    return [(rotation + ordinal) % device_count for ordinal in range(device_count)]


def rotated_mask(readings: Readings, rotation: int) -> dict[str, str]:
    """The variable that gives a process the rotated order. It is empty if the order is the job's own."""
    if not rotation:
        return {}
    order = rotated_order(len(readings.devices), rotation)
    entries = [readings.devices[position].mask_entries[0] for position in order]
    return {readings.mask_variable: ",".join(entries)}


def rotation_count(readings: Readings, environ: Mapping[str, str]) -> int:
    """How many orders a process can be given. One that has a mask of its own keeps it, and so has one."""
    if not readings.can_rotate:
        return 1
    if environ.get(readings.mask_variable) != readings.mask:
        return 1
    # A container that was given only some of the job's GPUs has its own numbers for them.
    given = environ.get("NVIDIA_VISIBLE_DEVICES", "")
    if given not in ("", "all", "void") and len(given.split(",")) < len(readings.devices):
        return 1
    return len(readings.devices)


def device_order(readings: Readings, environ: Mapping[str, str]) -> list[int] | None:
    """The order that a process's mask gives it, or None if an entry names no single device of the job's."""
    mask = environ.get(readings.mask_variable)
    if mask in (None, readings.mask):
        return list(range(len(readings.devices)))
    order = []
    for entry in environ[readings.mask_variable].split(","):
        named = [_is_named_by(device, entry.strip()) for device in readings.devices]
        if named.count(True) != 1:
            return None
        order.append(named.index(True))
    return order


def by_position(sizes_bytes: Sequence[int], order: Sequence[int] | None, device_count: int) -> list[int]:
    """Turns sizes by a process's own numbers for the devices into sizes in the order of the job's devices.

    If it is unknown which device a size belongs to, each device that the process may see gets the largest.
    """
    if order is None:
        return [max(sizes_bytes, default=0)] * device_count
    if any(sizes_bytes[len(order) :]):
        sizes_bytes = [max(sizes_bytes)] * len(order)
    positioned_bytes = dict(zip(order, sizes_bytes))
    return [positioned_bytes.get(position, 0) for position in range(device_count)]


def _is_named_by(device: PublishedDevice, entry: str) -> bool:
    """A mask may also name a device by the start of its UUID."""
    if entry in device.mask_entries:
        return True
    return len(entry) > _UUID_PREFIX_LENGTH and device.uuid.startswith(entry)
