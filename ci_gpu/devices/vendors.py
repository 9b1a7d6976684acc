"""The list of vendors, and how to detect each one without running any of its code."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.locate import find_first_tool, find_library, has_node
from ci_gpu.devices.common.sysfs import numbered, pci_functions, read_text
from ci_gpu.devices.common.tegra import is_jetson
from ci_gpu.model.errors import Warn

# Google's PCI vendor id, and the device ids of TPUs. The device ids are needed because Google's network and
# disk controllers have the same vendor id. The launcher has a copy of these ids.
TPU_PCI_IDS = (
    "0x1ae0",
    ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006e", "0x006f", "0x0075", "0x0076"),
)
JETSON_SOURCES = ("jetson-nvml", "jetson-sysfs")
NEURON_DEVICES = "sys/devices/virtual/neuron_device"


# PCI class code prefixes.
_DISPLAY = "0x03"
_PROCESSOR = "0x0b"
_ACCELERATOR = "0x12"
_ANY_CARD = (_DISPLAY, _PROCESSOR, _ACCELERATOR)


class PciCards(NamedTuple):
    """How to recognize a vendor's cards on the PCI bus."""

    vendor_id: str
    # The class code prefixes of its accelerators, for a vendor that also makes bridges, sound or network
    # chips.
    classes: tuple[str, ...] = ("",)


class Vendor(NamedTuple):
    """One maker of accelerators, whose code is in `ci_gpu.devices.<name>`."""

    name: str
    sources: tuple[str, ...]  # in order of preference

    # Signs that the vendor is present. If any one is found, a probe is started for the vendor.
    tools: tuple[str, ...] = ()  # names on PATH, or absolute paths
    libraries: tuple[str, ...] = ()  # sonames, or absolute paths
    nodes: tuple[str, ...] = ()  # paths under the sysroot; a trailing * matches any suffix
    drm_vendor: str | None = None  # the PCI vendor id of a card in sys/class/drm
    pci_ids: tuple[str, tuple[str, ...]] | None = None  # a PCI vendor id, and the device ids to look for
    jetson_sources: tuple[str, ...] = ()  # the subset of `sources` that is used on a Jetson, and only there

    # How its devices behave.
    # Used to distinguish a broken driver from software that is installed on a host with no such card.
    cards: PciCards | None = None
    # True if a device in use by one process is unavailable to others, however much memory is free.
    is_exclusive: bool = False
    # True if only the process that owns a device reports its figures. A device with figures is then in use,
    # even if no process is visible.
    figures_come_from_owner: bool = False
    # True if the mask must name devices with consecutive numbers.
    masks_only_neighbours: bool = False
    # An explanation for the user, for a vendor whose healthy devices may report no figures.
    why_no_figures: str | None = None

    def is_present(self, environ: Mapping[str, str], sysroot: str) -> bool:
        """Whether the host shows any sign of this vendor's hardware or software."""
        if any(has_node(os.path.join(sysroot, node)) for node in self.nodes):
            return True
        if find_first_tool(self.tools, environ):
            return True
        if any(find_library(library, environ) for library in self.libraries):
            return True
        if self.drm_vendor and _has_drm_card(self.drm_vendor, sysroot):
            return True
        if self.pci_ids and pci_functions(sysroot, *self.pci_ids):
            return True
        return self._uses_jetson_sources(sysroot)

    def sources_on(self, sysroot: str) -> tuple[str, ...]:
        """Names the sources to try on this host, in order of preference."""
        if self._uses_jetson_sources(sysroot):
            return self.jetson_sources  # the other sources would add only the system's RAM
        return tuple(source for source in self.sources if source not in self.jetson_sources)

    def _uses_jetson_sources(self, sysroot: str) -> bool:
        return bool(self.jetson_sources) and is_jetson(sysroot)


def _has_drm_card(pci_vendor: str, sysroot: str) -> bool:
    drm = os.path.join(sysroot, "sys/class/drm")
    return any(
        read_text(f"{drm}/card{number}/device/vendor") == pci_vendor for number in numbered(drm, "card")
    )


