"""The Report as JSON, and back. Unknown is null."""

import io
from collections.abc import Iterator
from typing import Any, TextIO

from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import MetricStats, highest
from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.formats.json_stream import JsonReader, write_object
from ci_gpu.report.formats.json_values import WrongType, from_json, to_json, to_seconds
from ci_gpu.report.types import DeviceReport, GapReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import START_UP_NS

FORMAT = 1
MAX_REPORTS = 50_000  # these two are for a whole file
MAX_TESTS = 1_000_000
_MAX_GAPS = 1_000_000
_Object = dict[str, Any]


def write(report: Report, stream: TextIO) -> None:
    members = to_json(report._replace(devices=(), gaps=(), tests=()))
    members["devices"] = (_device_to_json(device, report) for device in report.devices)
    members["gaps"] = (each for gap in report.gaps for each in _gap_to_json(gap))
    members["tests"] = map(to_json, report.tests)
    write_object({"format": FORMAT, "verdict": None, **members}, stream)


def read(stream: io.BufferedReader, limit: MemoryLimit | None = None) -> Iterator[Report]:
    """The reports of a file, which may hold several, in a list or one after another. Raises UserError."""
    report_count = 0
    test_count = 0
    try:
        reader = JsonReader(stream, limit or MemoryLimit())
        if not reader.peek():
            raise UserError("it is empty")
        while reader.peek():
            is_list = reader.take("[")
            for _ in reader.items() if is_list and reader.peek() != "]" else [0]:
                if report_count == MAX_REPORTS:
                    raise TooLarge(f"it has over {MAX_REPORTS:,} reports")
                report = _read_one(reader, MAX_TESTS - test_count)
                report_count += 1
                test_count += len(report.tests)
                yield report
    except UnicodeError:
        raise UserError("it is not JSON in UTF-8 or UTF-16; if it is an archive, unpack it") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not JSON: {error}") from None
    except WrongType as error:
        raise UserError(f"it is damaged: {str(error).removeprefix('.')}") from None


def _device_to_json(device: DeviceReport, report: Report) -> _Object:
    used = device.memory_used_bytes
    members: _Object = to_json(device._replace(memory_used_bytes=used and MetricStats(*map(round, used))))
    known_s = to_seconds(device.utilization_known_ns)
    # Differences of rounded figures, so that the three add up to the duration.
    members["idle_s"] = round(known_s - members["busy_s"], 3)
    members["unknown_s"] = round(to_seconds(report.duration_ns) - known_s, 3)
    members["coverage"] = device.coverage and round(device.coverage, 4)
    gauges: _Object = members.pop("gauges")
    return members | gauges


def _gap_to_json(gap: GapReport) -> list[_Object]:
    members = to_json(gap)
    return [members | {"uuid": uuid} for uuid in members.pop("uuids") or [None]]


def _read_one(reader: JsonReader, most_tests: int) -> Report:
    if not reader.take("{"):
        if reader.peek() != "]":
            reader.value()
        raise UserError("the report is not a JSON object")
    members: _Object = {}
    tests = PackedList(TestReport)
    gaps: list[GapReport] = []
    for key in reader.keys():  # noqa: SIM118 - it is no dict
        if key == "tests" and reader.take("["):
            for place in reader.items():
                if len(tests) == most_tests:
                    raise TooLarge(f"it has over {MAX_TESTS:,} tests")
                tests.append(from_json(TestReport, _migrated_test(reader.value()), f"tests[{place}]"))
        elif key == "gaps":
            gaps = _read_gaps(reader)
        else:
            members[key] = reader.value()
        if key == "format" and (version := from_json(float, members[key], key)) > FORMAT:
            raise UserError(f"it has report format {version:g}, and this ci-gpu reads {FORMAT}: upgrade it")
    for key in ("duration_s", "devices"):
        if key not in members:
            raise UserError(f"it is no report of ci-gpu's: it lacks {key!r}")
    report: Report = from_json(Report, members, "")
    devices = tuple(
        _completed(d, raw, report) for d, raw in zip(report.devices, _listed(members["devices"]), strict=True)
    )
    peak_bytes = highest(*(device.memory_peak_bytes for device in devices))
    return report._replace(
        simulated=report.simulated or any(device.vendor == "simulated" for device in devices),
        devices=devices,
        memory_peak_bytes=None if any(map(may_show_a_neighbour, devices)) else peak_bytes,
        gaps=tuple(gaps),
        tests=tests or report.tests,
        lists_faults=members.get("faults") is not None,
    )


def _migrated_test(test: Any) -> Any:
    """An earlier release gave an upper bound as a test's need, and the least need beside it."""
    if not isinstance(test, dict) or test.get("memory_need_basis") != "upper_bound":
        return test
    least = {"memory_need_bytes": test.get("memory_least_need_bytes"), "memory_need_basis": "lower_bound"}
    return test | least | {"memory_needs_bytes": None}


def _read_gaps(reader: JsonReader) -> list[GapReport]:
    """One at a time, since a slow driver and many devices can make hundreds of thousands."""
    items = (reader.value() for _ in reader.items()) if reader.take("[") else _listed(reader.value())
    gaps = []
    for place, item in enumerate(items):
        if place == _MAX_GAPS:
            raise TooLarge(f"it has over {_MAX_GAPS:,} gaps")
        gap = from_json(GapReport, item, f"gaps[{place}]")
        uuids = from_json(tuple[str, ...], (item or {}).get("uuid"), f"gaps[{place}].uuid")
        gaps.append(gap._replace(uuids=uuids))
    return gaps


def _listed(value: Any) -> list[_Object]:
    return [item or {} for item in (value if isinstance(value, list) else [] if value is None else [value])]


def _completed(device: DeviceReport, raw: _Object, report: Report) -> DeviceReport:
    """Works out what an earlier release did not write, or another tool has dropped."""
    coverage = device.coverage or 0
    used = device.memory_used_bytes
    if raw.get("memory_known_s") is None:
        expected_ns = report.duration_ns or NS_PER_S
        device = device._replace(expected_ns=expected_ns, memory_known_ns=round(coverage * expected_ns))
    elif raw.get("expected_s") is None:  # the ticks that `coverage` counts begin before the first sample
        ticks_ns = round(max(device.utilization_known_ns, device.memory_known_ns) / (coverage or 1))
        device = device._replace(expected_ns=max(device.since_first_sample_ns, ticks_ns - START_UP_NS))
    if None in map(raw.get, ("busy_s", "idle_s", "unknown_s")) and report.duration_ns:
        device = device._replace(unknown_ns=max(0, report.duration_ns - device.utilization_known_ns))
    if device.memory_peak_bytes is None and used and raw["memory_used_bytes"].get("max") is not None:
        device = device._replace(memory_peak_bytes=round(used.max))
    gauges = {name: from_json(MetricStats | None, raw.get(name), name) for name in GAUGES}
    return device._replace(host=device.host or report.job.host, gauges=gauges)
