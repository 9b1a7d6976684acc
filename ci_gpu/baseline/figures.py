"""What a baseline keeps, and a comparison looks at, of a job, a phase, a test and a shared fixture."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from ci_gpu.baseline.identity import has_overlapping_tests, is_packed
from ci_gpu.model.meters import highest
from ci_gpu.report.formats.json_values import to_seconds
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

IMPORTS = "(imports)"  # a report's name for what importing the tests keeps
OTHER_TESTS = "(other tests)"  # stands as a fixture's name for what the tests without a turn keep
OF_TESTS = "tests"  # the basis of a job's or phase's peak that depends on the order of its tests
_NOT_PASSED = ("failed", "error", "rerun")

HeldBasis = Literal["emptied_cache", "used_cache", "live"]
"""How held memory was measured: from an emptied cache, which is tight; with what earlier tests left in the
cache; or by an earlier release, which knew only live memory and so may fall short."""


class Figures(NamedTuple):
    """The figures of one run. A job and a phase have only the first four."""

    memory_peak_bytes: int | None = None
    duration_s: float | None = None
    utilization_mean: float | None = None
    memory_basis: str | None = None
    memory_need_bytes: int | None = None  # the least that it needs
    need_basis: str | None = None
    memory_own_bytes: int | None = None
    memory_kept_bytes: int | None = None
    held_bytes: tuple[int, ...] | None = None  # by its process's own numbers for the devices
    held_basis: HeldBasis | None = None
    worker: int | None = None  # its process, among those of its shard
    turn: int | None = None  # its place among its shard's tests; None unless it ran once, and passed
    outcome: str | None = None

    @property
    def has_counters(self) -> bool:
        """Whether a framework's counters measured it, and not the driver's readings alone."""
        return _has_counters(self.memory_kept_bytes, self.need_basis)

    @property
    def uses_gpu(self) -> bool:
        """Whether a test is known to take memory of a device."""
        size_bytes = self.memory_peak_bytes if self.memory_need_bytes is None else self.memory_need_bytes
        return (size_bytes or 0) > (0 if self.has_counters else MEMORY_NOISE_BYTES)


def of_tests(report: Report, *, only_passed: bool = False) -> Iterator[tuple[str, Figures]]:
    """A test that was run again comes again. One that was skipped has no figures."""
    uuids = [device.uuid for device in report.devices]
    for turn, test in _with_turns(report):
        if test.outcome == "skipped" or (only_passed and test.outcome in _NOT_PASSED):
            continue
        held_bytes, held_basis = _held(test, uuids)
        figures = Figures(
            memory_peak_bytes=test.memory_peak_bytes,
            duration_s=_seconds(test.duration_ns),
            utilization_mean=_rounded(test.utilization_mean),
            memory_basis=test.memory_basis,
            memory_need_bytes=test.memory_need_bytes,
            need_basis=test.memory_need_basis,
            memory_own_bytes=test.memory_own_bytes,
            memory_kept_bytes=test.memory_kept_bytes,
            held_bytes=held_bytes,
            held_basis=held_basis,
            worker=test.worker,
            turn=turn,
            outcome=test.outcome,
        )
        yield test.id, figures


def of_fixtures(report: Report) -> Iterator[tuple[str, Figures]]:
    """A shared fixture comes once for each process that set it up."""
    for fixture in report.fixtures:
        figures = Figures(
            memory_own_bytes=fixture.memory_own_bytes,
            memory_kept_bytes=fixture.memory_kept_bytes,
            worker=fixture.worker,
        )
        yield fixture.id, figures
    kept_bytes = Counter[int | None]()
    for turn, test in _with_turns(report):
        if turn is None and test.memory_kept_bytes:
            kept_bytes[test.worker] += test.memory_kept_bytes
    for worker, size_bytes in kept_bytes.items():
        yield OTHER_TESTS, Figures(memory_kept_bytes=size_bytes, worker=worker)


def of_phases(report: Report) -> Iterator[tuple[str, Figures]]:
    """A phase that was resumed comes again."""
    spans = _order_dependent_spans(report) if report.phases else []
    for phase in report.phases:
        has_tests = any(phase.start_ns <= start_ns < phase.end_ns for start_ns, _ in spans)
        figures = Figures(
            memory_peak_bytes=phase.memory_peak_bytes,
            duration_s=_seconds(phase.duration_ns),
            utilization_mean=_rounded(phase.utilization_mean),
            memory_basis=OF_TESTS if has_tests else None,
        )
        yield phase.name, figures


def of_job(report: Report) -> Figures:
    """The figures of the job as a whole."""
    mean = _weighted_mean(
        (d.utilization and d.utilization.mean, d.utilization_known_ns) for d in report.devices
    )
    basis = OF_TESTS if _may_have_peaked_in_tests(report) else None
    return Figures(report.memory_peak_bytes, _seconds(report.duration_ns or None), mean, basis)


def joined(parts: Sequence[Figures]) -> Figures:
    """Of shards, of a phase that was resumed, or of a test that was run again."""
    if len(parts) == 1:
        return parts[0]
    fullest = max(parts, key=lambda part: -1 if part.memory_peak_bytes is None else part.memory_peak_bytes)
    heaviest = max(parts, key=lambda part: -1 if part.memory_need_bytes is None else part.memory_need_bytes)
    durations_s = [part.duration_s for part in parts]
    return heaviest._replace(
        memory_peak_bytes=fullest.memory_peak_bytes,
        memory_basis=fullest.memory_basis,
        duration_s=None if None in durations_s else round(sum(filter(None, durations_s)), 3),
        utilization_mean=_weighted_mean((part.utilization_mean, part.duration_s) for part in parts),
        memory_own_bytes=highest(*(part.memory_own_bytes for part in parts)),
        memory_kept_bytes=highest(*(part.memory_kept_bytes for part in parts)),
        held_bytes=most_held_bytes(parts),
    )


def most_held_bytes(parts: Iterable[Figures]) -> tuple[int, ...] | None:
    """The most that any of them held of each device."""
    by_device = zip_longest(*(part.held_bytes or () for part in parts), fillvalue=0)
    return tuple(map(max, by_device)) or None


def by_name(named: Iterable[tuple[str, Figures]]) -> dict[str, Figures]:
    """Joins the figures that have the same name."""
    figures: dict[str, Figures] = {}
    for name, each in named:
        figures[name] = joined([figures[name], each]) if name in figures else each
    return figures


def _with_turns(report: Report) -> Iterator[tuple[int | None, TestReport]]:
    run_counts = Counter(hash(test.id) for test in report.tests)  # the ids would take far more memory
    for turn, test in enumerate(report.tests):
        has_turn = run_counts[hash(test.id)] == 1 and test.outcome not in (*_NOT_PASSED, "skipped")
        yield turn if has_turn else None, test


def _order_dependent_spans(report: Report) -> list[tuple[int, int]]:
    """The times of the tests in which a peak shows a framework's cache, or which tests happened to meet."""
    may_meet = is_packed(report) or has_overlapping_tests(report)
    return [
        (test.start_ns, test.end_ns)
        for test in report.tests
        if test.memory_need_bytes != 0
        and (may_meet or _has_counters(test.memory_kept_bytes, test.memory_need_basis))
    ]


