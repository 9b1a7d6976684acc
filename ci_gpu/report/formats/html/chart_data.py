"""Packs the data for the page's scripts, which data.js unpacks. Times are milliseconds.

There are four parts: the "steps" of the charts, in which an unknown value is -1, the "tests", the "idle"
periods, and the "scene", which is everything else.
"""

import json
import zlib
from array import array
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from operator import gt

import msgspec

from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.phrasing import shorten
from ci_gpu.model.units import KIB, NS_PER_MS
from ci_gpu.report.formats.html.memory_line import MemoryLine, memory_lines
from ci_gpu.report.formats.html.packed_idle import idle_periods
from ci_gpu.report.formats.html.packed_tests import describe_figures, json_of_tests
from ci_gpu.report.formats.html.steps import StepColumn, Steps, Timing, mean, size_code, whole
from ci_gpu.report.names import device_labels
from ci_gpu.report.sections import devices as device_wording
from ci_gpu.report.series import STATUSES, Series
from ci_gpu.report.types import DeviceReport, GapReport, Report

ROOM_BYTES = 4_600_000  # the size budget for packed data; the rest of 5 MiB is for the page's text
_MOST_SHARE_FOR_TESTS = 0.7  # the maximum share of that budget that the tests may use
_MOST_SHARE_FOR_IDLE = 0.15
_ID_LENGTHS = (2000, 400, 160, 80, 40)  # test ids are truncated to the longest of these that fits
_USUAL_BYTES_PER_STEP = 4  # a typical packed size, used for the first guess at how far to merge
_ZLIB_LEVEL = 4  # twice as fast as the default, for 8% more bytes
_TIMING_KEYS = ("wait", "span", "partial")  # the properties of a step that are not metrics

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_numbers_to_json = msgspec.json.encode  # several times faster on a day's millions of numbers

_JsonObject = dict[str, object]


