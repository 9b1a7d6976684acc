"""Applies ZE_AFFINITY_MASK, whose entries name an Intel card or one of its tiles.

Level Zero numbers devices in one of two ways. In the flat hierarchy, which is the default, an entry is a
tile's index among the tiles of all cards. In the composite hierarchy, `N` is card N and `N.M` is tile M of
card N.
"""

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
    """Returns the card, followed by its tiles if it has several and the mask is set.

    A card's `mask_value` is the mask that selects the whole card, which in the flat hierarchy lists all of
    its tiles, such as "0,1". The value set here is provisional: `select` takes only the tile count from it,
    and then renumbers the tiles across all cards.
    """
    mask = host.mask_text(MASK)
    if not tile_count:
        # The tool did not report a tile count. Assume two tiles if the mask names a tile or the model is
        # known to have two. Otherwise the figures for a job's one tile could include another job's tile.
        tile_count = 2 if "." in mask or "Max 1550" in card.name else 1
    tiles = [_tile(card, tile) for tile in range(tile_count)] if mask and tile_count > 1 else []
    all_tiles_mask = ",".join(map(str, range(tile_count)))
    return [card._replace(mask_value=all_tiles_mask), *tiles]


def _tile(card: Device, tile: int) -> Device:
    facts = dict(card.inventory, cores=None, partition=True, parent=card.uuid, chip_index=tile)
    return card._replace(
        uuid=f"{card.uuid}-t{tile}",
        parent_uuid=card.uuid,
        aliases=(),
        inventory=quantities.inventory_of(**facts),
    )


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies ZE_AFFINITY_MASK. An empty mask selects every card.

    If the mask names all of a card's tiles, the card is returned as one device in place of its tiles.
    """
    numbered = _with_mask_values(devices, _is_composite_hierarchy(host))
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


def _is_composite_hierarchy(host: Host) -> bool:
    """Whether the mask uses the composite hierarchy, in which its indexes refer to cards and not tiles."""
    host_with_masks = host._replace(ignore_masks=False)
    if host_with_masks.mask_text(_HIERARCHY).upper() == "COMPOSITE":
        return True
    return "." in host_with_masks.mask_text(MASK)  # entries like `0.1` exist only in the composite hierarchy


def _with_mask_values(devices: Sequence[Device], is_composite: bool) -> list[Device]:
    """Sets the `mask_value` of each card and tile.

    Cards are numbered by list position and not by their host index, because a container renumbers its cards
    from 0.
    """
    numbered = []
    first_tile_index = 0
    for position, card in enumerate(device for device in devices if not device.parent_uuid):
        tiles = range(_tile_count(card))
        entries = [f"{position}.{tile}" if is_composite else str(first_tile_index + tile) for tile in tiles]
        first_tile_index += len(tiles)
        numbered.append(card._replace(mask_value=str(position) if is_composite else ",".join(entries)))
        numbered += [
            tile._replace(mask_value=entries[tile.inventory["chip_index"]])
            for tile in devices
            if tile.parent_uuid == card.uuid
        ]
    return [device._replace(mask_variable=MASK) for device in numbered]


def _tile_count(card: Device) -> int:
    """Returns how many tiles a card has, from the provisional `mask_value` that `with_tiles` set."""
    return len(card.mask_value.split(",")) if card.mask_value else 1


def _named_by(entry: str, devices: Sequence[Device]) -> Device | None:
    """Returns the card or tile that an entry names. A third number, for a part of a tile, is ignored."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(?:\.[0-9]+)?", entry.strip())
    if match is None:
        return None
    by_entry = {device.mask_value: device for device in devices}
    if match[1] in by_entry:
        return by_entry[match[1]]
    return by_entry.get(match[1].removesuffix(".0"))  # on a card with one tile, `N.0` is the card
