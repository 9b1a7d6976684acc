"""Applies NEURON_RT_VISIBLE_CORES, which counts cores and so can give a job a part of a chip."""

import re
from collections.abc import Sequence

from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.chips import MODELS, Model, find_chips, part_of
from ci_gpu.devices.neuron.numbering import Numbering, meanings_of, numberings
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device

_MASK = "NEURON_RT_VISIBLE_CORES"
_PAIRING = "NEURON_LOGICAL_NC_CONFIG"
_RANGE = re.compile(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*")


def select(devices: Sequence[Device], host: Host) -> Selection:
    if not devices:
        return Selection(())
    core_count = max(device.inventory.get("cores", 0) for device in devices)
    candidates = numberings([d.index for d in devices], core_count, _cores_per_logical(devices[0], host))
    devices = [d._replace(mask_variable=_MASK, mask_value=_mask_value(d, candidates)) for d in devices]
    if not (mask := host.mask(_MASK)):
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
    elif len(meanings) > 1:
        host.warn(f"{_MASK} may count the host's cores or the container's, so it is not applied")
        return Selection(tuple(devices), "container")
    return Selection(_narrowed(devices, meanings[0]) if meanings else (), _MASK)


def _cores_per_logical(device: Device, host: Host) -> int:
    if not MODELS.get(device.name, Model()).pairs_cores:
        return 1
    return 1 if (host.job_variable(_PAIRING) or "").strip() == "1" else 2


def _mask_value(device: Device, candidates: Sequence[Numbering]) -> str | None:
    """None if it depends on how a container counts."""
    values = {
        ",".join(str(k) for k, (chip, _) in each.items() if chip == device.index) for each in candidates
    }
    return values.pop() if len(values) == 1 else None


def _parse(mask: str) -> list[int] | None:
    cores: list[int] = []
    for entry in mask.split(","):
        match = _RANGE.fullmatch(entry)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            return None
        cores += span
    return cores


def _narrowed(devices: Sequence[Device], named: Numbering) -> tuple[Device, ...]:
    cores_by_chip: dict[int, list[int]] = {}
    for chip, cores in named.values():
        cores_by_chip.setdefault(chip, []).extend(cores)
    by_number = {device.index: device for device in devices}
    chosen = ((by_number[chip], sorted(cores)) for chip, cores in cores_by_chip.items())
    return tuple(d if len(cores) == d.inventory["cores"] else part_of(d, cores) for d, cores in chosen)
