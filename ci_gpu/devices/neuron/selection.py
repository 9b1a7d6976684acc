"""Applies NEURON_RT_VISIBLE_CORES, which lists cores and so can give a job part of a chip."""

import re
from collections.abc import Sequence

from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.chips import find_chips, model_named, part_of
from ci_gpu.devices.neuron.numbering import Numbering, meanings_of, numberings
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device

_MASK = "NEURON_RT_VISIBLE_CORES"
_PAIRING = "NEURON_LOGICAL_NC_CONFIG"
_RANGE = re.compile(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*")


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Returns the chips, and the parts of chips, whose cores the mask names."""
    if not devices:
        return Selection(())
    core_count = max(device.inventory.get("cores", 0) for device in devices)
    chip_numbers = [device.index for device in devices]
    candidates = numberings(chip_numbers, core_count, _cores_per_logical(devices[0], host))
    devices = [
        device._replace(mask_variable=_MASK, mask_value=_mask_value(device, candidates)) for device in devices
    ]
    mask = host.mask(_MASK)
    if not mask:
        return Selection(tuple(devices), "container" if len(devices) < len(find_chips(host)) else None)
    cores = _parse(mask)
    if cores is None:
        host.warn(f"{_MASK} is not a list of cores such as 3-6 or 3-5,6")
        return Selection((), _MASK)
    if len(set(cores)) <= max(cores) - min(cores):
        host.warn(f"{_MASK} has a gap, which the runtime may refuse: name consecutive cores")
    meanings = meanings_of(cores, candidates)
    if not meanings:
        host.warn(f"{_MASK} names more than the {len(candidates[0])} cores that the job can have")
        return Selection((), _MASK)
    if len(meanings) > 1:
        host.warn(f"{_MASK} may count the host's cores or the container's, so it is not applied")
        return Selection(tuple(devices), "container")
    return Selection(_narrowed(devices, meanings[0]), _MASK)


def _cores_per_logical(device: Device, host: Host) -> int:
    if not model_named(device.name).pairs_cores:
        return 1
    return 1 if (host.job_variable(_PAIRING) or "").strip() == "1" else 2


def _mask_value(device: Device, candidates: Sequence[Numbering]) -> str | None:
    """Returns the mask value that selects this chip, or None if the possible core numberings disagree."""
    values = set()
    for numbering in candidates:
        cores = [core for core, physical in numbering.items() if physical.chip_number == device.index]
        values.add(",".join(map(str, cores)))
    return values.pop() if len(values) == 1 else None


def _parse(mask: str) -> list[int] | None:
    """Parses a list of cores and ranges such as `3-5,6`, or returns None if it is not one."""
    cores: list[int] = []
    for entry in mask.split(","):
        match = _RANGE.fullmatch(entry)
        if match is None:
            return None
        first, last = map(int, match.groups(default=match[1]))
        if last < first:
            return None
        cores += range(first, last + 1)
    return cores


def _narrowed(devices: Sequence[Device], named: Numbering) -> tuple[Device, ...]:
    """Returns each chip whose cores are all named, and the named part of each other chip."""
    cores_by_chip: dict[int, list[int]] = {}
    for chip, cores in named.values():
        cores_by_chip.setdefault(chip, []).extend(cores)
    by_number = {device.index: device for device in devices}
    chosen = []
    for chip, named_cores in cores_by_chip.items():
        device = by_number[chip]
        is_whole = len(named_cores) == device.inventory["cores"]
        chosen.append(device if is_whole else part_of(device, sorted(named_cores)))
    return tuple(chosen)
