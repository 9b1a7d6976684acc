"""Huawei Ascend NPUs. A device is a chip, and a card has one or two."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from ci_gpu.devices.ascend.dcmi import Dcmi
from ci_gpu.devices.ascend.npu_smi import NpuSmi
from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

_MASK = "ASCEND_RT_VISIBLE_DEVICES"

SOURCES: dict[str, type[Source]] = {"dcmi": Dcmi, "npu-smi": NpuSmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """CANN reads the mask as far as its first entry that is no chip's number, and only in rising order."""
    selection = select_by((_MASK,), devices, host)
    if (mask := host.mask(_MASK)) is None:
        return selection
    by_number = {whole(device.mask_value): device for device in selection.devices}
    numbers = [n or 0 for n in takewhile(by_number.__contains__, map(whole, mask.split(",")))]
    if any(later <= earlier for earlier, later in pairwise(numbers)):
        host.warn(f"CANN gives the job no device unless the numbers in {_MASK} rise: sort them, each once")
        numbers = []
    return selection._replace(devices=tuple(by_number[number] for number in numbers))
