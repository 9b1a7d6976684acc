"""Writes every sample of a recording as CSV, one row per device. Unknown values are empty cells."""

import csv
from collections.abc import Iterator, Sequence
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
_NO_HOST = ("",) * len(_HOST_COLUMNS)
_UNDESCRIBED = ("",) * (len(_DEVICE_COLUMNS) - 1)  # the cells after the UUID, if a device's details are lost

_metrics_of = attrgetter(*_METRICS)
_host_metrics_of = attrgetter(*HOST_METRICS)

_Cells = tuple[object, ...]


def spreadsheet_text(text: str | None) -> str:
    """Escapes a name so that no spreadsheet interprets it as a formula."""
    if text is None:
        return ""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(segments: Sequence[Segment], stream: TextIO) -> None:
    """Writes the samples of a recording's segments, straight from their records."""
    runs = runs_in_order(segments)  # fails on an unreadable recording before anything is written
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for run, segment in runs:
        writer.writerows(_rows(run, segment))


def _rows(run: RunStart, segment: Segment) -> Iterator[_Cells]:
    """Yields a run's rows. Each tick's rows are buffered until its host sample, which is recorded later."""
    descriptions: dict[str, _Cells] = {}  # by UUID
    buffered: list[_Cells] = []
    buffered_since_ns = 0
    for record in records(run, segment):
        if isinstance(record, Devices):
            descriptions.update(_descriptions(record, run))
        elif isinstance(record, HostSample):
            # The host's cells are in every device's row, so they become text here, once.
            figures = [
                "" if value is None else str(value) for value in _metric_cells(_host_metrics_of(record))
            ]
            host_cells = (*figures, spreadsheet_text(record.process))
            yield from (row + host_cells for row in buffered)
            buffered = []
        elif isinstance(record, Sample):
            # Samples less than 90% of an interval apart belong to the same tick.
            is_next_tick = record.time_ns - buffered_since_ns > run.interval_ns * 9 // 10
            if is_next_tick:
                yield from (row + _NO_HOST for row in buffered)
                buffered = []
            if not buffered:
                buffered_since_ns = record.time_ns
            buffered += _device_rows(record, run, descriptions)
    yield from (row + _NO_HOST for row in buffered)


def _descriptions(record: Devices, run: RunStart) -> Iterator[tuple[str, _Cells]]:
    """Yields each device's UUID, and its cells for _DEVICE_COLUMNS."""
    for device in record.devices:
        texts = map(spreadsheet_text, (device.name, device.vendor, run.job.host, record.narrowed_by))
        is_simulated = run.simulated or device.source == "simulated"
        label = "simulated" if is_simulated else ""
        yield device.uuid, (spreadsheet_text(device.uuid), device.index, *texts, label)


def _device_rows(sample: Sample, run: RunStart, descriptions: dict[str, _Cells]) -> Iterator[_Cells]:
    """Yields a row for each reading, without the host's cells."""
    formatted_ns = None
    for reading in sample.readings:
        time_ns = sample.time_of(reading)
        if time_ns != formatted_ns:  # formatting a time is slow, and most readings share the same time
            formatted_ns = time_ns
            when = (iso_time(time_ns, milliseconds=True), f"{(time_ns - run.time_ns) / NS_PER_S:.3f}")
        description = descriptions.get(reading.uuid)
        if description is None:
            description = (spreadsheet_text(reading.uuid), *_UNDESCRIBED)
        yield (
            *when,
            *description,
            *_metric_cells(_metrics_of(reading)),
            _throttling(reading.throttle_reasons),
            spreadsheet_text(reading.status),
        )


def _metric_cells(values: Sequence[float | None]) -> Sequence[float | None]:
    """Makes a value that is not finite unknown. The CSV writer gives None an empty cell."""
    if isfinite(sum(filter(None, values))):  # the usual case, which saves a check of each value
        return values
    return [value if value is not None and isfinite(value) else None for value in values]


def _throttling(reasons: tuple[str, ...] | None) -> str:
    if not reasons:
        return "" if reasons is None else "none"
    return spreadsheet_text(" ".join(reasons)) or "none"
