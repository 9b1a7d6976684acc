"""Google TPUs. The way in is `SOURCES` and `select`.

Nothing here loads libtpu or opens a device node: a chip has one owner, which must be the job.
"""

from collections.abc import Sequence

from ci_gpu.devices.common.masks import apply_mask, numbered_for
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.devices.tpu.chips import find_chips
from ci_gpu.devices.tpu.source import TpuRuntime
from ci_gpu.model.devices import Device

_MASK = "TPU_VISIBLE_CHIPS"
_OLD_MASK = "TPU_VISIBLE_DEVICES"

SOURCES: dict[str, type[Source]] = {"tpu-runtime": TpuRuntime}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies TPU_VISIBLE_CHIPS, or else the older TPU_VISIBLE_DEVICES. An empty value counts as unset."""
    numbered = numbered_for(_MASK, devices)
    variable = next((name for name in (_MASK, _OLD_MASK) if host.mask(name)), None)
    if variable is None:
        is_subset = len(devices) < len(find_chips(host.sysroot))
        return Selection(tuple(numbered), "container" if is_subset else None)
    if variable == _OLD_MASK and any(device.inventory.get("architecture") == "7x" for device in devices):
        host.warn(f"{_OLD_MASK} may not count chips on a TPU 7x, and is read as if it did; set {_MASK}")
    return Selection(tuple(apply_mask(host.mask_text(variable), numbered)), variable)
