"""Finds the host's TPU chips by their PCI ids."""

import os
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.vendors import TPU_PCI_IDS


class TpuModel(NamedTuple):
    """A generation of chip."""

    name: str
    devices: int = 1  # how many runtime devices one chip has, each with its own memory
    has_accel_node: bool = False  # True if the node is /dev/accelN, False if the chip uses VFIO
    has_one_duty_cycle: bool = False  # True if the chip's two devices share one duty cycle figure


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
    """One TPU chip. Mask indexes refer to chips, and ci-gpu treats each chip as one device."""

    address: str  # the address of its first PCI function
    model: TpuModel
    nodes: tuple[str, ...]  # its device nodes; empty if no driver is bound

    @property
    def uuid(self) -> str:
        """An id made from its PCI address, as a chip shows no serial number."""
        return f"tpu-{self.address}"


def find_chips(sysroot: str) -> list[TpuChip]:
    """Lists the host's chips, in the order of their nodes' numbers."""
    chips: dict[str, TpuChip] = {}
    for position, (folder, device_id) in enumerate(sysfs.pci_functions(sysroot, *TPU_PCI_IDS)):
        address = os.path.basename(folder)
        model = _model(folder, device_id)
        key = address.rpartition(".")[0] if model == _7X else address  # a 7x chip has two PCI functions
        chip = chips.get(key, TpuChip(address, model, ()))
        chips[key] = chip._replace(nodes=chip.nodes + _nodes(folder, model, position))
    # By length first, so that accel10 follows accel9.
    return sorted(chips.values(), key=lambda chip: [(len(node), node) for node in chip.nodes])


def _model(folder: str, device_id: str) -> TpuModel:
    model = MODELS[device_id]
    if model != _V2_OR_V3:
        return model
    subsystem = sysfs.read_text_or_empty(f"{folder}/subsystem_device")
    return model._replace(name=_NAMES_BY_SUBSYSTEM.get(subsystem, model.name))


def _nodes(folder: str, model: TpuModel, position: int) -> tuple[str, ...]:
    """Returns a PCI function's node, if it has one. `position` is its index among the TPU functions."""
    if model.has_accel_node:
        numbers = sysfs.numbered(f"{folder}/accel", "accel")
        return (f"/dev/accel{numbers[0] if numbers else position}",)
    try:
        group = quantities.whole(os.path.basename(os.readlink(f"{folder}/iommu_group")))
    except OSError:
        group = None
    return () if group is None else (f"/dev/vfio/{group}",)
