"""Reads the CSV and JSON that vendors' tools print."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout, device_number
from ci_gpu.model.metrics import Reading

JsonObject = dict[str, Any]

_JSON_START = re.compile(r'^[\ufeff \t]*(\{\s*["}]|\[\s*[{\]])', re.MULTILINE)
_FIELD_AND_UNIT = re.compile(r"(.*?)\s*(?:\[(.*)\])?")


def read_json(text: str) -> Any:
    """Parses the first JSON document in a tool's output, skipping any warnings before it.

    Keys come back trimmed and in lower case.
    """
    start = _JSON_START.search(text)
    if not start:
        raise UnknownLayout("no JSON")
    decoder = json.JSONDecoder(object_pairs_hook=_with_plain_keys)
    try:
        return decoder.raw_decode(text, start.start(1))[0]
    except (ValueError, RecursionError):
        raise UnknownLayout("damaged JSON") from None


def _with_plain_keys(pairs: list[tuple[str, object]]) -> JsonObject:
    return {key.strip().lower(): value for key, value in pairs}


def dig(document: object, *keys: str) -> Any:
    """Follows the keys into nested JSON objects.

    Returns None if a key is missing, or if a tool has put "N/A" in place of a whole section.
    """
    for key in keys:
        if not isinstance(document, dict):
            return None
        document = document.get(key)
    return document


def objects(value: object) -> list[JsonObject]:
    """Returns a JSON value that must be a list of objects, or raises UnknownLayout."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UnknownLayout("no list of devices")
    return value


def split_csv(line: str) -> list[str]:
    """Splits a line at its commas, and strips the quotes and blanks from each cell."""
    return [cell.strip('\ufeff" \t\r') for cell in line.split(",")]


def read_query(text: str, asked: Sequence[str]) -> list[dict[str, str]]:
    """Parses the CSV output of an nvidia-smi-style `--query-…` into one dict of fields for each row.

    `asked` names the columns, unless the output has its own header.
    """
    if text[-1:].isdigit():
        text = text[: text.rfind(",") + 1]  # the last number may have been cut short
    columns = [(field, "") for field in asked]
    records = []
    for cells in map(split_csv, text.split("\n")):
        if "index" in map(str.lower, cells):
            columns = [_field_and_unit(heading) for heading in cells]
        elif len(cells) == len(columns) and any(cells):
            records.append(_record(columns, cells))
        elif quantities.whole(cells[0]) is not None:
            raise UnknownLayout(f"a row has {len(cells)} values for {len(columns)} fields")
    return records


def _field_and_unit(heading: str) -> tuple[str, str]:
    """Splits a heading such as `memory.used [MiB]`."""
    match = _FIELD_AND_UNIT.fullmatch(heading.lower())
    if match is None:
        return "", ""
    field, unit = match.groups(default="")
    return field, unit


def _record(columns: Sequence[tuple[str, str]], cells: Sequence[str]) -> dict[str, str]:
    """Maps field names to a row's cells, and appends the heading's unit to each bare number."""
    record = {}
    for (field, unit), cell in zip(columns, cells, strict=True):
        record[field] = cell + unit if cell[-1:].isdigit() else cell
    last_field, _ = columns[-1]
    ends_with_bare_power = last_field.endswith("power.draw") and cells[-1].isdigit()
    if ends_with_bare_power and "%" in "".join(cells):
        record[last_field] = ""  # the other cells have units, so this cell was truncated
    return record


def read_query_rows(text: str, asked: Sequence[str]) -> list[DeviceRow]:
    """Reads the CSV answer to a query for nvidia-smi's usual fields, as a row for each device."""
    return [_row(record) for record in read_query(text, asked)]


def _row(record: dict[str, str]) -> DeviceRow:
    reading = Reading(
        uuid="",
        utilization=quantities.percent(record.get("utilization.gpu", record.get("utilization.aip"))),
        memory_used_bytes=quantities.size_bytes(record.get("memory.used")),
        memory_total_bytes=quantities.size_bytes(record.get("memory.total")),
        temperature_c=quantities.celsius(record.get("temperature.gpu", record.get("temperature.aip"))),
        power_w=quantities.watts(record.get("board.power.draw", record.get("power.draw"))),
    )
    name = quantities.words(record.get("name"))
    uuid = quantities.words(record.get("uuid"))
    return DeviceRow(device_number(record.get("index")), name, reading, uuid)
