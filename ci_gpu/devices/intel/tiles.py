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
    """The card, with an entry for each tile as its mask value, and its tiles if a mask may name them."""
    mask = host.mask(MASK) or ""
    # Taking a split card for a whole one would give the job its neighbour's figures.
    tile_count = tile_count or (2 if "." in mask or "Max 1550" in card.name else 1)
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
    """A card whose tiles are all named is one device. An empty mask selects all."""
    numbered = _numbered(devices, _counts_cards(host))
    cards = [device for device in numbered if not device.parent_uuid]
    if not (mask := (host.mask(MASK) or "").strip()):
        return select_numbered(cards, None, host)
    named = [device for entry in mask.split(",") if (device := _named_by(entry, numbered))]
    whole = {
        card.uuid: card
        for card in cards
        if card in named or all(tile in named for tile in numbered if tile.parent_uuid == card.uuid)
    }
    chosen = (whole.get(device.parent_uuid or "", device) for device in named)
    return Selection(tuple({device.uuid: device for device in chosen}.values()), MASK)


def _counts_cards(host: Host) -> bool:
    """Level Zero counts tiles unless it is told otherwise. Only a count of cards has entries like `0.1`."""
    job = host._replace(ignore_masks=False)
    return (job.mask(_HIERARCHY) or "").strip().upper() == "COMPOSITE" or "." in (job.mask(MASK) or "")


def _numbered(devices: Sequence[Device], counts_cards: bool) -> list[Device]:
    """Numbered anew, since a container counts its own cards from 0."""
    numbered = []
    first_tile = 0
    for position, card in enumerate(device for device in devices if not device.parent_uuid):
        tiles = range(len((card.mask_value or "").split(",")))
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
    """A third number, for a part of a tile, is dropped. On a card with one tile, `N.0` is the card."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(?:\.[0-9]+)?", entry.strip())
    by_entry = {device.mask_value: device for device in devices}
    return (by_entry.get(match[1]) or by_entry.get(match[1].removesuffix(".0"))) if match else None
