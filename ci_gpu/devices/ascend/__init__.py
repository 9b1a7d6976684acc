"""Huawei Ascend NPUs. A device is a chip, and a card has one or two. The way in is `SOURCES` and `select`."""

from collections.abc import Sequence
from itertools import pairwise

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
    """Applies ASCEND_RT_VISIBLE_DEVICES as CANN, Huawei's runtime, does.

    CANN stops parsing at the first entry that is not a chip's number, and requires the numbers to be
    ascending.
    """
    selection = select_by((_MASK,), devices, host)
    mask = host.mask(_MASK)
    if mask is None:
        return selection
    by_number = {whole(device.mask_value): device for device in selection.devices}
    numbers = []
    for number in map(whole, mask.split(",")):
        if number is None or number not in by_number:
            break
        numbers.append(number)
    if any(later <= earlier for earlier, later in pairwise(numbers)):
        host.warn(f"CANN gives the job no device unless the numbers in {_MASK} rise: sort them, each once")
        numbers = []
    return selection._replace(devices=tuple(by_number[number] for number in numbers))
