"""What is compared of a job, a phase and a test."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.analysis.meters import highest
from ci_gpu.analysis.report import Report, TestReport
from ci_gpu.analysis.thresholds import MEMORY_NOISE_BYTES
from ci_gpu.baseline.identity import is_packed
from ci_gpu.report.json_values import to_seconds


class Figures(NamedTuple):
    """A job's or phase's need is its heaviest test's, where there are counters: a peak has caches in it."""

    memory_peak_bytes: int | None = None
    duration_s: float | None = None
    utilization_mean: float | None = None
    memory_basis: str | None = None
    memory_need_bytes: int | None = None
    need_basis: str | None = None
    least_need_bytes: int | None = None  # where the need is an upper bound
    needs_bytes: tuple[int, ...] | None = None  # of each device from the test's first on, unless only of that

    @property
    def sure_need_bytes(self) -> int | None:
        return (self.least_need_bytes or 0) if self.need_basis == "upper_bound" else self.memory_need_bytes

    @property
    def uses_gpu(self) -> bool:
        """Whether a test is known to take memory of a device."""
        size_bytes = self.memory_peak_bytes if self.memory_need_bytes is None else self.sure_need_bytes
        return (size_bytes or 0) > (0 if self.need_basis == "upper_bound" else MEMORY_NOISE_BYTES)


def of_tests(report: Report, *, only_passed: bool = False) -> Iterator[tuple[str, Figures]]:
    """A test that was run again comes again. One that was skipped has no figures."""
    uuids = [device.uuid for device in report.devices]
    for test in report.tests:
        if test.outcome == "skipped" or (only_passed and test.outcome in ("failed", "error", "rerun")):
            continue
        need = (test.memory_need_bytes, test.memory_need_basis, None)
        use = (test.memory_peak_bytes, _seconds(test.duration_ns), _rounded(test.utilization_mean))
        yield test.id, Figures(*use, test.memory_basis, *need, _needs_bytes(test, uuids))


def of_phases(report: Report) -> Iterator[tuple[str, Figures]]:
    needs = _needs_by_time(report, [(phase.start_ns, phase.end_ns) for phase in report.phases])
    for phase, need in zip(report.phases, needs, strict=True):
        peak_bytes = _unpacked_peak_bytes(report, phase.memory_peak_bytes, phase.start_ns, phase.end_ns)
        use = (peak_bytes, _seconds(phase.duration_ns), _rounded(phase.utilization_mean))
        yield phase.name, Figures._make((*use, None, *need[4:]))


def of_job(report: Report) -> Figures:
    mean = _weighted_mean(
        (d.utilization and d.utilization.mean, d.utilization_known_ns) for d in report.devices
    )
    [need] = _needs_by_time(report, [(0, 1 << 63)])
    peak_bytes = _unpacked_peak_bytes(report, report.memory_peak_bytes, 0, 1 << 63)
    return Figures(peak_bytes, _seconds(report.duration_ns or None), mean, None, *need[4:])


def joined(parts: Sequence[Figures]) -> Figures:
    """Of shards, of a phase that was resumed, or of a test that was run again."""
    if len(parts) == 1:
        return parts[0]
    fullest = max(parts, key=lambda part: -1 if part.memory_peak_bytes is None else part.memory_peak_bytes)
    heaviest = max(parts, key=lambda part: -1 if part.memory_need_bytes is None else part.memory_need_bytes)
    durations_s = [part.duration_s for part in parts]
    least_bytes = highest(*(part.sure_need_bytes for part in parts))
    return heaviest._replace(
        memory_peak_bytes=fullest.memory_peak_bytes,
        memory_basis=fullest.memory_basis,
        duration_s=None if None in durations_s else round(sum(filter(None, durations_s)), 3),
        utilization_mean=_weighted_mean((part.utilization_mean, part.duration_s) for part in parts),
        least_need_bytes=least_bytes if heaviest.need_basis == "upper_bound" else None,
    )


def by_name(named: Iterable[tuple[str, Figures]]) -> dict[str, Figures]:
    figures: dict[str, Figures] = {}
    for name, each in named:
        figures[name] = joined([figures[name], each]) if name in figures else each
    return figures


def _unpacked_peak_bytes(report: Report, peak_bytes: int | None, start_ns: int, end_ns: int) -> int | None:
    """The peak of packed tests says only which of them happened to meet, so the heaviest stands in."""
    tests = report.tests if is_packed(report) else ()
    needs_bytes = [t.memory_need_bytes for t in tests if t.packing and start_ns <= t.start_ns < end_ns]
    return highest(*needs_bytes) if needs_bytes else peak_bytes


def _needs_by_time(report: Report, stretches: Sequence[tuple[int, int]]) -> list[Figures]:
    most_bytes, least_bytes, has_counters = (
        [0] * len(stretches),
        [0] * len(stretches),
        [False] * len(stretches),
    )
    for test in report.tests if stretches else ():
        if need_bytes := test.memory_need_bytes:
            for place, (start_ns, end_ns) in enumerate(stretches):
                if start_ns <= test.start_ns < end_ns:
                    most_bytes[place] = max(most_bytes[place], need_bytes)
                    least_bytes[place] = max(least_bytes[place], test.memory_need_bytes or 0)
                    has_counters[place] |= test.memory_need_basis != "sampled"
    return [
        Figures(None, None, None, None, most, *(("exact", None) if least == most else ("upper_bound", least)))
        if is_counted
        else Figures()
        for most, least, is_counted in zip(most_bytes, least_bytes, has_counters, strict=True)
    ]


def _needs_bytes(test: TestReport, uuids: list[str]) -> tuple[int, ...] | None:
    if len(uuids) < 2 or not test.memory_need_bytes or not (test.memory_needs_bytes or test.uuid):
        return None
    by_uuid = test.memory_needs_bytes or {test.uuid or "": test.memory_need_bytes}
    first = uuids.index(test.first_uuid) if test.first_uuid in uuids else 0
    sizes_bytes = tuple(by_uuid.get(uuid, 0) for uuid in uuids[first:] + uuids[:first])
    return sizes_bytes if any(sizes_bytes[1:]) else None


def _seconds(time_ns: int | None) -> float | None:
    return None if time_ns is None else float(to_seconds(time_ns))


def _rounded(value: float | None) -> float | None:
    return value and round(value, 3)


def _weighted_mean(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    known = [(value, weight) for value, weight in pairs if value is not None and weight]
    return round(sum(v * w for v, w in known) / sum(w for _, w in known), 3) if known else None
