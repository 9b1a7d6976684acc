"""Moore Threads GPUs. The way in is `SOURCES` and `select`."""

from collections.abc import Sequence

from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.host import Host
from ci_gpu.devices.mthreads.gmi import Gmi
from ci_gpu.devices.mthreads.mtml import Mtml
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

_MASK = "MUSA_VISIBLE_DEVICES"

SOURCES: dict[str, type[Source]] = {"mtml": Mtml, "mthreads-gmi": Gmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies MUSA_VISIBLE_DEVICES. The vendor's own images set it to `all`, which narrows nothing."""
    if host.mask_text(_MASK).lower() == "all":
        host = host._replace(ignore_masks=True)
    return select_by((_MASK,), devices, host)
