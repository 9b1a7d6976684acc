"""The host's AMD or Hygon GPUs, as DRM and the compute driver (KFD) list them in sysfs."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host

_DRM = "sys/class/drm"
_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"


class Gpu(NamedTuple):
    """A whole card, or one partition of a card."""

    address: str  # the card's PCI address
    partition: int | None = None  # None for a whole card
    unique_id: int | None = None  # the card's serial number, which its partitions share
    render_minor: int | None = None  # the N of /dev/dri/renderDN
    card_number: int | None = None  # the N of /sys/class/drm/cardN
    folder: str | None = None  # the sysfs folder of the card's PCI device
    node_folder: str | None = None  # the sysfs folder of the KFD node
    properties: Mapping[str, int] = {}  # the contents of the KFD node's `properties` file

    @property
    def partition_number(self) -> int:
        """The partition's number. A whole card counts as its own first partition."""
        return 0 if self.partition is None else self.partition


class Topology(NamedTuple):
    """The GPUs that sysfs shows to this process."""

    gpus: list[Gpu]  # in KFD order, which is the order that mask indexes refer to
    denied: int = 0  # the number of KFD nodes that exist but that this process may not read


def read_topology(host: Host, pci_vendor: int) -> Topology:
    """Lists a vendor's GPUs: first the KFD nodes in KFD order, then the remaining cards by address."""
    cards = _cards(host, pci_vendor)
    nodes, unreadable_count = _nodes(host, pci_vendor, cards)
    if not nodes and not cards:
        return Topology([])  # any unreadable node belongs to another vendor
    if unreadable_count:
        # Leave out cards without a readable node, since they may be the denied ones.
        return Topology(nodes, denied=unreadable_count)
    addresses_with_nodes = {node.address for node in nodes}
    other_cards = [card for address, card in sorted(cards.items()) if address not in addresses_with_nodes]
    return Topology(nodes + other_cards)


def unique_id(text: object) -> int | None:
    """Parses a card's hexadecimal serial number. Returns None for all zeros or all ones, which mean unset."""
    try:
        number = int(str(text), 16)
    except ValueError:
        return None
    return number if 0 < number < 2**64 - 1 else None


def _pci_address(folder: str) -> str | None:
    return quantities.pci_address(sysfs.read_pairs(f"{folder}/uevent", "=").get("PCI_SLOT_NAME"))


def _cards(host: Host, pci_vendor: int) -> dict[str, Gpu]:
    """Returns the vendor's cards in DRM, by their PCI addresses."""
    drm = host.path(_DRM)
    minors = sysfs.numbered(drm, "renderD")
    minors_by_address = {_pci_address(f"{drm}/renderD{minor}/device"): minor for minor in minors}
    cards = {}
    for number in sysfs.numbered(drm, "card"):
        folder = f"{drm}/card{number}/device"
        if sysfs.read_text(f"{folder}/vendor") != f"{pci_vendor:#06x}":
            continue
        if address := _pci_address(folder):
            own_minors = sysfs.numbered(f"{folder}/drm", "renderD")
            cards[address] = Gpu(
                address,
                unique_id=unique_id(sysfs.read_text(f"{folder}/unique_id")),
                render_minor=own_minors[0] if own_minors else minors_by_address.get(address),
                card_number=number,
                folder=folder,
            )
    return cards


def _nodes(host: Host, pci_vendor: int, cards: Mapping[str, Gpu]) -> tuple[list[Gpu], int]:
    """Returns the vendor's GPU nodes in KFD, and the number of nodes that cannot be read.

    A node is unreadable if a device cgroup denies access to its GPU.
    """
    nodes = []
    unreadable_count = 0
    for number in sysfs.numbered(host.path(_KFD_NODES)):
        folder = host.path(f"{_KFD_NODES}/{number}")
        properties = _read_properties(folder)
        if not properties:
            unreadable_count += 1
        elif properties.get("simd_count") and properties.get("vendor_id", pci_vendor) == pci_vendor:
            nodes.append(_node(folder, properties, cards))  # a node with no SIMD units is a CPU
    nodes_by_card = Counter(node.address for node in nodes)
    for position, node in enumerate(nodes):
        if not _is_partition(node, nodes_by_card[node.address]):
            nodes[position] = node._replace(partition=None)
    return nodes, unreadable_count


def _read_properties(node_folder: str) -> dict[str, int]:
    pairs = sysfs.read_pairs(f"{node_folder}/properties", " ")
    numbers = {key: quantities.whole(text) for key, text in pairs.items()}
    return {key: number for key, number in numbers.items() if number is not None}


def _node(folder: str, properties: Mapping[str, int], cards: Mapping[str, Gpu]) -> Gpu:
    """Makes the GPU for a KFD node. `location_id` packs its PCI bus, device and function."""
    location = properties.get("location_id", 0)
    slot = f"{properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    # The function bits hold the partition number, unless a card really exists at that PCI function, as with
    # SR-IOV.
    function = location & 7
    if f"{slot}.{function}" in cards:
        address = f"{slot}.{function}"
        partition = 0
    else:
        address = f"{slot}.0"
        partition = function
    card = cards.get(address, Gpu(address))
    return card._replace(
        partition=partition,
        unique_id=properties.get("unique_id") or card.unique_id,
        render_minor=properties.get("drm_render_minor", card.render_minor),
        node_folder=folder,
        properties=properties,
    )


def _is_partition(node: Gpu, nodes_on_card: int) -> bool:
    if nodes_on_card > 1 or node.partition_number > 0:
        return True
    if node.folder is None:
        return False
    # A container that is given only the first partition sees a single node, so check the card's partition
    # mode too.
    return is_split_mode(sysfs.read_text(f"{node.folder}/current_compute_partition"))


def is_split_mode(mode: object) -> bool:
    """Whether a compute partition mode splits the card. SPX, the single partition, does not."""
    return mode in ("DPX", "TPX", "QPX", "CPX")
