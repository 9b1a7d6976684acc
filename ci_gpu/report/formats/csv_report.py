"""Every sample, a row per device, straight from the recording. Unknown is an empty cell."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from math import isfinite
from typing import TextIO

from ci_gpu.model.metrics import GAUGES, HOST_METRICS, HostSample, Reading
from ci_gpu.model.plain_text import plain
from ci_gpu.model.records import Devices, RunStart, Sample
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.runs import records, runs_in_order

_METRICS = ("utilization", "memory_used_bytes", "memory_peak_bytes", "memory_total_bytes", *GAUGES)
_NO_HOST = ("",) * (len(HOST_METRICS) + 1)
_DEVICE = ("uuid", "index", "name", "vendor", "host", "narrowed_by", "simulated")


def spreadsheet_text(text: str | None) -> str:
    """Text that no spreadsheet takes for a formula."""
    text = plain(text or "")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(segments: Sequence[Segment], stream: TextIO) -> None:
    runs = runs_in_order(segments)  # a recording that cannot be read is refused before anything is written
    writer = csv.writer(stream, lineterminator="\n")
    own = ("time", "elapsed_s", *_DEVICE, *_METRICS, "throttle_reasons", "status")
    writer.writerow((*own, *(f"host_{name}" for name in (*HOST_METRICS, "process"))))
    for run, segment in runs:
        writer.writerows(_rows(run, segment))


def _cells(reading: Reading | HostSample, names: Iterable[str]) -> list[object]:
    return [
        value if (value := getattr(reading, name)) is not None and isfinite(value) else "" for name in names
    ]


def _throttling(reasons: tuple[str, ...] | None) -> str:
    return "" if reasons is None else spreadsheet_text(" ".join(reasons)) or "none"


def _rows(run: RunStart, segment: Segment) -> Iterator[Sequence[object]]:
    described: dict[str, tuple[object, ...]] = {}
    waiting: list[tuple[object, ...]] = []  # for the host's sample, which follows the tick
    waiting_ns = 0
    for record in records(run, segment):
        if isinstance(record, Devices):
            for device in record.devices:
                texts = (device.name, device.vendor, run.job.host, record.narrowed_by)
                simulated = "simulated" if run.simulated or device.source == "simulated" else ""
                uuid = spreadsheet_text(device.uuid)
                described[device.uuid] = (uuid, device.index, *map(spreadsheet_text, texts), simulated)
        elif isinstance(record, HostSample):
            cells = (*_cells(record, HOST_METRICS), spreadsheet_text(record.process))
            yield from (row + cells for row in waiting)
            waiting = []
        elif isinstance(record, Sample):
            if record.time_ns - waiting_ns > run.interval_ns * 9 // 10:
                yield from (row + _NO_HOST for row in waiting)
                waiting = []
            waiting_ns = waiting_ns if waiting else record.time_ns
            waiting += _readings(record, run, described)
    yield from (row + _NO_HOST for row in waiting)


def _readings(
    sample: Sample, run: RunStart, described: dict[str, tuple[object, ...]]
) -> Iterator[tuple[object, ...]]:
    time_ns = None
    for reading in sample.readings:
        if time_ns != (time_ns := sample.time_of(reading)):
            when = (iso_time(time_ns, milliseconds=True), f"{(time_ns - run.time_ns) / NS_PER_S:.3f}")
        yield (
            *when,
            *(described.get(reading.uuid) or (spreadsheet_text(reading.uuid), *[""] * len(_DEVICE[1:]))),
            *_cells(reading, _METRICS),
            _throttling(reading.throttle_reasons),
            reading.status and spreadsheet_text(reading.status),
        )
