"""Packs every test for the page's scripts as columns, which compress better than rows. Unknown is null."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from ci_gpu.model.phrasing import shorten
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.formats.html.steps import size_code
from ci_gpu.report.sections.tests import need_basis, outcome
from ci_gpu.report.types import TEST_FIGURES, Report, TestOnMain, TestReport

_SHOWN_FIGURES = {name: figure for name, figure in TEST_FIGURES.items() if figure.column or figure.readout}
_TESTS_PER_BATCH = 5000
_DECIMALS = 3
_LEAST_ABOVE_ZERO = 10**-_DECIMALS


def describe_figures() -> list[dict[str, object]]:
    """Describes each test figure for the scripts: its key, its unit, and how the readout shows it."""
    return [
        {
            "key": name,
            "unit": figure.unit,
            "readout": figure.readout,
            "isAlwaysShown": figure.always_has_column,
        }
        for name, figure in _SHOWN_FIGURES.items()
    ]


def json_of_tests(report: Report, id_length: int) -> Iterator[str]:
    """Yields the pieces of a JSON object that has a list for each property of the report's tests.

    The tests become text a batch at a time, which saves holding half a million of them unpacked.
    """
    on_main = {test.id: test for test in report.baseline.tests} if report.baseline else {}
    pieces_by_name: dict[str, list[str]] = {}
    for first in range(0, max(len(report.tests), 1), _TESTS_PER_BATCH):
        tests = report.tests[first : first + _TESTS_PER_BATCH]
        for name, column in _columns(report, tests, on_main, id_length).items():
            items = json.dumps(column, separators=(",", ":"), allow_nan=False)[1:-1]
            pieces_by_name.setdefault(name, []).append(f",{items}" if first else items)
    separator = "{"
    for name, pieces in pieces_by_name.items():
        yield f'{separator}"{name}":['
        yield from pieces
        yield "]"
        separator = ","
    yield "}"


def _columns(
    report: Report, tests: Sequence[TestReport], on_main: Mapping[str, TestOnMain], id_length: int
) -> dict[str, Sequence[object]]:
    """A list for each property of these tests. Times are milliseconds."""
    device_indexes = {device.uuid: index for index, device in enumerate(report.devices)}
    bases = _texts(tests, need_basis, key=lambda test: test.memory_need_basis)
    columns: dict[str, Sequence[object]] = {
        "id": [shorten(test.id, id_length) for test in tests],
        "outcome": _texts(tests, outcome, key=lambda test: (test.outcome, test.finished)),
        "rank": [test.rank for test in tests],
        "start": [test.start_ns // NS_PER_MS for test in tests],
        "duration": [(test.end_ns - test.start_ns) // NS_PER_MS for test in tests],
        "needBasis": [basis if basis else None for basis in bases],
        "devices": [_devices_of(test, device_indexes) for test in tests],
        "peakDevice": [None if test.uuid is None else device_indexes.get(test.uuid) for test in tests],
        "peakAfter": [_peak_after_ms(test) for test in tests],
        "needOnGpu": [_need_on_own_device(test) for test in tests],
    }
    if on_main:
        columns |= _columns_on_main(tests, on_main)
    for name, figure in _SHOWN_FIGURES.items():
        encode = size_code if figure.unit == "B" else _rounded
        values = [getattr(test, name) for test in tests]
        columns[name] = [None if value is None else encode(value) for value in values]
    return columns


def own_uuids(test: TestReport) -> Sequence[str]:
    """The devices on which a test ran, starting with the one where it allocated the most.

    A device that only holds a fixture's memory counts only if the test allocated nowhere.
    """
    if test.own_uuids:
        return test.own_uuids
    needs = test.memory_needs_bytes
    if needs:
        return sorted(needs, key=lambda uuid: (uuid != test.uuid, -needs[uuid]))
    size_bytes = test.memory_peak_bytes if test.memory_need_bytes is None else test.memory_need_bytes
    return [test.uuid] if size_bytes and test.uuid else []


def _columns_on_main(
    tests: Sequence[TestReport], by_id: Mapping[str, TestOnMain]
) -> dict[str, Sequence[object]]:
    """The columns that compare each test with main. `readTests` in data.js decodes the sizes."""
    not_compared = TestOnMain("", None, None, None, None, False, False)
    rows = [by_id.get(test.id, not_compared) for test in tests]
    return {
        "isCompared": [row is not not_compared for row in rows],
        "mainMemory": [_signed_size_code(row.memory_bytes) for row in rows],
        "memoryChange": [_signed_size_code(row.memory_growth_bytes) for row in rows],
        "hasMemoryChanged": [row.has_memory_changed for row in rows],
        "mainDuration": [_milliseconds(row.duration_s) for row in rows],
        "durationChange": [_milliseconds(row.duration_growth_s) for row in rows],
        "hasDurationChanged": [row.has_duration_changed for row in rows],
    }


def _signed_size_code(size_bytes: int | None) -> float | None:
    if size_bytes is None:
        return None
    return size_code(size_bytes) if size_bytes >= 0 else -size_code(-size_bytes)


def _milliseconds(time_s: float | None) -> int | None:
    return None if time_s is None else round(time_s * 1000)


def _need_on_own_device(test: TestReport) -> float | None:
    """The test's need on its first device, if it has memory on several. Otherwise None."""
    if not test.memory_needs_bytes or test.memory_need_bytes is None:
        return None
    return _signed_size_code(test.memory_needs_bytes.get(own_uuids(test)[0]))


def _texts(
    tests: Sequence[TestReport], describe: Callable[[TestReport], str], key: Callable[[TestReport], Hashable]
) -> list[str]:
    """Describes each test. For speed, `describe` is called only once for each distinct key."""
    examples = {key(test): test for test in tests}
    texts = {shared_key: describe(test) for shared_key, test in examples.items()}
    return [texts[key(test)] for test in tests]


def _rounded(value: float) -> float:
    """Drops digits that the page does not show. A non-zero value never becomes 0."""
    return _LEAST_ABOVE_ZERO if 0 < value < _LEAST_ABOVE_ZERO else round(value, _DECIMALS)


def _peak_after_ms(test: TestReport) -> int | None:
    if test.memory_peak_time_ns is None:
        return None
    return test.memory_peak_time_ns // NS_PER_MS - test.start_ns // NS_PER_MS


def _devices_of(test: TestReport, device_indexes: Mapping[str, int]) -> list[int]:
    """The indexes of a test's own devices. If the job has several, a test that used no memory has none."""
    if len(device_indexes) == 1:
        return [0]
    return [device_indexes[uuid] for uuid in own_uuids(test) if uuid in device_indexes]
