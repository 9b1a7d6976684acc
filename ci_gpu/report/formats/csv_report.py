"""Writes every sample of a recording as CSV, one row per device. Unknown values are empty cells."""

import csv
import io
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import isfinite
from operator import attrgetter
from typing import TextIO

from ci_gpu.model.metrics import GAUGES, HOST_METRICS, HostSample
from ci_gpu.model.plain_text import plain
from ci_gpu.model.records import Devices, RunStart, Sample
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.runs import records, runs_in_order

_DEVICE_COLUMNS = ("uuid", "index", "name", "vendor", "host", "narrowed_by", "simulated")
_METRICS = ("utilization", "memory_used_bytes", "memory_peak_bytes", "memory_total_bytes", *GAUGES)
_HOST_COLUMNS = tuple(f"host_{name}" for name in (*HOST_METRICS, "process"))
_COLUMNS = ("time", "elapsed_s", *_DEVICE_COLUMNS, *_METRICS, "throttle_reasons", "status", *_HOST_COLUMNS)
_NO_HOST = "," * (len(_HOST_COLUMNS) - 1)
_UNDESCRIBED = ("",) * (len(_DEVICE_COLUMNS) - 1)  # the cells after the UUID, if a device's details are lost

_metrics_of = attrgetter(*_METRICS)
_host_metrics_of = attrgetter(*HOST_METRICS)


def spreadsheet_text(text: str | None) -> str:
    """Escapes a name so that no spreadsheet interprets it as a formula."""
    if text is None:
        return ""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(segments: Sequence[Segment], stream: TextIO) -> None:
    """Writes the samples of a recording's segments, straight from their records."""
    runs = runs_in_order(segments)  # fails on an unreadable recording before anything is written
    stream.write(_cells(*_COLUMNS) + "\n")
    for run, segment in runs:
        for rows, host_cells in _ticks(run, segment):
            stream.write("".join([f"{row},{host_cells}\n" for row in rows]))


def _ticks(run: RunStart, segment: Segment) -> Iterator[tuple[list[str], str]]:
    """Yields each tick's rows, and the cells of its host sample, which is recorded later.

    Rows are joined from parts that are CSV already, which saves quoting the same cells again in each row.
    """
    descriptions: dict[str, str] = {}  # by UUID
    rows: list[str] = []
    tick_ns = 0
    for record in records(segment):
        if isinstance(record, Devices):
            descriptions.update(_descriptions(record, run))
        elif isinstance(record, HostSample):
            yield rows, f"{_number_cells(_host_metrics_of(record))},{_text_cell(record.process)}"
            rows = []
        elif isinstance(record, Sample):
            # Samples less than 90% of an interval apart belong to the same tick.
            if rows and record.time_ns - tick_ns > run.interval_ns * 9 // 10:
                yield rows, _NO_HOST
                rows = []
            if not rows:
                tick_ns = record.time_ns
            rows += _device_rows(record, run, descriptions)
    yield rows, _NO_HOST


def _descriptions(record: Devices, run: RunStart) -> Iterator[tuple[str, str]]:
    """Yields each device's UUID, and its cells for _DEVICE_COLUMNS."""
    for device in record.devices:
        texts = map(spreadsheet_text, (device.name, device.vendor, run.job.host, record.narrowed_by))
        is_simulated = run.simulated or device.source == "simulated"
        label = "simulated" if is_simulated else ""
        yield device.uuid, _cells(spreadsheet_text(device.uuid), device.index, *texts, label)


def _device_rows(sample: Sample, run: RunStart, descriptions: dict[str, str]) -> Iterator[str]:
    """Yields a row for each reading, without the host's cells."""
    formatted_ns = None
    for reading in sample.readings:
        time_ns = sample.time_of(reading)
        if time_ns != formatted_ns:  # formatting a time is slow, and most readings share the same time
            formatted_ns = time_ns
            when = f"{iso_time(time_ns, milliseconds=True)},{(time_ns - run.time_ns) / NS_PER_S:.3f}"
        description = descriptions.get(reading.uuid)
        if description is None:
            description = _cells(spreadsheet_text(reading.uuid), *_UNDESCRIBED)
        metrics = _number_cells(_metrics_of(reading))
        throttling = _throttling_cell(reading.throttle_reasons)
        yield f"{when},{description},{metrics},{throttling},{_text_cell(reading.status)}"


def _cells(*values: object) -> str:
    """Returns consecutive cells as CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()


def _number_cells(values: Sequence[float | None]) -> str:
    """Returns consecutive cells as CSV. A value that is not finite is unknown."""
    return ",".join([repr(value) if value is not None and isfinite(value) else "" for value in values])


@lru_cache
def _text_cell(text: str | None) -> str:
    return _cells(spreadsheet_text(text)) if text else ""


@lru_cache
def _throttling_cell(reasons: tuple[str, ...] | None) -> str:
    if reasons is None:
        return ""
    return _text_cell(" ".join(reasons)) or "none"
