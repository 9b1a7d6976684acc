"""Applies masks that work like CUDA_VISIBLE_DEVICES, which most vendors have copied."""

from collections.abc import Iterable, Sequence

from ci_gpu.devices.common.pci_device import host_has_others
from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device


def numbered_for(variable: str, devices: Iterable[Device]) -> list[Device]:
    """Returns the devices with `mask_variable` set to `variable`, and `mask_value` to their list index."""
    return [
        device._replace(mask_variable=variable, mask_value=str(index)) for index, device in enumerate(devices)
    ]


def apply_mask(mask: str, devices: Sequence[Device], repeat_ends_list: bool = False) -> list[Device]:
    """Returns the devices that a mask names, in the mask's order.

    Parsing stops at the first entry that does not name exactly one device. A repeated device is skipped, or
    stops the parsing if `repeat_ends_list` is set.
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
    # Prefer the source's own mask values, which stay right even if the source skipped a device. A container
    # renumbers its devices from 0, so there the list index is used.
    if host.container or any(device.mask_value is None for device in devices):
        numbered = numbered_for(variable, devices)
    else:
        numbered = [device._replace(mask_variable=variable) for device in devices]
    return select_numbered(numbered, host.mask(variable), host)


def select_numbered(devices: Sequence[Device], mask: str | None, host: Host) -> Selection:
    """Applies a mask (None if unset) to devices whose `mask_variable` and `mask_value` are already set."""
    if mask is None or not devices:
        return Selection(tuple(devices), "container" if host_has_others(devices, host) else None)
    return Selection(tuple(apply_mask(mask, devices)), devices[0].mask_variable)
