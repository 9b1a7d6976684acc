"""The syntax of CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES."""

import re
from collections.abc import Sequence
from itertools import takewhile

from ci_gpu.model.devices import Device

RUNTIME_VARIABLE = "NVIDIA_VISIBLE_DEVICES"


def entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",")]


def leading_indices(value: str) -> list[int]:
    """Anything but a number ends the list, and `1abc` is a number to CUDA."""
    matches = (re.match(r"\+?([0-9]{1,9})", entry) for entry in entries(value))
    return [int(match[1]) for match in takewhile(bool, matches) if match]


def leading_names(value: str) -> list[str]:
    """Anything but a UUID or the start of one ends the list."""
    return list(takewhile(lambda entry: entry.upper().startswith(("GPU-", "MIG-")), entries(value)))


def named(name: str, devices: Sequence[Device]) -> Device | None:
    """The one device that has this UUID, or whose UUID starts so."""
    if exact := [device for device in devices if name == device.uuid or name in device.aliases]:
        return exact[0]
    start = name.lower()
    matches = [d for d in devices if any(u.lower().startswith(start) for u in (d.uuid, f"GPU-{d.uuid}"))]
    matches = [d for d in matches if bool(d.parent_uuid) == start.startswith("mig-")]
    return matches[0] if len(matches) == 1 else None


def runtime_narrowed(request: str, card_count: int) -> bool:
    """Whether a container runtime chose the cards. It may ignore a request, as in a privileged container."""
    requested = entries(request.lower())
    if any(entry in ("", "none", "all") or entry.endswith("=all") for entry in requested):
        return False
    # CDI sets `void` and a device plugin a folder's path, and neither says how many.
    return requested == ["void"] or request.startswith("/") or card_count <= len(requested)
