"""Builds the environment variables that restrict a command to the chosen devices."""

from collections.abc import Iterable, Mapping, Sequence

from ci_gpu.model.devices import Device

_CUDA_MASK = "CUDA_VISIBLE_DEVICES"
_OVERRIDES = ("CI_GPU_DEVICES", "CI_GPU_ALL_DEVICES")  # these make a nested ci-gpu ignore the mask
_NO_DEVICE = "-1"  # several vendors treat an empty mask as all devices


def mask_for(chosen: Sequence[Device]) -> tuple[str, str]:
    """Returns the variable and the value that select these devices. Each must have a known mask."""
    variable = chosen[0].mask_variable
    assert variable is not None, "such a device does not qualify"
    entries = ",".join(device.mask_value for device in chosen if device.mask_value).split(",")
    if all(entry.isdecimal() for entry in entries):
        entries.sort(key=int)  # Ascend requires ascending order
    return variable, ",".join(entries)


def masked_environment(
    environ: Mapping[str, str], chosen: Sequence[Device], everything: Iterable[Device]
) -> dict[str, str]:
    """Returns the environment for a command that must see only the `chosen` devices out of `everything`."""
    variable, value = mask_for(chosen)
    masked = {name: text for name, text in environ.items() if name not in _OVERRIDES}
    earlier_value = environ.get(variable)
    if earlier_value and environ.get(_CUDA_MASK) == earlier_value:
        masked[_CUDA_MASK] = value  # frameworks refuse to start when their vendor's mask and CUDA's differ
    if of_other_vendors := [device for device in everything if device.vendor != chosen[0].vendor]:
        masked |= {device.mask_variable: _NO_DEVICE for device in of_other_vendors if device.mask_variable}
        masked["CI_GPU_DEVICES"] = ",".join(device.uuid for device in chosen)  # two vendors may share a mask
    return masked | {variable: value}
