"""Iluvatar GPUs, whose library and tool follow NVIDIA's. The way in is `SOURCES` and `select`."""

from collections.abc import Sequence

from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.host import Host
from ci_gpu.devices.iluvatar.ixml import Ixml
from ci_gpu.devices.iluvatar.ixsmi import Ixsmi
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

SOURCES: dict[str, type[Source]] = {"ixml": Ixml, "ixsmi": Ixsmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies CUDA_VISIBLE_DEVICES, which Iluvatar's runtime also reads."""
    return select_by(("CUDA_VISIBLE_DEVICES",), devices, host)
