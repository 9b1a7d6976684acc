"""Every test, as columns of JSON, which compress far better than rows. Unknown is null."""

from collections.abc import Mapping
from typing import Any

from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.formats.html.steps import size_code
from ci_gpu.report.names import shorten
from ci_gpu.report.sections import wording
from ci_gpu.report.types import Report, TestReport

_SIZES = {
    "ownBytes": "memory_own_bytes",
    "needBytes": "memory_need_bytes",
    "startBytes": "memory_start_bytes",
    "peakBytes": "memory_peak_bytes",
    "endBytes": "memory_end_bytes",
    "torchBytes": "framework_peak_bytes",
    "hostBytes": "host_memory_peak_bytes",
}


def columns_of_tests(report: Report, id_length: int) -> dict[str, list[Any]]:
    tests = list(report.tests)
    places = {device.uuid: place for place, device in enumerate(report.devices)}
    outcomes = {
        key: shorten(wording.outcome(test), 20)
        for key, test in {(t.outcome, t.finished): t for t in tests}.items()
    }
    bases = {
        key: wording.need_basis(test) or None for key, test in {t.memory_need_basis: t for t in tests}.items()
    }
    columns: dict[str, list[Any]] = {
        "id": [shorten(test.id, id_length) for test in tests],
        "outcome": [outcomes[test.outcome, test.finished] for test in tests],
        "start": [test.start_ns // NS_PER_MS for test in tests],
        "duration": [(test.duration_ns or 0) // NS_PER_MS for test in tests],
        "needBasis": [bases[test.memory_need_basis] for test in tests],
        "devices": [devices_of(test, places) for test in tests],
        "peakDevice": [places.get(test.uuid or "") for test in tests],
        "peakAfter": [
            t.memory_peak_time_ns and (t.memory_peak_time_ns - t.start_ns) // NS_PER_MS for t in tests
        ],
        "cores": [test.cpu_cores_mean and round(test.cpu_cores_mean, 3) for test in tests],
    }
    for key, field in _SIZES.items():
        columns[key] = [(size := getattr(test, field)) and size_code(size) for test in tests]
    return columns


def devices_of(test: TestReport, places: Mapping[str, int]) -> list[int]:
    """By their places in the report, first the one where it allocated the most.

    Among several devices, a test that took nothing has none.
    """
    if len(places) == 1:
        return [0]
    if test.memory_needs_bytes:
        needs = test.memory_needs_bytes
        uuids = sorted(needs, key=lambda uuid: (uuid != test.uuid, -needs[uuid]))
    else:
        size_bytes = test.memory_peak_bytes if test.memory_need_bytes is None else test.memory_need_bytes
        uuids = [test.uuid] if test.uuid and size_bytes else []
    return [places[uuid] for uuid in uuids if uuid in places]
