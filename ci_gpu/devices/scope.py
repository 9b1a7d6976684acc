"""Narrows what a source found to the job's devices: the container, then the setting or the masks."""

from collections.abc import Callable, Sequence

from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Container, Device

MAX_DEVICES = 256


def narrow(
    found: Sequence[Device],
    host: Host,
    named: Sequence[str],
    apply_masks: Callable[[Sequence[Device], Host], Selection],
) -> Selection:
    """`named` is CI_GPU_DEVICES. `apply_masks` may get a device's parts without the device itself."""
    by_container = None
    if host.container and (granted := _granted(found, host.container)) is not None:
        found = _with_parts(granted, found)
        by_container = "container"
    if named:
        chosen = _with_parts([device for name in named for device in _matching(name, found)], found)
        split = {device.parent_uuid for device in chosen}
        # The masks still tell how to select each device for a child.
        masked = {d.uuid: d for d in apply_masks(found, host._replace(ignore_masks=True)).devices}
        devices = tuple(masked.get(device.uuid, device) for device in chosen if device.uuid not in split)
        selection = Selection(devices, "CI_GPU_DEVICES")
    else:
        selection = apply_masks(found, host)
    if len(selection.devices) > MAX_DEVICES:
        host.warn(f"{len(selection.devices)} devices found; only the first {MAX_DEVICES} are sampled")
    return Selection(selection.devices[:MAX_DEVICES], selection.narrowed_by or by_container)


def unmatched_places(named: Sequence[str], found: Sequence[Device]) -> list[int]:
    """Counted from 1."""
    return [place for place, name in enumerate(named, 1) if not _matching(name, found)]


def _granted(found: Sequence[Device], container: Container) -> list[Device] | None:
    """None if the container has all of the host's devices, which narrows nothing."""
    names = [*container.requests.get(found[0].vendor, ()), *container.device_nodes] if found else []
    if "all" in names:
        return None
    granted = {device.uuid for name in names for device in _matching(name, found)}
    return [device for device in found if device.uuid in granted]


def _matching(name: str, found: Sequence[Device]) -> list[Device]:
    if name.isdecimal():
        listed = {device.uuid for device in found}
        return [d for d in found if d.index == int(name) and d.parent_uuid not in listed]
    exact = [d for d in found if name.lower() == d.uuid.lower() or name in d.aliases]
    by_prefix = [d for d in found if d.uuid.lower().startswith(name.lower())]
    return exact or (by_prefix if len(by_prefix) == 1 else [])


def _with_parts(chosen: Sequence[Device], found: Sequence[Device]) -> list[Device]:
    """A split device stands for all of its parts, unless some of them were chosen by name."""
    narrowed = {device.parent_uuid for device in chosen}
    devices = {}
    for device in chosen:
        devices[device.uuid] = device
        if device.uuid not in narrowed:
            devices.update({part.uuid: part for part in found if part.parent_uuid == device.uuid})
    return list(devices.values())
