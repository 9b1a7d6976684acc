"""The variables that show a command the chosen devices and no others."""

from collections.abc import Iterable, Mapping, Sequence

from ci_gpu.model.devices import Device

_CUDA_MASK = "CUDA_VISIBLE_DEVICES"
_OVERRIDES = ("CI_GPU_DEVICES", "CI_GPU_ALL_DEVICES")  # with these, a ci-gpu inside would ignore the mask
_NO_DEVICE = "-1"  # an empty mask means every device to several vendors


def mask_for(chosen: Sequence[Device]) -> tuple[str, str]:
    """The variable and its value. Numbers go in rising order, which Ascend requires."""
    entries = ",".join(device.mask_value or "" for device in chosen).split(",")
    if all(entry.isdecimal() for entry in entries):
        entries.sort(key=int)
    return chosen[0].mask_variable or "", ",".join(entries)


def masked_environment(
    environ: Mapping[str, str], chosen: Sequence[Device], everything: Iterable[Device]
) -> dict[str, str]:
    variable, value = mask_for(chosen)
    masked = {name: text for name, text in environ.items() if name not in _OVERRIDES}
    if environ.get(variable) and environ.get(_CUDA_MASK) == environ[variable]:
        masked[_CUDA_MASK] = value  # frameworks refuse to start when their vendor's mask and CUDA's differ
    if strangers := [device for device in everything if device.vendor != chosen[0].vendor]:
        masked |= {device.mask_variable: _NO_DEVICE for device in strangers if device.mask_variable}
        masked["CI_GPU_DEVICES"] = ",".join(device.uuid for device in chosen)  # two vendors may share a mask
    return masked | {variable: value}
