"""The host's AMD or Hygon GPUs, as DRM and the compute driver (KFD) list them in sysfs."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host

_DRM = "sys/class/drm"
_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"


class Gpu(NamedTuple):
    """A whole card, or one partition of a card."""

    address: str  # the card's
    partition: int | None = None
    unique_id: int | None = None  # the card's, so its partitions share it
    render_minor: int | None = None
    card_number: int | None = None  # the N of /sys/class/drm/cardN
    folder: str | None = None  # the card's PCI device
    node_folder: str | None = None
    properties: Mapping[str, int] = {}  # of its KFD node


class Topology(NamedTuple):
    """What sysfs lists, and which of it this process may open."""

    gpus: list[Gpu]  # in KFD order, which is the order that masks count in
    denied: int = 0  # GPUs that the kernel shows and keeps from this process


def read_topology(host: Host, pci_vendor: int) -> Topology:
    cards = _cards(host, pci_vendor)
    nodes, unreadable = _nodes(host, pci_vendor, cards)
    computing = {node.address for node in nodes}
    rest = [card for address, card in sorted(cards.items()) if address not in computing]
    if unreadable:
        return Topology(nodes, unreadable if nodes or rest else 0)
    return Topology(nodes + rest)


def unique_id(text: object) -> int | None:
    try:
        number = int(str(text), 16)
    except ValueError:
        return None
    return number if 0 < number < 2**64 - 1 else None


def _slot(folder: str) -> str | None:
    return quantities.pci_address(sysfs.read_pairs(f"{folder}/uevent", "=").get("PCI_SLOT_NAME"))


def _cards(host: Host, pci_vendor: int) -> dict[str, Gpu]:
    drm = host.path(_DRM)
    render_minors = {_slot(f"{drm}/renderD{minor}/device"): minor for minor in sysfs.numbered(drm, "renderD")}
    cards = {}
    for number in sysfs.numbered(drm, "card"):
        folder = f"{drm}/card{number}/device"
        if sysfs.read_text(f"{folder}/vendor") == f"{pci_vendor:#06x}" and (address := _slot(folder)):
            minor = next(iter(sysfs.numbered(f"{folder}/drm", "renderD")), render_minors.get(address))
            serial = unique_id(sysfs.read_text(f"{folder}/unique_id"))
            cards[address] = Gpu(address, None, serial, minor, number, folder)
    return cards


def _nodes(host: Host, pci_vendor: int, cards: Mapping[str, Gpu]) -> tuple[list[Gpu], int]:
    """The readable GPU nodes, and how many were not. The kernel refuses those that a device cgroup denies."""
    nodes = []
    unreadable = 0
    for number in sysfs.numbered(host.path(_KFD_NODES)):
        folder = host.path(f"{_KFD_NODES}/{number}")
        pairs = sysfs.read_pairs(f"{folder}/properties", " ")
        properties = {
            key: value for key, text in pairs.items() if (value := quantities.whole(text)) is not None
        }
        unreadable += not properties
        if properties.get("simd_count") and properties.get("vendor_id", pci_vendor) == pci_vendor:
            nodes.append(_node(folder, properties, cards))
    sharing = Counter(node.address for node in nodes)
    return [
        node if _is_part(node, sharing[node.address]) else node._replace(partition=None) for node in nodes
    ], unreadable


def _node(folder: str, properties: Mapping[str, int], cards: Mapping[str, Gpu]) -> Gpu:
    location = properties.get("location_id", 0)
    slot = f"{properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    # The function bits hold the partition, unless a card really has that function, as an SR-IOV one may.
    function = location & 7
    address, partition = (
        (f"{slot}.{function}", 0) if f"{slot}.{function}" in cards else (f"{slot}.0", function)
    )
    card = cards.get(address, Gpu(address))
    return card._replace(
        partition=partition,
        unique_id=properties.get("unique_id") or card.unique_id,
        render_minor=properties.get("drm_render_minor", card.render_minor),
        node_folder=folder,
        properties=properties,
    )


def _is_part(node: Gpu, nodes_on_card: int) -> bool:
    """A container that is given only the first partition sees one node, so the card's mode is asked too."""
    mode = node.folder and sysfs.read_text(os.path.join(node.folder, "current_compute_partition"))
    return nodes_on_card > 1 or bool(node.partition) or is_split_mode(mode)


def is_split_mode(mode: object) -> bool:
    return mode in ("DPX", "TPX", "QPX", "CPX")