def _may_have_peaked_in_tests(report: Report) -> bool:
    spans = _order_dependent_spans(report)
    fullest = max(report.devices, key=lambda device: device.memory_peak_bytes or 0, default=None)
    peak_ns = fullest and fullest.memory_peak_time_ns
    if peak_ns is None:  # JSON does not have it
        return bool(spans)
    # A test's cache outlasts it, and may first be seen by a later reading.
    late_ns = 2 * max((run.interval_ns for run in report.runs), default=0)
    return any(start_ns <= peak_ns <= end_ns + late_ns for start_ns, end_ns in spans)


def _has_counters(kept_bytes: int | None, need_basis: str | None) -> bool:
    return kept_bytes is not None or need_basis in ("exact", "lower_bound")


def _held(test: TestReport, uuids: list[str]) -> tuple[tuple[int, ...] | None, HeldBasis | None]:
    if test.memory_held_bytes is not None:
        held_bytes = _by_number(test, test.memory_held_bytes, test.memory_held_by_uuid, uuids)
        return held_bytes, "emptied_cache" if test.packing else "used_cache"
    if test.memory_need_bytes is None or test.memory_need_basis == "lower_bound":
        return None, None
    return _by_number(test, test.memory_need_bytes, test.memory_needs_bytes, uuids), "live"


def _by_number(
    test: TestReport, size_bytes: int, by_uuid: Mapping[str, int] | None, uuids: list[str]
) -> tuple[int, ...]:
    """A size for each device from the test's first on, or only one if it took nothing of the others."""
    by_uuid = by_uuid or {test.uuid or "": size_bytes}
    first = uuids.index(test.first_uuid) if test.first_uuid in uuids else 0
    sizes_bytes = tuple(by_uuid.get(uuid, 0) for uuid in uuids[first:] + uuids[:first])
    return sizes_bytes if any(sizes_bytes[1:]) else (size_bytes,)


def _seconds(time_ns: int | None) -> float | None:
    return None if time_ns is None else float(to_seconds(time_ns))


def _rounded(value: float | None) -> float | None:
    return value and round(value, 3)


def _weighted_mean(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    known = [(value, weight) for value, weight in pairs if value is not None and weight]
    return round(sum(v * w for v, w in known) / sum(w for _, w in known), 3) if known else None
