"""ZE_AFFINITY_MASK, whose entries name a card or one of its tiles."""

import re
from collections.abc import Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.masks import select_numbered
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device

MASK = "ZE_AFFINITY_MASK"
_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"


def with_tiles(card: Device, tile_count: int | None, host: Host) -> list[Device]:
    """Returns the card, followed by its tiles if it has several and a mask may name them.

    The card's `mask_value` gets an entry for each tile, from which `select` learns their number.
    """
    mask = host.mask_text(MASK)
    if not tile_count:
        # Taking a split card for a whole one would give the job its neighbour's figures.
        tile_count = 2 if "." in mask or "Max 1550" in card.name else 1
    tiles = [_tile(card, tile) for tile in range(tile_count)] if mask and tile_count > 1 else []
    return [card._replace(mask_value=",".join(map(str, range(tile_count)))), *tiles]


def _tile(card: Device, tile: int) -> Device:
    facts = dict(card.inventory, cores=None, partition=True, parent=card.uuid, chip_index=tile)
    return card._replace(
        uuid=f"{card.uuid}-t{tile}",
        parent_uuid=card.uuid,
        aliases=(),
        inventory=quantities.inventory_of(**facts),
    )


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies ZE_AFFINITY_MASK. A card whose tiles are all named is one device. An empty mask names all."""
    numbered = _numbered(devices, _counts_cards(host))
    cards = [device for device in numbered if not device.parent_uuid]
    mask = host.mask_text(MASK)
    if not mask:
        return select_numbered(cards, None, host)
    named = [device for entry in mask.split(",") if (device := _named_by(entry, numbered))]
    whole_cards: dict[str | None, Device] = {}
    for card in cards:
        tiles = [device for device in numbered if device.parent_uuid == card.uuid]
        if card in named or all(tile in named for tile in tiles):
            whole_cards[card.uuid] = card
    chosen = [whole_cards.get(device.parent_uuid, device) for device in named]
    without_repeats = {device.uuid: device for device in chosen}
    return Selection(tuple(without_repeats.values()), MASK)


def _counts_cards(host: Host) -> bool:
    """Whether the mask's numbers count cards. Level Zero counts tiles unless it is told otherwise."""
    job = host._replace(ignore_masks=False)
    if job.mask_text(_HIERARCHY).upper() == "COMPOSITE":
        return True
    return "." in job.mask_text(MASK)  # only a count of cards has entries like `0.1`


def _numbered(devices: Sequence[Device], counts_cards: bool) -> list[Device]:
    """Gives each card and tile its entry in the mask. They count from 0, as a container counts its own."""
    numbered = []
    first_tile = 0
    for position, card in enumerate(device for device in devices if not device.parent_uuid):
        tiles = range(len(card.mask_value.split(",")) if card.mask_value else 1)
        entries = [f"{position}.{tile}" if counts_cards else str(first_tile + tile) for tile in tiles]
        first_tile += len(tiles)
        numbered.append(card._replace(mask_value=str(position) if counts_cards else ",".join(entries)))
        numbered += [
            tile._replace(mask_value=entries[tile.inventory["chip_index"]])
            for tile in devices
            if tile.parent_uuid == card.uuid
        ]
    return [device._replace(mask_variable=MASK) for device in numbered]


def _named_by(entry: str, devices: Sequence[Device]) -> Device | None:
    """Returns the card or tile that an entry names. A third number, for a part of a tile, is ignored."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(?:\.[0-9]+)?", entry.strip())
    if match is None:
        return None
    by_entry = {device.mask_value: device for device in devices}
    if match[1] in by_entry:
        return by_entry[match[1]]
    return by_entry.get(match[1].removesuffix(".0"))  # on a card with one tile, `N.0` is the card
