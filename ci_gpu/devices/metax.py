"""MetaX GPUs, through the `mx-smi` table."""

import re
from collections.abc import Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import Row, UnknownLayout, device_number, made_id
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.sysfs import render_nodes
from ci_gpu.devices.common.tables import PAIR, Column, Record, Table, used_and_total_bytes
from ci_gpu.devices.common.tool_source import Form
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
_SLICES = Table(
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


def parse_table(text: str) -> list[Row]:
    """A container sees its own slices. Where there is just one of a GPU, that is the job's device."""
    slices, warnings = _slices(text)
    lone = {number: records[0] for number, records in slices.items() if len(records) == 1}

    def as_of_its_gpu(process: re.Match[str]) -> str:
        is_a_siblings = int(process[2]) in lone and lone[int(process[2])]["slice"] != process[3]
        return "" if is_a_siblings else process[1] + process[4]

    rows = read_smi_table(_SLICES_PROCESS.sub(as_of_its_gpu, text), _COLUMNS, runtime_label="MACA Version")
    return [
        _as_slice(row, lone[row.number], warnings)
        if row.number in lone
        else _as_shared(row)
        if row.number in slices or row.is_shared
        else row
        for row in rows
    ]


def _slices(text: str) -> tuple[dict[int, list[Record]], tuple[str, ...]]:
    """By the GPU's number, with the warnings about their table."""
    slices: dict[int, list[Record]] = {}
    try:
        table = _SLICES.read(text)
        for record in table.records:
            slices.setdefault(device_number(record.get("number")), []).append(record)
    except UnknownLayout:
        return {}, ()
    return slices, table.warnings


def _as_slice(card: Row, record: Record, warnings: tuple[str, ...]) -> Row:
    """The card's row covers all of its tenants, so none of its figures is kept."""
    parent = made_id(card, "metax")
    facts = dict(card.inventory, power_limit_w=None, partition=True, parent=parent)
    return card._replace(
        reading=Reading(
            "", quantities.percent(record.get("load")), *used_and_total_bytes(record.get("memory"))
        ),
        uuid=f"{parent}-s{record['slice']}",
        inventory=quantities.inventory_of(**facts),
        warnings=warnings,
    )


def _as_shared(card: Row) -> Row:
    warning = f"shows GPU {card.number} as sliced, so its figures cover all slices and may be a neighbour's"
    return card._replace(warnings=(*card.warnings, warning))


class MxSmi(PolledSource):
    vendor = "metax"
    tool = "mx-smi"
    forms = (Form((), parse_table),)

    def describe(self, rows: list[Row]) -> list[Device]:
        return [
            device._replace(
                aliases=render_nodes(self.host, device), parent_uuid=device.inventory.get("parent")
            )
            for device in super().describe(rows)
        ]


SOURCES: dict[str, type[Source]] = {"mx-smi": MxSmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    return select_by(("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), devices, host)
