"""Masks in the manner of CUDA_VISIBLE_DEVICES, which most vendors have copied."""

from collections.abc import Iterable, Sequence

from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.common.sysfs import host_has_others
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device


def numbered_for(variable: str, devices: Iterable[Device]) -> list[Device]:
    """Each device with its position as its entry in the variable."""
    return [device._replace(mask_variable=variable, mask_value=str(at)) for at, device in enumerate(devices)]


def apply_mask(mask: str, devices: Sequence[Device], repeat_ends_list: bool = False) -> list[Device]:
    """Entries are mask values or the starts of UUIDs. One that names no single device ends the list."""
    chosen: list[Device] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        if (number := whole(entry)) is not None:
            named = [device for device in devices if str(number) in (device.mask_value or "").split(",")]
        else:
            named = [device for device in devices if entry and device.uuid.lower().startswith(entry)]
        if len(named) != 1 or (repeat_ends_list and named[0] in chosen):
            break
        if named[0] not in chosen:
            chosen.append(named[0])
    return chosen


def select_by(variables: Sequence[str], devices: Sequence[Device], host: Host) -> Selection:
    """Applies the first of the variables that is set. Set and empty, it leaves no device."""
    variable = next((name for name in variables if host.mask(name) is not None), variables[0])
    entries = [device.mask_value for device in devices]
    # A source's own numbers hold even when it passed over a device, but a container counts from 0 again.
    if host.container or None in entries:
        return select_numbered(numbered_for(variable, devices), host.mask(variable), host)
    return select_numbered([d._replace(mask_variable=variable) for d in devices], host.mask(variable), host)


def select_numbered(devices: Sequence[Device], mask: str | None, host: Host) -> Selection:
    """For devices that already have their `mask_variable` and `mask_value`."""
    if mask is None or not devices:
        return Selection(tuple(devices), "container" if host_has_others(devices, host) else None)
    return Selection(tuple(apply_mask(mask, devices)), devices[0].mask_variable)
