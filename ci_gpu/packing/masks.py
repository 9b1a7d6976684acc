"""Parses and builds masks, such as CUDA_VISIBLE_DEVICES, which select a process's devices and their order.

An order lists the position among the job's devices of the process's first device, its second, and so on. A
rotated mask lists all the job's devices but starts at a different device, as in `2,3,0,1`.

A process keeps the job's order if the devices differ, are partitions, or were chosen by `--devices` or a
container.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from .feed import PublishedDevice, Readings

_UUID_PREFIX_LENGTH = len("GPU-")


def rotated_order(device_count: int, rotation: int) -> list[int]:
    """Returns the order of `device_count` devices that starts at position `rotation` and wraps around."""
    return [(rotation + ordinal) % device_count for ordinal in range(device_count)]


def rotated_mask(readings: Readings, rotation: int) -> dict[str, str]:
    """Returns the environment variable that gives a process the rotated order. Empty for rotation 0."""
    if not rotation:
        return {}
    order = rotated_order(len(readings.devices), rotation)
    entries = [readings.devices[position].mask_entries[0] for position in order]
    return {readings.mask_variable: ",".join(entries)}


def rotation_count(readings: Readings, environ: Mapping[str, str]) -> int:
    """Returns how many rotations a process can be given. It is 1 if the process must keep its mask."""
    if not readings.can_rotate:
        return 1
    if environ.get(readings.mask_variable) != readings.mask:
        return 1
    # A container that has only some of the job's GPUs numbers them differently, so leave its mask alone.
    container_devices = environ.get("NVIDIA_VISIBLE_DEVICES", "")
    if container_devices not in ("", "all", "void") and len(container_devices.split(",")) < len(
        readings.devices
    ):
        return 1
    return len(readings.devices)


def device_order(readings: Readings, environ: Mapping[str, str]) -> list[int] | None:
    """Returns the order that a process's mask selects.

    The result is None if an entry of the mask does not match exactly one of the job's devices.
    """
    mask = environ.get(readings.mask_variable)
    if mask in (None, readings.mask):
        return list(range(len(readings.devices)))
    order = []
    for entry in environ[readings.mask_variable].split(","):
        matches = [_is_named_by(device, entry.strip()) for device in readings.devices]
        if matches.count(True) != 1:
            return None
        order.append(matches.index(True))
    return order


def by_position(sizes_bytes: Sequence[int], order: Sequence[int] | None, device_count: int) -> list[int]:
    """Converts sizes indexed by ordinal into sizes indexed by position.

    If the sizes cannot be matched to devices, every device that the process may see gets the largest size.
    """
    if order is None:
        return [max(sizes_bytes, default=0)] * device_count
    if any(sizes_bytes[len(order) :]):
        sizes_bytes = [max(sizes_bytes)] * len(order)
    positioned_bytes = dict(zip(order, sizes_bytes))
    return [positioned_bytes.get(position, 0) for position in range(device_count)]


def _is_named_by(device: PublishedDevice, entry: str) -> bool:
    """Whether an entry of a mask refers to the device, by a known name or by a prefix of its UUID."""
    if entry in device.mask_entries:
        return True
    return len(entry) > _UUID_PREFIX_LENGTH and device.uuid.startswith(entry)
