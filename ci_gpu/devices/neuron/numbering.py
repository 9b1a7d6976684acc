"""How the mask and the monitor count cores: straight through the chips, and perhaps in pairs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class PhysicalCores(NamedTuple):
    """The physical cores that make up one logical core."""

    chip_number: int
    cores: range  # counted from 0 on that chip


Numbering = dict[int, PhysicalCores]  # by logical core


def numberings(chip_numbers: Sequence[int], core_count: int, cores_per_logical: int) -> list[Numbering]:
    """Returns the ways in which the logical cores of these chips may be numbered.

    The first is the host's. If it differs, the second counts these chips from 0, as a container may.
    """
    logical_per_chip = core_count // cores_per_logical

    def numbering(places: Sequence[int]) -> Numbering:
        by_logical = {}
        for place, chip_number in zip(places, chip_numbers, strict=True):
            for logical in range(logical_per_chip):
                cores = range(logical * cores_per_logical, (logical + 1) * cores_per_logical)
                by_logical[place * logical_per_chip + logical] = PhysicalCores(chip_number, cores)
        return by_logical

    of_host = numbering(chip_numbers)
    of_container = numbering(range(len(chip_numbers)))
    return [of_host] if of_host == of_container else [of_host, of_container]


def meanings_of(cores: Collection[int], candidates: Sequence[Numbering]) -> list[Numbering]:
    """Returns each different thing that these logical cores can mean. With two, there is no telling."""
    meanings: list[Numbering] = []
    for numbering in candidates:
        if numbering.keys() >= set(cores):
            meaning = {core: numbering[core] for core in cores}
            if meaning not in meanings:
                meanings.append(meaning)
    return meanings
