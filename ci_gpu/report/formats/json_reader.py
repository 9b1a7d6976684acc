"""Reads JSON reports, including those from earlier releases and those rewritten by other tools."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import MetricStats, highest
from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.formats.json_stream import JsonFile, Members
from ci_gpu.report.formats.json_values import WrongType, from_json
from ci_gpu.report.types import DeviceReport, GapReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import START_UP_NS

MAX_REPORTS = 50_000  # per file
MAX_TESTS = 1_000_000  # per file
_MAX_GAPS = 1_000_000  # per report; a slow driver with many devices can cause hundreds of thousands
_Object = dict[str, Any]


def read_reports(stream: IO[bytes], limit: MemoryLimit, newest_format: int) -> Iterator[Report]:
    """Yields the reports in a file. Raises UserError, with a message that refers to the file as "it"."""
    report_count = 0
    test_count = 0
    try:
        for members in JsonFile(stream, limit, long_lists=("tests", "gaps")).objects():
            if report_count == MAX_REPORTS:
                raise TooLarge(f"it has over {MAX_REPORTS:,} reports")
            report = _read_report(members, MAX_TESTS - test_count, newest_format)
            report_count += 1
            test_count += len(report.tests)
            yield report
    except UnicodeError:
        raise UserError("it is not JSON in UTF-8 or UTF-16; if it is an archive, unpack it") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not JSON that can be read: {error}") from None
    except WrongType as error:
        raise UserError(f"it is damaged {error}") from None
    if not report_count:
        raise UserError("it is empty")


def _read_report(members: Members, max_tests: int, newest_format: int) -> Report:
    others: _Object = {}
    tests = PackedList(TestReport)
    gaps: list[GapReport] = []
    for key, value in members:
        # Check the version immediately, because the tests of a newer format could look like corruption.
        if key == "format":
            _check_format(from_json(float, value, key), newest_format)
        elif key == "tests":
            tests = _read_tests(_items(value), max_tests)
        elif key == "gaps":
            gaps = _read_gaps(_items(value))
        else:
            others[key] = value
    for key in ("duration_s", "devices"):
        if key not in others:
            raise UserError(f"it is no report of ci-gpu's: it lacks {key!r}")
    report: Report = from_json(Report, others, "the report")
    return _completed_report(report._replace(tests=tests, gaps=tuple(gaps)), others)


def _check_format(version: float, newest_format: int) -> None:
    if version > newest_format:
        raise UserError(
            f"it has report format {version:g}, and this ci-gpu reads {newest_format}: upgrade it"
        )


def _items(value: object) -> Iterable[Any]:
    """Returns a list's items. Another tool may have replaced the list with null, or with its only item."""
    if isinstance(value, list | Iterator):
        return value
    return [] if value is None else [value]


def _read_tests(items: Iterable[object], max_tests: int) -> PackedList[TestReport]:
    tests = PackedList(TestReport)
    for index, item in enumerate(items):
        if index == max_tests:
            raise TooLarge(f"it has over {MAX_TESTS:,} tests")
        tests.append(from_json(TestReport, _migrated_test(item), f"tests[{index}]"))
    return tests


def _migrated_test(test: object) -> object:
    """Migrates a test from an earlier release, which stored an upper bound as the test's need."""
    if not isinstance(test, dict) or test.get("memory_need_basis") != "upper_bound":
        return test
    return test | {
        "memory_need_bytes": test.get("memory_least_need_bytes"),
        "memory_need_basis": "lower_bound",
        "memory_needs_bytes": None,
    }


def _read_gaps(items: Iterable[_Object | None]) -> list[GapReport]:
    gaps = []
    for index, item in enumerate(items):
        if index == _MAX_GAPS:
            raise TooLarge(f"it has over {_MAX_GAPS:,} gaps")
        gap = from_json(GapReport, item, f"gaps[{index}]")
        uuid = item.get("uuid") if item else None
        gaps.append(gap._replace(uuids=from_json(tuple[str, ...], uuid, f"gaps[{index}].uuid")))
    return gaps


def _completed_report(report: Report, members: _Object) -> Report:
    """Derives the fields that an earlier release did not write, or that another tool removed."""
    devices = tuple(
        _completed_device(device, device_members or {}, report)
        for device, device_members in zip(report.devices, _items(members["devices"]), strict=True)
    )
    peak_bytes = highest(*(device.memory_peak_bytes for device in devices))
    return report._replace(
        simulated=report.simulated or any(device.vendor == "simulated" for device in devices),
        devices=devices,
        memory_peak_bytes=None if any(map(may_show_a_neighbour, devices)) else peak_bytes,
        lists_faults=report.lists_faults and members.get("faults") is not None,
    )


def _completed_device(device: DeviceReport, members: _Object, report: Report) -> DeviceReport:
    device = _with_expected_time(device, members, report.duration_ns)
    lacks_a_time = any(members.get(key) is None for key in ("busy_s", "idle_s", "unknown_s"))
    if lacks_a_time and report.duration_ns:
        device = device._replace(unknown_ns=max(0, report.duration_ns - device.utilization_known_ns))
    if device.memory_peak_bytes is None and device.memory_used_bytes:
        peak_bytes = from_json(int | None, members["memory_used_bytes"].get("max"), "memory_used_bytes")
        device = device._replace(memory_peak_bytes=peak_bytes)
    gauges = {name: from_json(MetricStats | None, members.get(name), name) for name in GAUGES}
    return device._replace(host=device.host or report.job.host, gauges=gauges)


def _with_expected_time(device: DeviceReport, members: _Object, duration_ns: int) -> DeviceReport:
    """Fills in a missing `expected_ns` or `memory_known_ns` from the device's `coverage`."""
    if members.get("memory_known_s") is None:
        expected_ns = duration_ns or NS_PER_S  # without a duration, any length gives the same share
        # Without a coverage figure, assume that memory was never read.
        known_ns = 0 if device.coverage is None else round(device.coverage * expected_ns)
        return device._replace(expected_ns=expected_ns, memory_known_ns=known_ns)
    if members.get("expected_s") is None:
        ticks_ns = max(device.utilization_known_ns, device.memory_known_ns)
        if device.coverage:
            ticks_ns = round(ticks_ns / device.coverage)
        # `coverage` also counts the ticks before the first sample, so subtract the start-up allowance.
        return device._replace(expected_ns=max(device.since_first_sample_ns, ticks_ns - START_UP_NS))
    return device
