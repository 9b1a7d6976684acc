"""How the mask and the monitor count cores: straight through the chips, and perhaps in pairs."""

from collections.abc import Collection, Sequence

Numbering = dict[int, tuple[int, range]]  # by logical core: its chip's number, and its physical cores there


def numberings(chip_numbers: Sequence[int], core_count: int, cores_per_logical: int) -> list[Numbering]:
    """The host's, and where it differs the one that counts these chips from 0, as a container may."""
    per_chip = core_count // cores_per_logical

    def counted(places: Sequence[int]) -> Numbering:
        return {
            place * per_chip + core: (number, range(core * cores_per_logical, (core + 1) * cores_per_logical))
            for place, number in zip(places, chip_numbers, strict=True)
            for core in range(per_chip)
        }

    hosts = counted(chip_numbers)
    own = counted(range(len(chip_numbers)))
    return [hosts] if hosts == own else [hosts, own]


def meanings_of(cores: Collection[int], candidates: Sequence[Numbering]) -> list[Numbering]:
    """What these cores can mean. There is no telling between two."""
    meanings = [{core: each[core] for core in cores} for each in candidates if each.keys() >= set(cores)]
    return meanings[:1] if meanings[:1] == meanings[1:] else meanings
