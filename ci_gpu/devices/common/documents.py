"""Reads the CSV and JSON that vendors' tools print."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import Row, UnknownLayout, device_number
from ci_gpu.model.metrics import Reading

_JSON_START = re.compile(r'^[\ufeff \t]*(\{\s*["}]|\[\s*[{\]])', re.MULTILINE)
_FIELD_AND_UNIT = re.compile(r"(.*?)\s*(?:\[(.*)\])?")


def read_json(text: str) -> Any:
    """The first document, past any warnings. Keys come back trimmed and in lower case."""
    start = _JSON_START.search(text)
    if not start:
        raise UnknownLayout("no JSON")
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: {k.strip().lower(): v for k, v in pairs})
    try:
        return decoder.raw_decode(text, start.start(1))[0]
    except (ValueError, RecursionError):
        raise UnknownLayout("damaged JSON") from None


def dig(document: Any, *keys: str) -> Any:
    """None if any step is missing, or is "N/A" in place of a section."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def objects(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UnknownLayout("no list of devices")
    return value


def split_csv(line: str) -> list[str]:
    return [cell.strip('\ufeff" \t\r') for cell in line.split(",")]


def read_query(text: str, asked: Sequence[str]) -> list[dict[str, str]]:
    """The answer to a `--query-…` in nvidia-smi's manner. A header, if there is one, overrides `asked`."""
    if text[-1:].isdigit():
        text = text[: text.rfind(",") + 1]  # the last number may have been cut short
    fields = [(field, "") for field in asked]
    records = []
    for cells in map(split_csv, text.split("\n")):
        if "index" in map(str.lower, cells):
            matches = [_FIELD_AND_UNIT.fullmatch(cell.lower()) for cell in cells]
            fields = [(match[1], match[2] or "") if match else ("", "") for match in matches]
        elif len(cells) == len(fields) and any(cells):
            if cells[-1].isdigit() and fields[-1][0].endswith("power.draw") and "%" in "".join(cells):
                cells[-1] = ""  # the others have their units, so this one was cut short
            records.append(
                {
                    field: cell + unit if cell[-1:].isdigit() else cell
                    for (field, unit), cell in zip(fields, cells, strict=True)
                }
            )
        elif quantities.whole(cells[0]) is not None:
            raise UnknownLayout(f"a row has {len(cells)} values for {len(fields)} fields")
    return records


def read_query_rows(text: str, asked: Sequence[str]) -> list[Row]:
    def row(record: dict[str, str]) -> Row:
        reading = Reading(
            "",
            quantities.percent(record.get("utilization.gpu", record.get("utilization.aip"))),
            quantities.size_bytes(record.get("memory.used")),
            quantities.size_bytes(record.get("memory.total")),
            quantities.celsius(record.get("temperature.gpu", record.get("temperature.aip"))),
            quantities.watts(record.get("board.power.draw", record.get("power.draw"))),
        )
        name = quantities.words(record.get("name"))
        uuid = quantities.words(record.get("uuid"))
        return Row(device_number(record.get("index")), name, reading, uuid)

    return [row(record) for record in read_query(text, asked)]
