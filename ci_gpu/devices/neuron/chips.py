"""The host's chips as sysfs has them, and the parts of one that a mask of cores can leave to a job."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.devices.vendors import NEURON_DEVICES
from ci_gpu.model.devices import Device
from ci_gpu.model.units import GIB


class Model(NamedTuple):
    """What sysfs does not say of a generation of chip."""

    total_bytes: int | None = None
    pairs_cores: bool = False  # by default, two physical cores are one to the runtime
    cores_per_bank: int | None = None  # of memory, where that is known


MODELS = {
    "Inferentia": Model(8 * GIB),
    "Inferentia2": Model(32 * GIB),
    "Trainium1": Model(32 * GIB),
    "Trainium2": Model(96 * GIB, pairs_cores=True, cores_per_bank=2),
    "Trainium3": Model(144 * GIB, pairs_cores=True),
}
_PART_MARK = "-nc"


class Chip(NamedTuple):
    """One `/dev/neuronN`."""

    number: int
    folder: str
    uuid: str
    name: str | None
    core_count: int  # physical

    @property
    def model(self) -> Model:
        return MODELS.get(self.name or "", Model())

    @property
    def node(self) -> str:
        return f"/dev/neuron{self.number}"

    def total_bytes(self, cores: Collection[int]) -> int | None:
        """Of these physical cores. Unknown if they may share memory with others."""
        total_bytes = self.model.total_bytes
        bank = self.model.cores_per_bank or self.core_count
        if not (total_bytes and cores) or set(Counter(core // bank for core in cores).values()) != {bank}:
            return None
        return total_bytes * len(cores) // self.core_count


def find_chips(host: Host) -> list[Chip]:
    """Also those whose node a container lacks."""
    root = host.path(NEURON_DEVICES)
    chips = []
    for number in sysfs.numbered(root, "neuron"):
        folder = f"{root}/neuron{number}"
        serial = (sysfs.read_text(f"{folder}/info/serial_number") or "").lower()
        has_serial = re.fullmatch("[0-9a-f]{16}", serial) and int(serial, 16)
        name = quantities.words(sysfs.read_text(f"{folder}/info/architecture/device_name"))
        cores = sysfs.numbered(folder, "neuron_core")  # `core_count` needs root before driver 2.28
        chips.append(Chip(number, folder, f"neuron-{serial if has_serial else number}", name, len(cores)))
    uses = Counter(chip.uuid for chip in chips)
    return [c if uses[c.uuid] == 1 else c._replace(uuid=f"{c.uuid}-{c.number}") for c in chips]


def part_of(device: Device, cores: Sequence[int]) -> Device:
    """`cores` are physical, and count from 0 on each chip."""
    return device._replace(
        uuid=f"{device.uuid}{_PART_MARK}{'.'.join(map(str, cores))}",
        parent_uuid=device.uuid,
        mask_value=None,
        inventory=device.inventory | {"cores": len(cores), "partition": True, "parent": device.uuid},
    )


def cores_of(device: Device) -> Sequence[int]:
    if device.parent_uuid is None:
        return range(device.inventory.get("cores", 0))
    return [int(core) for core in device.uuid.rpartition(_PART_MARK)[2].split(".")]
