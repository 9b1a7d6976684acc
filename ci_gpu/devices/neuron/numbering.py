"""How the mask and the monitor number cores: consecutively across chips, and on some models in pairs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class PhysicalCores(NamedTuple):
    """The physical cores that make up one logical core."""

    chip_number: int
    cores: range  # counted from 0 on that chip


Numbering = dict[int, PhysicalCores]  # by logical core


def numberings(chip_numbers: Sequence[int], core_count: int, cores_per_logical: int) -> list[Numbering]:
    """Returns the ways in which the logical cores of these chips may be numbered.

    The first is the host's numbering. The second, included only if it differs, renumbers these chips from 0,
    as a container may.
    """
    logical_per_chip = core_count // cores_per_logical

    def numbering(positions: Sequence[int]) -> Numbering:
        by_logical = {}
        for position, chip_number in zip(positions, chip_numbers, strict=True):
            for logical in range(logical_per_chip):
                cores = range(logical * cores_per_logical, (logical + 1) * cores_per_logical)
                by_logical[position * logical_per_chip + logical] = PhysicalCores(chip_number, cores)
        return by_logical

    host_numbering = numbering(chip_numbers)
    container_numbering = numbering(range(len(chip_numbers)))
    return (
        [host_numbering] if host_numbering == container_numbering else [host_numbering, container_numbering]
    )


def meanings_of(cores: Collection[int], candidates: Sequence[Numbering]) -> list[Numbering]:
    """Returns the distinct mappings of these logical cores to physical cores. Two mean it is ambiguous."""
    meanings: list[Numbering] = []
    for numbering in candidates:
        if numbering.keys() >= set(cores):
            meaning = {core: numbering[core] for core in cores}
            if meaning not in meanings:
                meanings.append(meaning)
    return meanings
