"""MetaX GPUs, through the `mx-smi` table."""

import re
from collections.abc import Sequence
from functools import partial

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.common.pci_device import render_nodes
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout, device_number, generated_id
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import PAIR, Column, Record, TableReader, used_and_total_bytes
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading

_COLUMNS = {
    "GPU": Column("number"),
    "Board": Column("card"),
    "Persist-M": Column(),
    "sGPU-M": Column("slicing"),
    "Power": Column("power"),
}
_SLICES = TableReader(
    {
        "Minor": Column(),
        "GPU": Column("number"),
        "sGPU-Id": Column("slice"),
        "Compute": Column(),
        "Vram Quota": Column("memory", PAIR),
        "sGPU-Util": Column("load"),
    },
    key="slice",
    metrics={"utilization": ("load",), "memory": ("memory",)},
)
_SLICES_PROCESS = re.compile(r"^(\|\s*([0-9]+))-s([0-9]+)(\s.*\n)", re.MULTILINE)  # 0-s1 is slice 1 of GPU 0


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the tables that `mx-smi` prints.

    A container sees only its own slices. So if a GPU shows exactly one slice, that slice is the job's device.
    """
    slices, warnings = _slices(text)
    lone_slices = {number: records[0] for number, records in slices.items() if len(records) == 1}
    text = _SLICES_PROCESS.sub(partial(_as_process_of_gpu, lone_slices), text)
    rows = []
    for card in read_smi_table(text, _COLUMNS, runtime_label="MACA Version"):
        if card.number in lone_slices:
            rows.append(_as_slice(card, lone_slices[card.number], warnings))
        elif card.number in slices or card.is_shared:
            rows.append(_as_shared(card))
        else:
            rows.append(card)
    return rows


def _as_process_of_gpu(lone_slices: dict[int, Record], process: re.Match[str]) -> str:
    """Rewrites a slice's process row to name the GPU instead. Drops the rows of other jobs' slices."""
    start, gpu_number, slice_number, rest = process.groups()
    own_slice = lone_slices.get(int(gpu_number))
    if own_slice is not None and own_slice["slice"] != slice_number:
        return ""
    return start + rest


def _slices(text: str) -> tuple[dict[int, list[Record]], tuple[str, ...]]:
    """Returns the slice records by GPU number, and any warnings about the slice table."""
    slices: dict[int, list[Record]] = {}
    try:
        table = _SLICES.read(text)
        for record in table.records:
            slices.setdefault(device_number(record.get("number")), []).append(record)
    except UnknownLayout:
        return {}, ()
    return slices, table.warnings


def _as_slice(card: DeviceRow, record: Record, warnings: tuple[str, ...]) -> DeviceRow:
    """Turns a card's row into a slice's row. The card's figures cover all tenants, so they are dropped."""
    parent = generated_id(card, "metax")
    facts = dict(card.inventory, power_limit_w=None, partition=True, parent=parent)
    used_bytes, total_bytes = used_and_total_bytes(record.get("memory"))
    reading = Reading(
        uuid="",
        utilization=quantities.percent(record.get("load")),
        memory_used_bytes=used_bytes,
        memory_total_bytes=total_bytes,
    )
    return card._replace(
        reading=reading,
        uuid=f"{parent}-s{record['slice']}",
        inventory=quantities.inventory_of(**facts),
        warnings=warnings,
    )


def _as_shared(card: DeviceRow) -> DeviceRow:
    """Adds the warning for a sliced card on which the job's slice is unknown."""
    warning = f"shows GPU {card.number} as sliced, so its figures cover all slices and may be a neighbour's"
    return card._replace(warnings=(*card.warnings, warning))


class MxSmi(PolledSource):
    """The `mx-smi` source."""

    vendor = "metax"
    tool = "mx-smi"
    forms = (ToolForm((), parse_table),)

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Lists the devices, with their render nodes and each slice's parent."""
        return [
            device._replace(
                aliases=render_nodes(self.host, device), parent_uuid=device.inventory.get("parent")
            )
            for device in super().describe(rows)
        ]


SOURCES: dict[str, type[Source]] = {"mx-smi": MxSmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies MACA_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES."""
    return select_by(("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), devices, host)
