"""Packs the tests of one job's shards into a compressed string, and unpacks them.

The string is base64 of zlib-compressed JSON. The JSON has a sorted list of all test ids, and one table for
each shard. A table is a list of columns. The first column identifies the shard's tests by their indexes in
the list of ids, each stored as the difference from the previous index. `columns.py` defines the other
columns.
"""

import base64
import io
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import msgspec

from ci_gpu.baseline.figures import FIGURES, Figures
from ci_gpu.baseline.storage.columns import WholeNumber, from_columns, to_columns
from ci_gpu.baseline.storage.format_1 import migrated_columns
from ci_gpu.model.units import MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.formats.json_stream import JsonFile

MAX_RESULTS = 1_500_000  # The limit per job. A test counts once for each run that includes it.
_MAX_SHARDS = 20_000
_MAX_UNPACKED_BYTES = 128 * MIB
_MOST_BYTES_AT_ONCE = 4 * MIB  # Parsed JSON can take 30 times the size of its text.
_TOO_MANY_RESULTS = f"a job has over {MAX_RESULTS:,} results of tests"


def pack_tests(shards: Sequence[Mapping[str, Figures]]) -> str:
    """Returns the compressed string for these shards' tests. Raises TooLarge if it is too big to load."""
    ids = sorted({name for tests in shards for name in tests})
    # Serializing each table as soon as it is built takes a fifth of the memory.
    tables = ",".join(compact_json(_to_table(tests, ids)) for tests in shards)
    text = f'{{"ids":{compact_json(ids)},"tables":[{tables}]}}'
    if len(text) > _MAX_UNPACKED_BYTES:
        raise TooLarge(f"the job's tests take over {format_size(_MAX_UNPACKED_BYTES)} in a baseline")
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack_tests(text: str) -> list[dict[str, Figures]]:
    """Returns each shard's tests.

    Raises TooLarge if a limit is exceeded, and ValueError or a similar error if the data is damaged.
    """
    ids: list[str] = []
    shards: list[dict[str, Figures]] = []
    for key, value in _members(_decompressed(text)):
        if key == "ids":
            ids = _read_ids(value)
        elif key == "tables":
            shards = _read_tables(value, ids)
    return shards


def compact_json(value: object) -> str:
    """Returns JSON without spaces."""
    return json.dumps(value, separators=(",", ":"))


def _to_table(tests: Mapping[str, Figures], ids: Sequence[str]) -> list[object]:
    indexes = [index for index, name in enumerate(ids) if name in tests]
    deltas = [later - index for index, later in pairwise([0, *indexes])]
    return [deltas, *to_columns([tests[ids[index]] for index in indexes])]


def _decompressed(text: str) -> bytes:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES + 1)
    if len(data) > _MAX_UNPACKED_BYTES:
        raise TooLarge(f"a job's tests unpack to over {format_size(_MAX_UNPACKED_BYTES)}")
    if not unpacker.eof:
        raise ValueError("its tests are cut short")
    return data


def _members(data: bytes) -> Iterable[tuple[str, Any]]:
    """The keys and values of the JSON. Small JSON is parsed at once, in a tenth of the time of streaming."""
    if len(data) <= _MOST_BYTES_AT_ONCE:
        with suppress(ValueError, RecursionError):  # The stream reads what is odd, or says what is wrong.
            return msgspec.json.decode(data, type=dict[str, list[Any]]).items()
    most_items = MAX_RESULTS * len(FIGURES)
    file = JsonFile(io.BytesIO(data), MemoryLimit(), long_lists=("ids", "tables"), max_value_items=most_items)
    return chain.from_iterable(file.objects())


def _read_ids(items: Iterable[object]) -> list[str]:
    ids = list(islice(items, MAX_RESULTS + 1))
    if len(ids) > MAX_RESULTS:
        raise TooLarge(_TOO_MANY_RESULTS)
    return msgspec.convert(ids, list[str])


def _read_tables(tables: Iterable[object], ids: Sequence[str]) -> list[dict[str, Figures]]:
    shards: list[dict[str, Figures]] = []
    result_count = 0
    for table in tables:
        if len(shards) == _MAX_SHARDS:
            raise TooLarge(f"a job has over {_MAX_SHARDS:,} shards")
        deltas, *columns = msgspec.convert(table, list[list[object]])
        result_count += len(deltas)
        if result_count > MAX_RESULTS:
            raise TooLarge(_TOO_MANY_RESULTS)
        names = [ids[index] for index in accumulate(msgspec.convert(deltas, list[WholeNumber]))]
        tests = from_columns(migrated_columns(columns)) if columns else ()
        shards.append(dict(zip(names, tests, strict=True)))
    return shards
