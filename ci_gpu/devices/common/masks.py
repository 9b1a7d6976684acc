"""Masks in the manner of CUDA_VISIBLE_DEVICES, which most vendors have copied."""

from collections.abc import Iterable, Sequence

from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.common.sysfs import host_has_others
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device


def numbered_for(variable: str, devices: Iterable[Device]) -> list[Device]:
    """Returns the devices, each with its position in the list as its entry in the mask `variable`."""
    return [device._replace(mask_variable=variable, mask_value=str(at)) for at, device in enumerate(devices)]


def apply_mask(mask: str, devices: Sequence[Device], repeat_ends_list: bool = False) -> list[Device]:
    """Returns the devices that a mask names, in its order.

    An entry that does not name exactly one device ends the list.
    """
    chosen: list[Device] = []
    for entry in mask.split(","):
        named = _named_by(entry.strip().lower(), devices)
        if len(named) != 1:
            break
        if named[0] not in chosen:
            chosen.append(named[0])
        elif repeat_ends_list:
            break
    return chosen


def _named_by(entry: str, devices: Sequence[Device]) -> list[Device]:
    """Returns the devices that have this number as a mask value, or whose UUID starts with this text."""
    if not entry:
        return []
    number = whole(entry)
    if number is None:
        return [device for device in devices if device.uuid.lower().startswith(entry)]
    return [device for device in devices if device.mask_value and str(number) in device.mask_value.split(",")]


def select_by(variables: Sequence[str], devices: Sequence[Device], host: Host) -> Selection:
    """Applies the first of these masks that is set. A mask that is set and empty leaves no device."""
    variable = next((name for name in variables if host.mask(name) is not None), variables[0])
    # A source's own numbers hold even when it passed over a device, but a container counts from 0 again.
    if host.container or any(device.mask_value is None for device in devices):
        numbered = numbered_for(variable, devices)
    else:
        numbered = [device._replace(mask_variable=variable) for device in devices]
    return select_numbered(numbered, host.mask(variable), host)


def select_numbered(devices: Sequence[Device], mask: str | None, host: Host) -> Selection:
    """Applies a mask, or None for no mask, to devices that have their `mask_variable` and `mask_value`."""
    if mask is None or not devices:
        return Selection(tuple(devices), "container" if host_has_others(devices, host) else None)
    return Selection(tuple(apply_mask(mask, devices)), devices[0].mask_variable)
