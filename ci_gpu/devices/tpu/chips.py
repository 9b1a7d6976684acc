"""The host's chips, from their PCI ids."""

import os
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.vendors import TPU_PCI_IDS


class TpuModel(NamedTuple):
    """A generation of chip."""

    name: str
    devices: int = 1  # that the runtime makes of one chip, each with memory of its own
    has_accel_node: bool = False  # else it is reached through VFIO
    has_one_duty_cycle: bool = False  # for its two devices


_V2_OR_V3 = TpuModel("v2 or v3", 2, has_accel_node=True, has_one_duty_cycle=True)
_7X = TpuModel("7x", 2)
MODELS = {
    "0x0027": _V2_OR_V3,
    "0x0056": TpuModel("v4 lite", has_accel_node=True),
    "0x005e": TpuModel("v4", has_accel_node=True),
    "0x0062": TpuModel("v5p"),
    "0x0063": TpuModel("v5e"),
    "0x006e": TpuModel("v6e"),
    "0x006f": TpuModel("v6e"),
    "0x0075": _7X,
    "0x0076": _7X,
}
_NAMES_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}


class TpuChip(NamedTuple):
    """One TPU chip. The masks count these, and each is one device to ci-gpu."""

    address: str  # of its first PCI function
    model: TpuModel
    nodes: tuple[str, ...]  # empty if no driver has it

    @property
    def uuid(self) -> str:
        """An id made from its PCI address, as a chip shows no serial number."""
        return f"tpu-{self.address}"


def find_chips(sysroot: str) -> list[TpuChip]:
    """Lists the host's chips, in the order of their nodes' numbers."""
    chips: dict[str, TpuChip] = {}
    for place, (folder, device_id) in enumerate(sysfs.pci_functions(sysroot, *TPU_PCI_IDS)):
        address = os.path.basename(folder)
        model = _model(folder, device_id)
        key = address.rpartition(".")[0] if model == _7X else address  # a 7x is two functions
        chip = chips.get(key, TpuChip(address, model, ()))
        chips[key] = chip._replace(nodes=chip.nodes + _nodes(folder, model, place))
    # By length first, so that accel10 follows accel9.
    return sorted(chips.values(), key=lambda chip: [(len(node), node) for node in chip.nodes])


def _model(folder: str, device_id: str) -> TpuModel:
    model = MODELS[device_id]
    if model != _V2_OR_V3:
        return model
    subsystem = sysfs.read_text_or_empty(f"{folder}/subsystem_device")
    return model._replace(name=_NAMES_BY_SUBSYSTEM.get(subsystem, model.name))


def _nodes(folder: str, model: TpuModel, place: int) -> tuple[str, ...]:
    """Returns the node of a PCI function, if it has one. `place` is its position among the TPU functions."""
    if model.has_accel_node:
        numbers = sysfs.numbered(f"{folder}/accel", "accel")
        return (f"/dev/accel{numbers[0] if numbers else place}",)
    try:
        group = quantities.whole(os.path.basename(os.readlink(f"{folder}/iommu_group")))
    except OSError:
        group = None
    return () if group is None else (f"/dev/vfio/{group}",)
