"""The host's chips, from their PCI ids."""

import os
from typing import NamedTuple

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.vendors import TPU_PCI_IDS


class Model(NamedTuple):
    """A generation of chip."""

    name: str
    devices: int = 1  # that the runtime makes of one chip, each with memory of its own
    has_accel_node: bool = False  # else it is reached through VFIO
    has_one_duty_cycle: bool = False  # for its two devices


_V2_OR_V3 = Model("v2 or v3", 2, has_accel_node=True, has_one_duty_cycle=True)
_7X = Model("7x", 2)
MODELS = {
    "0x0027": _V2_OR_V3,
    "0x0056": Model("v4 lite", has_accel_node=True),
    "0x005e": Model("v4", has_accel_node=True),
    "0x0062": Model("v5p"),
    "0x0063": Model("v5e"),
    "0x006e": Model("v6e"),
    "0x006f": Model("v6e"),
    "0x0075": _7X,
    "0x0076": _7X,
}
_NAMES_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}


class Chip(NamedTuple):
    """What the masks count, and what ci-gpu calls a device."""

    address: str  # of its first PCI function
    model: Model
    nodes: tuple[str, ...]  # empty if no driver has it

    @property
    def uuid(self) -> str:
        return f"tpu-{self.address}"


def find_chips(sysroot: str) -> list[Chip]:
    """In the order of their nodes' numbers."""
    chips: dict[str, Chip] = {}
    for place, (folder, device_id) in enumerate(sysfs.pci_functions(sysroot, *TPU_PCI_IDS)):
        address = os.path.basename(folder)
        model = _model(folder, device_id)
        key = address.rpartition(".")[0] if model == _7X else address  # a 7x is two functions
        chip = chips.get(key, Chip(address, model, ()))
        chips[key] = chip._replace(nodes=chip.nodes + _nodes(folder, model, place))
    return sorted(chips.values(), key=lambda chip: [(len(node), node) for node in chip.nodes])


def _model(folder: str, device_id: str) -> Model:
    model = MODELS[device_id]
    if model != _V2_OR_V3:
        return model
    subsystem = sysfs.read_text(f"{folder}/subsystem_device") or ""
    return model._replace(name=_NAMES_BY_SUBSYSTEM.get(subsystem, model.name))


def _nodes(folder: str, model: Model, place: int) -> tuple[str, ...]:
    if model.has_accel_node:
        return (f"/dev/accel{next(iter(sysfs.numbered(f'{folder}/accel', 'accel')), place)}",)
    try:
        group = quantities.whole(os.path.basename(os.readlink(f"{folder}/iommu_group")))
    except OSError:
        group = None
    return () if group is None else (f"/dev/vfio/{group}",)
