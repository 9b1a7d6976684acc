"""A job's tests in a baseline: each id once, a table for each shard, and all of it one compressed text.

A table's first column steps through the ids. The others are figures, in milliseconds or MiB.
"""

import base64
import io
import json
import sys
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ci_gpu.baseline.figures import Figures
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.json_stream import JsonReader
from ci_gpu.units import MIB, format_size

MAX_RESULTS = 1_500_000  # of one job: a test counts once for each run that has it
_MAX_SHARDS = 20_000
_MAX_UNPACKED_BYTES = 128 * MIB
_MAX_FIGURE = 1 << 43  # in MiB, this is all that 64 bits hold
_COLUMN_COUNT = 6
_TOO_MANY_RESULTS = f"a job has over {MAX_RESULTS:,} results of tests"


def pack_tests(shards: Sequence[dict[str, Figures]]) -> str:
    """The text that holds these shards' tests."""
    ids = sorted({name for tests in shards for name in tests})
    tables = []
    for tests in shards:
        places = [place for place, name in enumerate(ids) if name in tests]
        steps = [later - place for place, later in pairwise([0, *places])]
        table = [steps, *zip(*(_row(tests[ids[place]]) for place in places), strict=True)]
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


def _row(test: Figures) -> tuple[Any, ...]:
    has_need = test.memory_need_bytes is not None
    size_bytes = test.memory_need_bytes if has_need else test.memory_peak_bytes
    return (
        None if test.duration_s is None else round(test.duration_s * 1000),
        size_bytes and -(-size_bytes // MIB),
        (test.need_basis or "sampled") if has_need else test.memory_basis,
        test.least_need_bytes and max(1, test.least_need_bytes // MIB),  # 0 is for a test that took nothing
        test.needs_bytes and [-(-each // MIB) for each in test.needs_bytes],
    )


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
        if not all(map(_is_figure, steps)):
            raise ValueError("a test's place is no whole number")
        rows = zip(accumulate(steps), *columns, strict=True)
        shards.append({ids[id_place]: _test_from(*row) for id_place, *row in rows})
    return shards


def _read_columns(reader: JsonReader) -> list[list[Any]]:
    columns = []
    _expect(reader, "[")
    for place in reader.items():
        column = reader.value()
        if place == _COLUMN_COUNT or not isinstance(column, list):
            raise ValueError("a table of tests has the wrong columns")
        columns.append(column)
    return columns


def _is_figure(value: object) -> bool:
    return type(value) is int and 0 <= value < _MAX_FIGURE


def _scaled(figure: Any, factor: int) -> int | None:
    if figure is None:
        return None
    if not _is_figure(figure):
        raise ValueError("a test's figure is no whole number")
    return int(figure * factor)


def _test_from(time_ms: Any, size_mib: Any, basis: Any, least_mib: Any, each_mib: Any) -> Figures:
    duration_s = None if _scaled(time_ms, 1) is None else time_ms / 1000
    size_bytes = _scaled(size_mib, MIB)
    if basis is not None:
        basis = sys.intern(basis)  # one copy for a million tests, and a TypeError unless it is text
    if basis in (None, "process", "device"):
        return Figures(size_bytes, duration_s, None, basis)
    needs_bytes = None
    if each_mib is not None:
        if not isinstance(each_mib, list) or not all(map(_is_figure, each_mib)):
            raise ValueError("a test's needs are no whole numbers")
        needs_bytes = tuple(size * MIB for size in each_mib)
    return Figures(None, duration_s, None, None, size_bytes, basis, _scaled(least_mib, MIB), needs_bytes)
