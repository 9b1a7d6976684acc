"""What the page's scripts are given, compressed. Times are milliseconds, and an unknown figure is -1."""

import json
import zlib
from base64 import b64encode
from collections.abc import Callable, Sequence
from itertools import compress, count
from math import ceil
from operator import gt
from typing import Any

from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.units import KIB, NS_PER_MS
from ci_gpu.report.formats.html.steps import Steps, mean, size_code, whole
from ci_gpu.report.formats.html.test_columns import columns_of_tests
from ci_gpu.report.names import device_labels, shorten
from ci_gpu.report.sections import wording
from ci_gpu.report.series import STATUSES, Series
from ci_gpu.report.types import DeviceReport, Report

ROOM_BYTES = 4_600_000  # the rest of 5 MiB is for the page's text
_TESTS_SHARE = 0.7  # at most
_ID_LENGTHS = (2000, 400, 160, 80, 40)  # the longest with which the tests fit is used
_USUAL_BYTES_PER_STEP = 4
_RATES = [name for name, metric in GAUGES.items() if metric.unit == "B/s"]
_RATES += ["disk_bytes_per_s", "network_bytes_per_s", "shared_network_bytes_per_s"]
_ENCODERS: dict[str, Callable[[float], float]] = {
    "memory": size_code,
    "cpu_cores": lambda cores: round(cores, 1 if cores >= 0.95 else 2) or 0.001 * bool(cores),
    **dict.fromkeys(_RATES, lambda rate: -1 if rate < 0 else ceil(rate / KIB)),
}


def packed_data(report: Report) -> dict[str, str]:
    """The steps get all the room that the rest leaves."""
    scene = _packed(_scene(report))
    for length in _ID_LENGTHS:
        if len(tests := _packed(columns_of_tests(report, length))) <= ROOM_BYTES * _TESTS_SHARE:
            break
    all_steps = _all_steps(report)
    room_bytes = max(ROOM_BYTES - len(scene) - len(tests), ROOM_BYTES // 20)
    samples = ceil(sum(map(len, all_steps)) * _USUAL_BYTES_PER_STEP / room_bytes) or 1
    while len(steps := _packed([_encoded(each, samples) for each in all_steps])) > room_bytes:
        if samples > max(map(len, all_steps)):
            break
        samples = max(samples + 1, ceil(samples * len(steps) / room_bytes))
    return {"scene": scene, "tests": tests, "steps": steps}


def _packed(value: object) -> str:
    return b64encode(
        zlib.compress(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())
    ).decode()


def _when(start_ns: int, end_ns: int) -> dict[str, int]:
    return {"start": start_ns // NS_PER_MS, "end": end_ns // NS_PER_MS}


def _scene(report: Report) -> dict[str, Any]:
    labels = device_labels(report)
    places = {device.uuid: place for place, device in enumerate(report.devices)}
    return {
        "duration": max(report.duration_ns // NS_PER_MS, 1),
        "gauges": [
            {"key": name, "label": _capitalized(m.label or ""), "unit": m.unit} for name, m in GAUGES.items()
        ],
        "statuses": [wording.STATUSES[status] for status in STATUSES],
        "runStarts": [run.start_ns // NS_PER_MS for run in report.runs[1:]],
        "phases": [{**_when(p.start_ns, p.end_ns), "name": shorten(p.name)} for p in report.phases],
        "idle": [
            {**_when(s.start_ns, s.end_ns), "cause": s.cause, "process": s.process and shorten(s.process)}
            for s in report.idle_stretches
        ],
        "gaps": [
            {
                **_when(g.start_ns, g.end_ns),
                "reason": shorten(g.reason),
                "devices": [places.get(u) for u in g.uuids],
            }
            for g in report.gaps
        ],
        "devices": [
            {
                "label": labels[d.uuid],
                "fullBytes": max(d.memory_total_bytes or 0, d.memory_peak_bytes or 0),
                "longestIdle": d.longest_idle and _when(*d.longest_idle),
                "faults": [
                    {"time": fault.time_ns // NS_PER_MS, "message": shorten(fault.message)}
                    for fault in report.faults
                    if fault.uuid == d.uuid
                ],
            }
            for d in report.devices
        ],
    }


def _capitalized(label: str) -> str:
    return label[:1].upper() + label[1:]


def _all_steps(report: Report) -> list[Steps]:
    """Each device's, and then the host's."""
    jitter_ns = min((run.interval_ns for run in report.runs), default=0) // 2
    host = (report.host and report.host.series) or Series()
    columns = {
        name.removesuffix("_bytes"): (host.column(name), max if "memory" in name else mean)
        for name in host.columns
    }
    return [
        *(_device_steps(device, jitter_ns) for device in report.devices),
        Steps(host, columns, (), jitter_ns),
    ]


def _device_steps(device: DeviceReport, jitter_ns: int) -> Steps:
    series = device.series or Series()
    utilization = series.column("utilization")
    columns = {name: (series.column(name), max) for name in (*GAUGES, "status") if name in series.columns}
    return Steps(
        series,
        {
            "utilization": (utilization, mean),
            "highest": (list(map(max, utilization, series.column("utilization_peak"))), max),
            "memory": (_memory_bytes(device, series, jitter_ns), max),
            **columns,
        },
        ("utilization", "memory", "status"),
        jitter_ns,
    )


def _memory_bytes(device: DeviceReport, series: Series, jitter_ns: int) -> Sequence[float]:
    """A sample's peak was read before its time, so it goes to the sample before, if no gap parts them."""
    used = series.column("memory_used_bytes")
    peaks = series.column("memory_peak_bytes")
    for place in list(compress(count(), map(gt, peaks, used))):
        earlier = place - (place > 0 and series.starts_ns[place] - series.ends_ns[place - 1] < jitter_ns)
        used[earlier] = max(used[earlier], peaks[place])
    if used and device.memory_peak_bytes and (device.memory_peak_time_ns or 0) > series.starts_ns[-1]:
        used[-1] = device.memory_peak_bytes  # read after the last tick, and so in no sample
    return used


def _encoded(steps: Steps, samples: int) -> dict[str, Sequence[float]]:
    columns = steps.merged(samples)
    for name in columns.keys() - {"wait", "span", "partial"}:
        encode = _ENCODERS.get(name, whole)
        codes = {value: encode(value) for value in set(columns[name])}
        columns[name] = list(map(codes.__getitem__, columns[name]))
    if columns.get("highest") == columns.get("utilization"):
        columns.pop("highest", None)
    return columns
