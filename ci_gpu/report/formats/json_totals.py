"""A fast path for `rank`: reads the totals of a JSON report, in a sixth of the time that all of it takes.

It takes only a file with one report in standard JSON. `json_report.read` reads any other file, or says what
is wrong with it.
"""

import os

import msgspec

from ci_gpu.model.units import MIB
from ci_gpu.recording.limits import MemoryLimit
from ci_gpu.report.formats.json_completion import completed_report
from ci_gpu.report.formats.json_report import FORMAT
from ci_gpu.report.formats.json_values import ObjectReader
from ci_gpu.report.formats.json_writer import json_fields
from ci_gpu.report.types import Report

# The fields of a report and of its devices that are slow to read, and that no ranking needs. They stay empty.
DETAILS = frozenset(
    {"tests", "unfinished_tests", "fixtures", "start_ups", "leaks", "phases", "gaps", "baseline", "packing"}
    | {"idle_stretches", "idle_periods", "findings", "ignored_findings", "delivery", "stacks"}
    | {"utilization", "memory_used_bytes", "memory_used_percent", "longest_idle", "throttled_ns_by_reason"}
    | {"gauges", "statuses", "kept_tensors", "inventory"}
)
_MAX_FILE_BYTES = 64 * MIB
_MAX_TOTALS_BYTES = MIB // 4  # bounds the memory that parsing can take
_KEYS = [field.key for field in json_fields(Report) if field.name not in DETAILS]
# Parsing into this type skips the details, and leaves the other members as text.
_Totals = msgspec.defstruct(
    "Totals", [("format", int), *((key, msgspec.Raw, None) for key in _KEYS)], omit_defaults=True
)
_find_totals = msgspec.json.Decoder(_Totals).decode
_READER = ObjectReader(Report, DETAILS)


def read_totals(path: str, limit: MemoryLimit) -> Report | None:
    """Returns the report in a file without its DETAILS, or None if the file is not for this fast path."""
    try:
        if not 0 < os.path.getsize(path) <= _MAX_FILE_BYTES:  # a pipe has no size, and can be read only once
            return None
        with open(path, "rb", buffering=0) as file:
            totals = _find_totals(file.read())
        data = msgspec.json.encode(totals)
        if totals.format > FORMAT or not _is_plain(data):  # type: ignore[attr-defined]
            return None
        members = _READER.parse(data)
    except (OSError, ValueError, RecursionError):
        return None
    if members.duration_s is None or members.devices is None:
        return None
    limit.count(len(data))
    report = completed_report(_READER.convert(members), members)
    return report if report.job.start else None  # without a start, only the details tell two runs apart


def _is_plain(data: bytes) -> bool:
    """Whether the JSON is small, and has none of the empty strings that other tools write for null."""
    return len(data) <= _MAX_TOTALS_BYTES and b'""' not in data