def packed_data(report: Report) -> dict[str, str]:
    """Returns each part as base64 of compressed JSON. The steps get whatever space the other parts leave."""
    scene = _packed(_scene(report))
    tests = _packed_tests(report)
    idle = _packed_idle(report)
    room_bytes = max(ROOM_BYTES - len(scene) - len(tests) - len(idle), ROOM_BYTES // 20)
    return {
        "scene": scene,
        "tests": tests,
        "idle": idle,
        "steps": _packed_steps(_all_steps(report), room_bytes),
    }


def _packed(value: object) -> str:
    return _compressed([_to_json(value)])


def _compressed(pieces: Iterable[str]) -> str:
    compressor = zlib.compressobj(_ZLIB_LEVEL)
    data = b"".join(compressor.compress(piece.encode()) for piece in pieces)
    return b64encode(data + compressor.flush()).decode()


def _packed_tests(report: Report) -> str:
    """Packs the tests, shortening their ids until the result fits."""
    full_length, *shorter_lengths = _ID_LENGTHS
    packed = _compressed(json_of_tests(report, full_length))
    for id_length in shorter_lengths:
        if len(packed) <= ROOM_BYTES * _MOST_SHARE_FOR_TESTS:
            break
        if any(len(test.id) > id_length for test in report.tests):
            packed = _compressed(json_of_tests(report, id_length))
    return packed


def _packed_idle(report: Report) -> str:
    """Packs the idle periods, dropping the shorter half until the result fits."""
    periods = list(idle_periods(report))
    while True:
        packed = _packed(periods)
        if len(packed) <= ROOM_BYTES * _MOST_SHARE_FOR_IDLE:
            return packed
        periods = periods[: len(periods) // 2]


def _packed_steps(all_steps: list[Steps], room_bytes: int) -> str:
    """Packs the charts' steps, merging more samples per step until they fit or cannot be merged further."""
    sample_counts = list(map(len, all_steps))
    samples_per_step = max(ceil(sum(sample_counts) * _USUAL_BYTES_PER_STEP / room_bytes), 1)
    while True:
        packed = _compressed(_json_of_steps(all_steps, samples_per_step))
        if len(packed) <= room_bytes or samples_per_step > max(sample_counts):
            return packed
        samples_per_step = max(samples_per_step + 1, ceil(samples_per_step * len(packed) / room_bytes))


def _json_of_steps(all_steps: list[Steps], samples_per_step: int) -> Iterator[str]:
    """Yields the pieces of a JSON list. Encoding a chart at a time saves holding all charts' numbers."""
    separator = "["
    for steps in all_steps:
        yield separator + _numbers_to_json(_encoded(steps, samples_per_step)).decode()
        separator = ","
    yield "]"


def _scene(report: Report) -> _JsonObject:
    labels = device_labels(report)
    indexes = {device.uuid: index for index, device in enumerate(report.devices)}
    return {
        "duration": max(report.duration_ns // NS_PER_MS, 1),
        "gauges": [
            {"key": name, "label": _capitalized(metric.label), "unit": metric.unit}
            for name, metric in GAUGES.items()
            if metric.label
        ],
        "testFigures": describe_figures(),
        "statuses": [device_wording.STATUSES[status] for status in STATUSES],
        "runStarts": [run.start_ns // NS_PER_MS for run in report.runs[1:]],
        "phases": [
            {**_span(phase.start_ns, phase.end_ns), "name": shorten(phase.name)} for phase in report.phases
        ],
        "gaps": [_gap(gap, indexes) for gap in report.gaps],
        "devices": [_device(device, labels[device.uuid], report) for device in report.devices],
    }


def _span(start_ns: int, end_ns: int) -> dict[str, int]:
    return {"start": start_ns // NS_PER_MS, "end": end_ns // NS_PER_MS}


def _gap(gap: GapReport, indexes: dict[str, int]) -> _JsonObject:
    devices = [indexes.get(uuid) for uuid in gap.uuids]
    return {**_span(gap.start_ns, gap.end_ns), "reason": shorten(gap.reason), "devices": devices}


def _device(device: DeviceReport, label: str, report: Report) -> _JsonObject:
    faults = [fault for fault in report.faults if fault.uuid == device.uuid]
    return {
        "label": label,
        # The value at the chart's top.
        "fullBytes": highest(device.memory_total_bytes, device.memory_peak_bytes),
        "faults": [
            {"time": fault.time_ns // NS_PER_MS, "message": shorten(fault.message)} for fault in faults
        ],
    }


def _capitalized(label: str) -> str:
    return label[:1].upper() + label[1:]


def _all_steps(report: Report) -> list[Steps]:
    """The steps of each device, and then those of the host."""
    jitter_ns = min((run.interval_ns for run in report.runs), default=0) // 2
    memory = memory_lines(report.devices, report.tests, jitter_ns)
    all_steps = []
    timing = Timing(Series(), jitter_ns)
    for device in report.devices:
        series = Series() if device.series is None else device.series
        if not timing.fits(series):
            timing = Timing(series, jitter_ns)
        all_steps.append(Steps(timing, _device_columns(series, memory[device.uuid])))
    all_steps.append(_host_steps(report.host.series if report.host else None, jitter_ns))
    return all_steps


def _host_steps(series: Series | None, jitter_ns: int) -> Steps:
    if series is None:
        series = Series()
    columns = {
        name.removesuffix("_bytes"): StepColumn(series.column(name), max if "memory" in name else mean)
        for name in series.columns
    }
    return Steps(Timing(series, jitter_ns), columns)


def _device_columns(series: Series, memory: MemoryLine) -> dict[str, StepColumn]:
    utilization = series.column("utilization")
    peaks = series.column("utilization_peak")
    highest_utilization = utilization
    if any(map(gt, peaks, utilization)):
        highest_utilization = array("d", map(max, utilization, peaks))
    columns = {
        "utilization": StepColumn(utilization, mean, breaks_at="known"),
        "highest": StepColumn(highest_utilization, max),
        "memory": StepColumn(memory.used_bytes, max, breaks_at="known"),
    }
    for name in GAUGES:
        if name in series.columns:
            columns[name] = StepColumn(series.column(name), max)
    if "status" in series.columns:
        columns["status"] = StepColumn(series.column("status"), max, breaks_at="value")
    return columns


class _Codes(dict[float, float]):
    """A metric's packed values. Most values repeat, so this saves packing them again."""

    def __init__(self, encode: Callable[[float], float]) -> None:
        self._encode = encode

    def __missing__(self, value: float) -> float:
        code = self._encode(value)
        self[value] = code
        return code


def _encoded(steps: Steps, samples_per_step: int) -> dict[str, Sequence[float]]:
    """Merges the steps, and rounds each metric to the precision that the page shows."""
    columns = steps.merged(samples_per_step)
    if columns.get("highest") is columns.get("utilization"):  # saves packing it only to drop it below
        columns.pop("highest", None)
    for name in columns.keys() - _TIMING_KEYS:
        columns[name] = list(map(_Codes(_encoder(name)).__getitem__, columns[name]))
    if columns.get("highest") == columns.get("utilization"):
        columns.pop("highest", None)
    return columns


def _encoder(name: str) -> Callable[[float], float]:
    """Returns the function that packs a metric. `decoderOf` in data.js must match these metric names."""
    if name == "memory":
        return size_code
    if name == "cpu_cores":
        return _cores_code
    return _rate_code if name.endswith("_per_s") else whole


def _cores_code(cores: float) -> float:
    rounded = round(cores, 1 if cores >= 0.95 else 2)
    return 0.001 if cores and not rounded else rounded  # a non-zero value never becomes 0


def _rate_code(bytes_per_s: float) -> float:
    """Packs a rate as whole KiB a second, rounded up."""
    return -1 if bytes_per_s < 0 else ceil(bytes_per_s / KIB)