VENDORS = (
    Vendor(
        "nvidia",
        sources=(*JETSON_SOURCES, "nvml", "nvidia-smi"),
        jetson_sources=JETSON_SOURCES,
        tools=("nvidia-smi", "/usr/lib/wsl/lib/nvidia-smi"),
        libraries=("libnvidia-ml.so.1", "/usr/lib/wsl/lib/libnvidia-ml.so.1"),
        cards=PciCards("0x10de", _ANY_CARD),
    ),
    Vendor(
        "amd",
        sources=("amdsmi", "amd-sysfs", "amd-smi", "rocm-smi"),
        tools=("amd-smi", "/opt/rocm/bin/amd-smi", "rocm-smi", "/opt/rocm/bin/rocm-smi"),
        libraries=("libamd_smi.so", "/opt/rocm/lib/libamd_smi.so"),
        nodes=("dev/kfd", "sys/class/kfd/kfd/topology"),
        drm_vendor="0x1002",
        cards=PciCards("0x1002", _ANY_CARD),
    ),
    Vendor(
        "ascend",
        sources=("dcmi", "npu-smi"),
        tools=("npu-smi", "/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi"),
        libraries=(
            "libdcmi.so",
            "/usr/local/dcmi/libdcmi.so",
            "/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
        ),
        # Display devices are excluded, because the BMC of Huawei's servers is one.
        cards=PciCards("0x19e5", (_PROCESSOR, _ACCELERATOR)),
    ),
    Vendor(
        "hygon",
        sources=("hygon-sysfs", "hy-smi", "rocm-smi"),
        tools=("hy-smi", "/opt/hyhal/bin/hy-smi", "rocm-smi"),
        nodes=("dev/mkfd",),
        drm_vendor="0x1d94",
        cards=PciCards("0x1d94", _ANY_CARD),
    ),
    Vendor(
        "iluvatar",
        sources=("ixml", "ixsmi"),
        tools=("ixsmi", "/usr/local/corex/bin/ixsmi"),
        libraries=("libixml.so", "/usr/local/corex/lib64/libixml.so", "/usr/local/corex/lib/libixml.so"),
        cards=PciCards("0x1e3e"),
    ),
    Vendor(
        "mthreads",
        sources=("mtml", "mthreads-gmi"),
        tools=("mthreads-gmi",),
        libraries=("libmtml.so.2", "libmtml.so"),
        cards=PciCards("0x1ed5"),
    ),
    Vendor("intel", sources=("xpu-smi",), tools=("xpu-smi",), cards=PciCards("0x8086", (_DISPLAY,))),
    Vendor("gaudi", sources=("hl-smi",), tools=("hl-smi",), cards=PciCards("0x1da3")),
    Vendor("cambricon", sources=("cnmon",), tools=("cnmon",), cards=PciCards("0xcabc")),
    Vendor(
        "metax", sources=("mx-smi",), tools=("mx-smi", "/opt/mxdriver/bin/mx-smi"), cards=PciCards("0x9999")
    ),
    Vendor(
        "tpu",
        sources=("tpu-runtime",),
        pci_ids=TPU_PCI_IDS,
        is_exclusive=True,
        figures_come_from_owner=True,
        why_no_figures="a TPU gives figures only while a workload's runtime answers on this host",
    ),
    Vendor(
        "neuron",
        sources=("neuron-monitor", "neuron-sysfs"),
        tools=("neuron-monitor", "/opt/aws/neuron/bin/neuron-monitor"),
        nodes=(f"{NEURON_DEVICES}/neuron*",),
        is_exclusive=True,
        masks_only_neighbours=True,
    ),
    Vendor("simulated", sources=("simulated",)),  # never detected, so it is used only when named
)
VENDORS_BY_NAME = {vendor.name: vendor for vendor in VENDORS}


def known_sources(names: Sequence[str], warn: Warn) -> list[str]:
    """Returns the names that are valid source names, and warns if any name is not."""
    known = list(dict.fromkeys(source for vendor in VENDORS for source in vendor.sources))
    named = [name for name in names if name in known]
    if len(named) < len(names):
        warn(f"CI_GPU_SOURCE (--source) names an unknown source; the sources are {', '.join(known)}")
    return named


def find_sources(
    names: Sequence[str], environ: Mapping[str, str], sysroot: str
) -> dict[str, tuple[str, ...]]:
    """Returns the sources to try, by vendor: the named ones, or else those of each vendor present."""
    named = {vendor.name: tuple(source for source in vendor.sources if source in names) for vendor in VENDORS}
    if any(named.values()):
        return {vendor: sources for vendor, sources in named.items() if sources}
    present = [vendor for vendor in VENDORS if vendor.is_present(environ, sysroot)]
    return {vendor.name: vendor.sources_on(sysroot) for vendor in present}
