"""Hygon DCUs, whose driver, tools and masks are forks of AMD's."""

import re

from ci_gpu.devices.amd.from_sysfs import AmdSysfs
from ci_gpu.devices.amd.rocm_masks import select
from ci_gpu.devices.amd.rocm_tool import RocmTool, json_forms
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.source import Source
from ci_gpu.model.metrics import Reading

__all__ = ["SOURCES", "select"]


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the plain table that `hy-smi` prints, in which each value is one word.

    The table gives memory only as a percentage, so memory is left unknown.
    """
    header: list[str] = []  # empty outside the table of devices
    rows: list[DeviceRow] = []
    lines = quantities.with_plain_placeholders(text).split("\n")
    for line in lines[:-1]:  # skip an unterminated last line, which may be truncated
        words = line.split()
        if not words:
            continue
        if not rows:  # Until the first device, look for the header.
            if words[0] in ("DCU", "HCU"):
                header = words
        elif _is_heading(words) and words != header:
            header = []  # another table begins
        if header and (number := quantities.whole(words[0])) is not None:
            rows.append(_row(number, header, words))
    return rows


def _is_heading(words: list[str]) -> bool:
    return words[0].isalpha() and not re.search("[0-9]", "".join(words))


def _row(number: int, header: list[str], words: list[str]) -> DeviceRow:
    kind = header[0]  # DCU or HCU
    load_heading = f"{kind}%"
    if len(words) != len(header) or load_heading not in header:
        raise UnknownLayout("a row does not fit the table's header")
    record = dict(zip(header, words, strict=True))
    reading = Reading(
        uuid="",
        utilization=quantities.percent(record[load_heading]),
        temperature_c=quantities.celsius(record.get("Temp")),
        power_w=quantities.watts(record.get("AvgPwr")),
    )
    limit_w = quantities.power_limit_w(quantities.watts(record.get("PwrCap")))
    return DeviceRow(
        number, f"Hygon {kind}", reading, inventory=quantities.inventory_of(power_limit_w=limit_w)
    )


class HygonSysfs(AmdSysfs):
    """The `hygon-sysfs` source, which reads the same files as AMD's."""

    vendor = "hygon"


class HySmi(RocmTool):
    """The `hy-smi` source. It asks for JSON, and falls back on the plain table."""

    vendor = "hygon"
    tool = "hy-smi"
    forms = (*json_forms("hygon"), ToolForm((), parse_table))


class HygonRocmSmi(HySmi):
    """Hygon's tool when it is installed under AMD's name, `rocm-smi`."""

    tool = "rocm-smi"


SOURCES: dict[str, type[Source]] = {"hygon-sysfs": HygonSysfs, "hy-smi": HySmi, "rocm-smi": HygonRocmSmi}
