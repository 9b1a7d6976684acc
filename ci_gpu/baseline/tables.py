"""A job's tests in a baseline: each id once, a table for each shard, and all of it one compressed text.

A table's first column steps through the ids. The others are those of `rows.py`.
"""

import base64
import io
import json
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.rows import MOST_COLUMNS, from_row, to_row, whole_number
from ci_gpu.model.units import MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.formats.json_stream import JsonReader

MAX_RESULTS = 1_500_000  # of one job: a test counts once for each run that has it
_MAX_SHARDS = 20_000
_MAX_UNPACKED_BYTES = 128 * MIB
_TOO_MANY_RESULTS = f"a job has over {MAX_RESULTS:,} results of tests"


def pack_tests(shards: Sequence[dict[str, Figures]]) -> str:
    """The text that holds these shards' tests."""
    ids = sorted({name for tests in shards for name in tests})
    tables = []
    for tests in shards:
        places = [place for place, name in enumerate(ids) if name in tests]
        steps = [later - place for place, later in pairwise([0, *places])]
        table = [steps, *zip(*(to_row(tests[ids[place]]) for place in places), strict=True)]
        tables.append(_compact(table))  # as text at once, which takes a fifth of the memory
    text = f'{{"ids":{_compact(ids)},"tables":[{",".join(tables)}]}}'
    if len(text) > _MAX_UNPACKED_BYTES:
        raise TooLarge(f"the job's tests take over {format_size(_MAX_UNPACKED_BYTES)} in a baseline")
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack_tests(text: str) -> list[dict[str, Figures]]:
    """Each shard's tests. Raises TooLarge, or for damage ValueError and its like."""
    reader = JsonReader(io.BufferedReader(io.BytesIO(_decompressed(text))), MemoryLimit())
    ids: list[str] = []
    shards: list[dict[str, Figures]] = []
    _expect(reader, "{")
    for key in reader.keys():  # noqa: SIM118 - it is no dict
        if key == "ids":
            ids = _read_ids(reader)
        elif key == "tables":
            shards = _read_tables(reader, ids)
        else:
            reader.value()
    return shards


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _decompressed(text: str) -> bytes:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES + 1)
    if len(data) > _MAX_UNPACKED_BYTES:
        raise TooLarge(f"a job's tests unpack to over {format_size(_MAX_UNPACKED_BYTES)}")
    if not unpacker.eof:
        raise ValueError("its tests are cut short")
    return data


def _expect(reader: JsonReader, bracket: str) -> None:
    if not reader.take(bracket):
        raise ValueError(f"expected {bracket!r} in its tests")


def _read_ids(reader: JsonReader) -> list[str]:
    ids = []
    _expect(reader, "[")
    for place in reader.items():
        if place == MAX_RESULTS:
            raise TooLarge(_TOO_MANY_RESULTS)
        name = reader.value()
        if not isinstance(name, str):
            raise ValueError("a test's id is not text")
        ids.append(name)
    return ids


def _read_tables(reader: JsonReader, ids: Sequence[str]) -> list[dict[str, Figures]]:
    shards = []
    result_count = 0
    _expect(reader, "[")
    for place in reader.items():
        if place == _MAX_SHARDS:
            raise TooLarge(f"a job has over {_MAX_SHARDS:,} shards")
        steps, *columns = _read_columns(reader)
        result_count += len(steps)
        if result_count > MAX_RESULTS:
            raise TooLarge(_TOO_MANY_RESULTS)
        rows = zip(accumulate(map(whole_number, steps)), *columns, strict=True)
        shards.append({ids[id_place]: from_row(row) for id_place, *row in rows})
    return shards


def _read_columns(reader: JsonReader) -> list[list[Any]]:
    columns = []
    _expect(reader, "[")
    for place in reader.items():
        column = reader.value()
        if place > MOST_COLUMNS or not isinstance(column, list):
            raise ValueError("a table of tests has the wrong columns")
        columns.append(column)
    return columns
