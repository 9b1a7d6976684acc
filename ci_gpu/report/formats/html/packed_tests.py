"""Packs every test for the page's scripts as columns, which compress better than rows. Unknown is null."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.formats.html.steps import size_code
from ci_gpu.report.names import shorten
from ci_gpu.report.sections.tests import need_basis, outcome
from ci_gpu.report.types import TEST_FIGURES, Report, TestReport

_SHOWN_FIGURES = {name: figure for name, figure in TEST_FIGURES.items() if figure.column or figure.readout}
_DECIMALS = 3
_LEAST_ABOVE_ZERO = 10**-_DECIMALS


def describe_figures() -> list[dict[str, object]]:
    """Describes each test figure for the scripts: its key, its unit and its readout label."""
    return [
        {"key": name, "unit": figure.unit, "readout": figure.readout}
        for name, figure in _SHOWN_FIGURES.items()
    ]


def columns_of_tests(report: Report, id_length: int) -> dict[str, Sequence[object]]:
    """A list for each property of a test, in the order of the report's tests. Times are milliseconds."""
    tests = list(report.tests)
    device_indexes = {device.uuid: index for index, device in enumerate(report.devices)}
    bases = _texts(tests, need_basis, key=lambda test: test.memory_need_basis)
    columns: dict[str, Sequence[object]] = {
        "id": [shorten(test.id, id_length) for test in tests],
        "outcome": _texts(tests, outcome, key=lambda test: (test.outcome, test.finished)),
        "start": [test.start_ns // NS_PER_MS for test in tests],
        "duration": [(test.end_ns - test.start_ns) // NS_PER_MS for test in tests],
        "needBasis": [basis if basis else None for basis in bases],
        "devices": [_devices_of(test, device_indexes) for test in tests],
        "peakDevice": [None if test.uuid is None else device_indexes.get(test.uuid) for test in tests],
        "peakAfter": [_peak_after_ms(test) for test in tests],
    }
    for name, figure in _SHOWN_FIGURES.items():
        encode = size_code if figure.unit == "B" else _rounded
        values = [getattr(test, name) for test in tests]
        columns[name] = [None if value is None else encode(value) for value in values]
    return columns


def _texts(
    tests: list[TestReport], describe: Callable[[TestReport], str], key: Callable[[TestReport], Hashable]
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
    return (test.memory_peak_time_ns - test.start_ns) // NS_PER_MS


def _devices_of(test: TestReport, device_indexes: Mapping[str, int]) -> list[int]:
    """The indexes of the devices that a test used, starting with the one where it allocated the most.

    If the job has several devices, a test that used no memory gets an empty list.
    """
    if len(device_indexes) == 1:
        return [0]
    needs = test.memory_needs_bytes
    if needs:
        uuids = sorted(needs, key=lambda uuid: (uuid != test.uuid, -needs[uuid]))
        return [device_indexes[uuid] for uuid in uuids if uuid in device_indexes]
    size_bytes = test.memory_peak_bytes if test.memory_need_bytes is None else test.memory_need_bytes
    if not size_bytes or test.uuid is None:
        return []
    return [device_indexes[test.uuid]] if test.uuid in device_indexes else []
