"""ROCm's two layers of masks. The runtime (ROCr) filters the KFD nodes, and HIP filters what is left."""

from collections.abc import Sequence

from ci_gpu.devices.amd.discovery import PCI_VENDORS
from ci_gpu.devices.amd.topology import read_topology
from ci_gpu.devices.common.masks import apply_mask, numbered_for
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device

_RUNTIME_MASK = "ROCR_VISIBLE_DEVICES"
_HIP_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # an empty value counts as unset


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies ROCR_VISIBLE_DEVICES and then HIP's mask, to devices that are in KFD order.

    A child process inherits ROCR_VISIBLE_DEVICES, so each device's `mask_value` is its index among the
    devices that ROCR_VISIBLE_DEVICES exposes.
    """
    host_with_masks = host._replace(ignore_masks=False)
    runtime_mask = host_with_masks.mask(_RUNTIME_MASK)
    hip_variable = next((name for name in _HIP_MASKS if host_with_masks.mask(name)), _HIP_MASKS[0])
    exposed = numbered_for(_RUNTIME_MASK, devices)
    if runtime_mask is not None:
        exposed = apply_mask(runtime_mask, exposed, repeat_ends_list=True)
    exposed = numbered_for(hip_variable, exposed)

    if hip_mask := host.mask(hip_variable):
        return Selection(tuple(apply_mask(hip_mask, exposed)), hip_variable)
    if host.mask(_RUNTIME_MASK) is not None:
        return Selection(tuple(exposed), _RUNTIME_MASK)
    selectable = {device.uuid: device for device in exposed}
    # When masks are ignored, a device hidden by ROCR_VISIBLE_DEVICES is still listed. It gets no
    # `mask_value`, because a child process cannot select it.
    everything = tuple(selectable.get(device.uuid, device._replace(mask_value=None)) for device in devices)
    return Selection(everything, "container" if _host_has_others(devices, host) else None)


def _host_has_others(devices: Sequence[Device], host: Host) -> bool:
    if not devices:
        return False
    topology = read_topology(host, PCI_VENDORS[devices[0].vendor])
    return len(topology.gpus) + topology.denied > len(devices)
