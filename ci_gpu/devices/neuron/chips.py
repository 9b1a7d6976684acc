"""Lists the host's chips from sysfs, and represents the partial chips that a core mask can select."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.devices.vendors import NEURON_DEVICES
from ci_gpu.model.devices import Device
from ci_gpu.model.units import GIB


class NeuronModel(NamedTuple):
    """The facts about a chip generation that sysfs does not report."""

    total_bytes: int | None = None
    pairs_cores: bool = False  # True if two physical cores form one logical core by default
    cores_per_bank: int | None = None  # how many cores share a memory bank, if known


MODELS = {
    "Inferentia": NeuronModel(8 * GIB),
    "Inferentia2": NeuronModel(32 * GIB),
    "Trainium1": NeuronModel(32 * GIB),
    "Trainium2": NeuronModel(96 * GIB, pairs_cores=True, cores_per_bank=2),
    "Trainium3": NeuronModel(144 * GIB, pairs_cores=True),
}
_PART_MARK = "-nc"  # in the UUID of a part, between the chip's UUID and the cores


def model_named(name: str | None) -> NeuronModel:
    """Returns what is known of the generation with this name."""
    return MODELS[name] if name in MODELS else NeuronModel()


class NeuronChip(NamedTuple):
    """One `/dev/neuronN`."""

    number: int
    folder: str
    uuid: str
    name: str | None
    core_count: int  # the number of physical cores

    @property
    def model(self) -> NeuronModel:
        """The known facts about the chip's generation. An unrecognized generation gets the defaults."""
        return model_named(self.name)

    @property
    def node(self) -> str:
        """The path of its device node."""
        return f"/dev/neuron{self.number}"

    def total_bytes(self, cores: Collection[int]) -> int | None:
        """Returns the memory of these physical cores, or None if they may share it with other cores."""
        model = self.model
        if model.total_bytes is None:
            return None
        cores_per_bank = self.core_count if model.cores_per_bank is None else model.cores_per_bank
        cores_by_bank = Counter(core // cores_per_bank for core in cores)
        has_whole_banks = set(cores_by_bank.values()) == {cores_per_bank}
        return model.total_bytes * len(cores) // self.core_count if has_whole_banks else None


def find_chips(host: Host) -> list[NeuronChip]:
    """Lists the chips in sysfs, including those whose node a container lacks."""
    root = host.path(NEURON_DEVICES)
    chips = []
    for number in sysfs.numbered(root, "neuron"):
        folder = f"{root}/neuron{number}"
        serial = sysfs.read_text_or_empty(f"{folder}/info/serial_number").lower()
        has_serial = re.fullmatch("[0-9a-f]{16}", serial) and int(serial, 16) != 0
        name = quantities.words(sysfs.read_text(f"{folder}/info/architecture/device_name"))
        cores = sysfs.numbered(folder, "neuron_core")  # `core_count` needs root before driver 2.28
        chips.append(
            NeuronChip(number, folder, f"neuron-{serial if has_serial else number}", name, len(cores))
        )
    uses = Counter(chip.uuid for chip in chips)
    return [
        chip if uses[chip.uuid] == 1 else chip._replace(uuid=f"{chip.uuid}-{chip.number}") for chip in chips
    ]


def part_of(device: Device, cores: Sequence[int]) -> Device:
    """Makes the device for some of a chip's physical cores, which count from 0 on each chip."""
    return device._replace(
        uuid=f"{device.uuid}{_PART_MARK}{'.'.join(map(str, cores))}",
        parent_uuid=device.uuid,
        mask_value=None,
        inventory=device.inventory | {"cores": len(cores), "partition": True, "parent": device.uuid},
    )


def cores_of(device: Device) -> Sequence[int]:
    """Returns the physical cores of a chip, or of a part of one."""
    if device.parent_uuid is None:
        return range(device.inventory.get("cores", 0))
    return [int(core) for core in device.uuid.rpartition(_PART_MARK)[2].split(".")]
