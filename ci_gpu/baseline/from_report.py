"""Extracts the figures of the job, phases, tests and shared fixtures from a report."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ci_gpu.baseline.figures import (
    OF_TESTS,
    Figures,
    HeldBasis,
    as_tensors,
    counts_by_size,
    is_from_counters,
    joined,
    most_tensors,
    unknown_lowest,
    weighted_mean,
)
from ci_gpu.baseline.identity import has_overlapping_tests, is_packed
from ci_gpu.baseline.ranks import joined_ranks, lead_workers
from ci_gpu.model.meters import highest
from ci_gpu.model.units import GIB
from ci_gpu.report.formats.json_writer import to_seconds
from ci_gpu.report.reserved_names import OTHER_TESTS
from ci_gpu.report.types import Report, TestReport

_NOT_PASSED = ("failed", "error", "rerun", "skipped")
# A process's leaks count as lasting memory only if they add up to this much. The plugin collects garbage
# after the last test once tests have kept over 1 MiB, but an earlier release did so only from 1 GiB. Smaller
# leaks in its recordings may therefore be uncollected garbage.
_MIN_TRUSTED_LEAK_BYTES = GIB
_COPIED_FIELDS = [name for name in Figures._fields if name in TestReport._fields]


def of_tests(report: Report, *, only_passed: bool) -> Iterator[tuple[str, Figures]]:
    """Yields each test's id and figures, once per attempt. Skipped tests are left out.

    A test that ran on ranks is yielded once for all of them.
    """
    on_ranks: dict[str, dict[int, Figures]] = {}
    for name, rank, figures in _attempts(report, only_passed=only_passed):
        if rank is None:
            yield name, figures
            continue
        by_rank = on_ranks.setdefault(name, {})
        by_rank[rank] = joined([by_rank[rank], figures]) if rank in by_rank else figures
    if not on_ranks:
        return
    leads = lead_workers(report.tests)
    for name, by_rank in on_ranks.items():
        figures = joined_ranks(by_rank)
        yield name, figures._replace(worker=leads.get(figures.worker))


def _attempts(report: Report, *, only_passed: bool) -> Iterator[tuple[str, int | None, Figures]]:
    """Yields the id, the rank and the figures of each attempt."""
    left_out = _NOT_PASSED if only_passed else ("skipped",)
    uuids = [device.uuid for device in report.devices]
    lasting_bytes = _lasting_bytes_by_worker(report)
    kept = _kept_tensors(report)
    for turn, test in _with_turns(report):
        if test.outcome in left_out:
            continue
        values: dict[str, Any] = {name: _interned(getattr(test, name)) for name in _COPIED_FIELDS}
        values["duration_s"] = _seconds(test.duration_ns)
        values["utilization_mean"] = _rounded(test.utilization_mean)
        values["need_basis"] = _interned(test.memory_need_basis)
        values["held_bytes"], values["held_basis"] = _held(test, uuids)
        values["turn"] = turn
        if test.worker in lasting_bytes:
            values["memory_lasting_bytes"] = lasting_bytes[test.worker][test.id]
        values |= kept.get((test.id, test.worker), {})
        # Interning lets all compared runs share one copy of each id.
        yield sys.intern(test.id), test.rank, Figures(**values)


def of_fixtures(report: Report) -> Iterator[tuple[str, Figures]]:
    """Yields each shared fixture's id and figures, once for each process that set it up.

    Memory kept by tests that failed or were rerun is yielded as a pseudo-fixture named `OTHER_TESTS`. The
    ranks of one launch count as one process.
    """
    leads = lead_workers(report.tests)
    merged: dict[tuple[str, int | None], Figures] = {}
    for name, figures in _set_ups(report):
        worker = leads.get(figures.worker, figures.worker)
        if earlier := merged.get((name, worker)):
            figures = joined([earlier, figures])
        merged[name, worker] = figures._replace(worker=worker)
    return ((name, figures) for (name, _), figures in merged.items())


def _set_ups(report: Report) -> Iterator[tuple[str, Figures]]:
    kept = _kept_tensors(report)
    for fixture in report.fixtures:
        figures = Figures(
            memory_own_bytes=fixture.memory_own_bytes,
            memory_kept_bytes=fixture.memory_kept_bytes,
            worker=fixture.worker,
            **kept.get((fixture.id, fixture.worker), {}),
        )
        yield fixture.id, figures
    kept_bytes = Counter[int | None]()
    tensors: dict[int | None, Counter[int]] = defaultdict(Counter)
    for turn, test in _with_turns(report):
        if turn is not None:
            continue
        if test.memory_kept_bytes:
            kept_bytes[test.worker] += test.memory_kept_bytes
        # A failed attempt has no kept memory, but may have loaded a model.
        if listed := kept.pop((test.id, test.worker), {}).get("kept_tensors"):
            tensors[test.worker] += counts_by_size(listed)
    for worker in dict.fromkeys([*kept_bytes, *tensors]):
        listed = as_tensors(tensors[worker].items())
        yield OTHER_TESTS, Figures(memory_kept_bytes=kept_bytes[worker], worker=worker, kept_tensors=listed)


def _kept_tensors(report: Report) -> dict[tuple[str, int | None], dict[str, Any]]:
    """Returns the fields of `Figures` for what each test or fixture left and released, by id and worker."""
    fields: dict[tuple[str, int | None], dict[str, Any]] = {}
    for kept in report.kept_tensors:
        earlier = fields.get((kept.id, kept.worker), {})
        tensors = as_tensors(zip(kept.sizes_bytes, kept.counts, strict=False))
        fields[kept.id, kept.worker] = {
            "kept_tensors": most_tensors(earlier.get("kept_tensors"), tensors),
            "released_bytes": highest(earlier.get("released_bytes"), kept.released_bytes),
        }
    return fields


def of_phases(report: Report) -> Iterator[tuple[str, Figures]]:
    """Yields each phase's name and figures. A resumed phase is yielded once for each part.

    Phases that overlapped are left out. Even the part that one ran alone depends on the others' speed.
    """
    overlapped = {name for phase in report.phases if phase.shared_by for name in phase.shared_by}
    spans = _order_dependent_spans(report) if report.phases else []
    for phase in report.phases:
        if phase.shared_by or phase.name in overlapped:
            continue
        has_tests = any(phase.start_ns <= start_ns < phase.end_ns for start_ns, _ in spans)
        figures = Figures(
            memory_peak_bytes=phase.memory_peak_bytes,
            duration_s=_seconds(phase.duration_ns),
            utilization_mean=_rounded(phase.utilization_mean),
            memory_basis=OF_TESTS if has_tests else None,
        )
        yield phase.name, figures


def of_job(report: Report) -> Figures:
    """Returns the figures of the job as a whole."""
    utilizations = [(d.utilization.mean, d.utilization_known_ns) for d in report.devices if d.utilization]
    return Figures(
        memory_peak_bytes=report.memory_peak_bytes,
        duration_s=to_seconds(report.duration_ns) if report.duration_ns else None,
        utilization_mean=weighted_mean(utilizations),
        memory_basis=OF_TESTS if _may_have_peaked_in_tests(report) else None,
    )


def _with_turns(report: Report) -> Iterator[tuple[int | None, TestReport]]:
    """Yields each test with its position in the run. The position is None unless it ran once and passed."""
    # Hashes take far less memory than ids.
    run_counts = Counter(hash((test.id, test.rank)) for test in report.tests)
    for turn, test in enumerate(report.tests):
        has_turn = run_counts[hash((test.id, test.rank))] == 1 and test.outcome not in _NOT_PASSED
        yield turn if has_turn else None, test


def _lasting_bytes_by_worker(report: Report) -> dict[int | None, Counter[str]]:
    """Returns the memory that each test left allocated until its process ended, by worker and test id.

    A worker is included only if garbage is known to have been collected before the measurement.
    """
    if not report.leaks:
        return {}
    leaking = {leak.test for leak in report.leaks}
    workers = {test.id: test.worker for test in report.tests if test.id in leaking}
    by_worker: dict[int | None, Counter[str]] = {}
    for leak in report.leaks:
        worker = workers.get(leak.test) if leak.worker is None else leak.worker
        by_worker.setdefault(worker, Counter())[leak.test] += leak.size_bytes
    return {worker: sizes for worker, sizes in by_worker.items() if sizes.total() >= _MIN_TRUSTED_LEAK_BYTES}


def _order_dependent_spans(report: Report) -> list[tuple[int, int]]:
    """Returns the start and end of each test during which peak memory depends on the test order.

    Such a peak includes a framework's cache, or the memory of tests that happened to run in parallel.
    """
    tests = (test for test in report.tests if test.memory_need_bytes != 0)
    may_run_together = is_packed(report) or has_overlapping_tests(report)
    if not may_run_together:
        tests = (test for test in tests if is_from_counters(test.memory_kept_bytes, test.memory_need_basis))
    return [(test.start_ns, test.end_ns) for test in tests]


def _may_have_peaked_in_tests(report: Report) -> bool:
    spans = _order_dependent_spans(report)
    fullest = max(report.devices, key=lambda device: unknown_lowest(device.memory_peak_bytes), default=None)
    peak_ns = fullest.memory_peak_time_ns if fullest else None
    if peak_ns is None:  # A JSON report may omit the time of the peak.
        return bool(spans)
    # Cached memory outlives its test, so a sample up to two intervals later may be the first to see it.
    late_ns = 2 * max((run.interval_ns for run in report.runs), default=0)
    return any(start_ns <= peak_ns <= end_ns + late_ns for start_ns, end_ns in spans)


def _held(test: TestReport, uuids: list[str]) -> tuple[tuple[int, ...] | None, HeldBasis | None]:
    """Returns the test's held memory on each device, and how it was measured."""
    if test.memory_held_bytes is not None:
        held_bytes = _by_device_number(test, test.memory_held_bytes, test.memory_held_by_uuid, uuids)
        return held_bytes, "emptied_cache" if test.packing else "used_cache"
    if test.memory_need_bytes is None or test.memory_need_basis == "lower_bound":
        return None, None
    return _by_device_number(test, test.memory_need_bytes, test.memory_needs_bytes, uuids), "live"


def _by_device_number(
    test: TestReport, size_bytes: int, by_uuid: Mapping[str, int] | None, uuids: list[str]
) -> tuple[int, ...]:
    """Returns a size for each device, starting with the test's first device.

    The result has a single element if the test used no other device.
    """
    if not by_uuid:
        by_uuid = {test.uuid: size_bytes} if test.uuid else {}
    first = uuids.index(test.first_uuid) if test.first_uuid in uuids else 0
    sizes_bytes = tuple(by_uuid.get(uuid, 0) for uuid in uuids[first:] + uuids[:first])
    return sizes_bytes if any(sizes_bytes[1:]) else (size_bytes,)


def _interned(value: object) -> object:
    """Interns a string such as "passed", so that all tests share one copy. Other values are unchanged."""
    return sys.intern(value) if isinstance(value, str) else value


def _seconds(time_ns: int | None) -> float | None:
    return None if time_ns is None else to_seconds(time_ns)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
