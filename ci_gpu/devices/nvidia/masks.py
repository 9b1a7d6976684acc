"""The syntax of CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES."""

import re
from collections.abc import Sequence
from itertools import takewhile

from ci_gpu.model.devices import Device

RUNTIME_VARIABLE = "NVIDIA_VISIBLE_DEVICES"


def entries(value: str) -> list[str]:
    """Splits a mask into its entries."""
    return [entry.strip() for entry in value.split(",")]


def leading_indices(value: str) -> list[int]:
    """Returns the numbers that a mask begins with.

    Parsing stops at the first entry that does not start with a number. Like CUDA, this reads `1abc` as 1.
    """
    indices = []
    for entry in entries(value):
        match = re.match(r"\+?([0-9]{1,9})", entry)
        if match is None:
            break
        indices.append(int(match[1]))
    return indices


def leading_names(value: str) -> list[str]:
    """Returns the UUIDs or UUID prefixes that a mask begins with, up to the first other entry."""
    return list(takewhile(lambda entry: entry.upper().startswith(("GPU-", "MIG-")), entries(value)))


def named(name: str, devices: Sequence[Device]) -> Device | None:
    """Returns the one device that has this UUID or alias, or whose UUID starts with this text."""
    for device in devices:
        if name in (device.uuid, *device.aliases):
            return device
    start = name.lower()
    names_slice = start.startswith("mig-")
    candidates = [device for device in devices if bool(device.parent_uuid) == names_slice]
    matches = [device for device in candidates if _starts_with(device.uuid.lower(), start)]
    return matches[0] if len(matches) == 1 else None


def _starts_with(uuid: str, start: str) -> bool:
    return uuid.startswith(start) or f"gpu-{uuid}".startswith(start)  # a Jetson's UUID lacks the prefix


def runtime_narrowed(request: str, card_count: int) -> bool:
    """Whether a container runtime chose the cards, given the value of NVIDIA_VISIBLE_DEVICES.

    The runtime may have ignored the request, as it does for a privileged container.
    """
    requested = entries(request.lower())
    if any(entry in ("", "none", "all") or entry.endswith("=all") for entry in requested):
        return False
    if requested == ["void"] or request.startswith("/"):
        # CDI sets `void`, and a device plugin sets a path. Neither gives a count to check, so assume
        # narrowing.
        return True
    return card_count <= len(requested)
