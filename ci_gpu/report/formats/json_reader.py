"""Reads JSON reports, including those from earlier releases and those rewritten by other tools."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import MetricStats
from ci_gpu.model.metrics import GAUGES
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.formats.json_completion import completed_report
from ci_gpu.report.formats.json_stream import JsonFile, Members
from ci_gpu.report.formats.json_values import ObjectReader, WrongType, from_json
from ci_gpu.report.types import DeviceReport, GapReport, Report, TestReport

MAX_REPORTS = 50_000  # per file
MAX_TESTS = 1_000_000  # per file
_MAX_GAPS = 1_000_000  # per report; a slow driver with many devices can cause hundreds of thousands
_Object = dict[str, Any]
_READER = ObjectReader(Report)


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
    checked = _READER.check(others, "the report")
    report = completed_report(_READER.convert(checked), checked)
    devices = tuple(map(_with_gauges, report.devices, _items(others["devices"])))
    return report._replace(devices=devices, tests=tests, gaps=tuple(gaps))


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


def _with_gauges(device: DeviceReport, members: _Object | None) -> DeviceReport:
    """Gathers the device's gauges, each of which has a key of its own in the JSON."""
    members = members or {}
    gauges = {name: from_json(MetricStats | None, members.get(name), name) for name in GAUGES}
    return device._replace(gauges=gauges)
