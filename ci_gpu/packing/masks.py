"""Which of the job's devices a process has as its first, its second, and so on."""

from __future__ import annotations

from typing import Mapping, Sequence

from .feed import Readings


def rotated_order(count: int, rotation: int) -> list[int]:
    """The places of so many devices, beginning at `rotation`."""
    return [(rotation + ordinal) % count for ordinal in range(count)]


def rotated_mask(readings: Readings, rotation: int) -> dict[str, str]:
    """The variable that gives a process that order, if one is needed."""
    if not rotation:
        return {}
    order = rotated_order(len(readings.devices), rotation)
    return {readings.mask_variable: ",".join(readings.devices[place].mask_entries[0] for place in order)}


def rotation_count(readings: Readings, environ: Mapping[str, str]) -> int:
    """How many orders a process can be given. One that has a mask of its own keeps it."""
    has_jobs_mask = environ.get(readings.mask_variable) == readings.mask
    # A container that was given only some of the job's GPUs has its own numbers for them.
    given = environ.get("NVIDIA_VISIBLE_DEVICES", "")
    has_only_some = given not in ("", "all", "void") and len(given.split(",")) < len(readings.devices)
    return len(readings.devices) if readings.can_rotate and has_jobs_mask and not has_only_some else 1


def device_order(readings: Readings, environ: Mapping[str, str]) -> list[int] | None:
    """Places among the job's devices, or None if the process's mask cannot be followed."""
    mask = environ.get(readings.mask_variable)
    if mask is None or mask == readings.mask:
        return list(range(len(readings.devices)))
    order = []
    for entry in map(str.strip, mask.split(",")):
        places = [
            place
            for place, device in enumerate(readings.devices)
            if entry in device.mask_entries or (len(entry) > 4 and device.uuid.startswith(entry))
        ]
        if len(places) != 1:
            return None
        order += places
    return order


def by_place(sizes_bytes: Sequence[int], order: Sequence[int] | None, count: int) -> list[int]:
    """Turns sizes by a process's numbers into sizes by place. If in doubt, the largest may be on any."""
    if order is None or any(sizes_bytes[len(order) :]):
        largest_bytes = max(sizes_bytes, default=0)
        return [largest_bytes if order is None or place in order else 0 for place in range(count)]
    placed = dict(zip(order, sizes_bytes))
    return [placed.get(place, 0) for place in range(count)]
