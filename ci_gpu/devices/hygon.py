"""Hygon DCUs, whose driver, tools and masks are forks of AMD's."""

import re

from ci_gpu.devices.amd.from_sysfs import AmdSysfs
from ci_gpu.devices.amd.rocm_masks import select
from ci_gpu.devices.amd.rocm_tool import RocmTool, json_forms
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import Row, UnknownLayout
from ci_gpu.devices.common.tool_source import Form
from ci_gpu.devices.source import Source
from ci_gpu.model.metrics import Reading

__all__ = ["SOURCES", "select"]


def parse_table(text: str) -> list[Row]:
    """Each value is one word. Memory is there only as a percentage, which gives no figure."""
    header: list[str] = []
    rows: list[Row] = []
    lines = quantities.with_plain_placeholders(text).split("\n")
    for words in map(str.split, lines[:-1]):  # a last line with no end may have been cut
        if words[:1] in (["DCU"], ["HCU"]) and (not rows or words == header):
            header = words
        elif rows and words and words[0].isalpha() and not re.search("[0-9]", "".join(words)):
            header = []  # the title or the headings of another table
        elif header and words and (number := quantities.whole(words[0])) is not None:
            if len(words) != len(header) or f"{header[0]}%" not in header:
                raise UnknownLayout("a row does not fit the table's header")
            record = dict(zip(header, words, strict=True))
            reading = Reading(
                "",
                quantities.percent(record[f"{header[0]}%"]),
                temperature_c=quantities.celsius(record.get("Temp")),
                power_w=quantities.watts(record.get("AvgPwr")),
            )
            limit_w = quantities.power_limit_w(quantities.watts(record.get("PwrCap")))
            rows.append(
                Row(
                    number,
                    f"Hygon {header[0]}",
                    reading,
                    inventory=quantities.inventory_of(power_limit_w=limit_w),
                )
            )
    return rows


class HygonSysfs(AmdSysfs):
    vendor = "hygon"


class HySmi(RocmTool):
    vendor = "hygon"
    tool = "hy-smi"
    forms = (*json_forms("hygon"), Form((), parse_table))


class RocmSmi(HySmi):
    tool = "rocm-smi"


SOURCES: dict[str, type[Source]] = {"hygon-sysfs": HygonSysfs, "hy-smi": HySmi, "rocm-smi": RocmSmi}
