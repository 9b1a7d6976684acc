"""Narrows the devices that a source found down to the job's devices."""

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
    """Selects the job's devices: first by its container, then by CI_GPU_DEVICES or else by the masks.

    `named` holds the entries of CI_GPU_DEVICES. `apply_masks` is the vendor's `select`, which may be passed a
    device's partitions without their parent.
    """
    by_container = None
    granted = _granted(found, host.container) if host.container else None
    if granted is not None:
        found = _with_parts(granted, found)
        by_container = "container"
    if named:
        # The masks do not filter here. They are applied only to get each device's `mask_value` for child
        # processes.
        with_mask_values = apply_masks(found, host._replace(ignore_masks=True)).devices
        selection = _select_named(named, found, with_mask_values)
    else:
        selection = apply_masks(found, host)
    if len(selection.devices) > MAX_DEVICES:
        host.warn(f"{len(selection.devices)} devices found; only the first {MAX_DEVICES} are sampled")
    return Selection(selection.devices[:MAX_DEVICES], selection.narrowed_by or by_container)


def _select_named(
    named: Sequence[str], found: Sequence[Device], with_mask_values: Sequence[Device]
) -> Selection:
    """Selects the named devices, replacing each split device with its partitions."""
    matches = [device for name in named for device in _matching(name, found)]
    chosen = _with_parts(matches, found)
    split_uuids = {device.parent_uuid for device in chosen}
    by_uuid = {device.uuid: device for device in with_mask_values}
    devices = tuple(by_uuid.get(device.uuid, device) for device in chosen if device.uuid not in split_uuids)
    return Selection(devices, "CI_GPU_DEVICES")


def unmatched_places(named: Sequence[str], found: Sequence[Device]) -> list[int]:
    """Returns the positions, counted from 1, of the names that match no device."""
    return [position for position, name in enumerate(named, 1) if not _matching(name, found)]


def _granted(found: Sequence[Device], container: Container) -> list[Device] | None:
    """Returns the devices that the container was granted, or None if it was granted all devices."""
    names = [*container.requests.get(found[0].vendor, ()), *container.device_nodes] if found else []
    if "all" in names:
        return None
    granted = {device.uuid for name in names for device in _matching(name, found)}
    return [device for device in found if device.uuid in granted]


def _matching(name: str, found: Sequence[Device]) -> list[Device]:
    """Returns the devices that match a name: an index, a UUID, an alias or a unique UUID prefix."""
    if name.isdecimal():
        uuids = {device.uuid for device in found}
        outermost = [device for device in found if device.parent_uuid not in uuids]
        return [device for device in outermost if device.index == int(name)]
    exact = [device for device in found if name.lower() == device.uuid.lower() or name in device.aliases]
    if exact:
        return exact
    by_prefix = [device for device in found if device.uuid.lower().startswith(name.lower())]
    return by_prefix if len(by_prefix) == 1 else []


def _with_parts(chosen: Sequence[Device], found: Sequence[Device]) -> list[Device]:
    """Adds all partitions of each chosen device, unless some of its partitions were chosen explicitly."""
    narrowed = {device.parent_uuid for device in chosen}
    devices = {}
    for device in chosen:
        devices[device.uuid] = device
        if device.uuid not in narrowed:
            devices.update({part.uuid: part for part in found if part.parent_uuid == device.uuid})
    return list(devices.values())
