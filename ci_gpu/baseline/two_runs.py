"""A run against one earlier run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ci_gpu.baseline import figures
from ci_gpu.baseline.addresses import has_address, matchable
from ci_gpu.baseline.change import Change, Kind, largest_first
from ci_gpu.baseline.comparison import (
    NO_NAME,
    Comparison,
    all_gpu_tests_skipped,
    blind_spots,
    shared_changes,
    with_first_tests,
    without_skipped,
)
from ci_gpu.baseline.explained import with_order_of_memory, with_order_of_time
from ci_gpu.baseline.figures import Figures, by_name, joined
from ci_gpu.baseline.identity import device_names, is_packed, run_ids, why_cut
from ci_gpu.baseline.omissions import count_tests, describe_skipped, too_few_compared
from ci_gpu.baseline.order import Process, processes_of
from ci_gpu.baseline.skipped import skipped_gpu_tests, skipped_ids
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.coverage import is_memory_known, known_share
from ci_gpu.report.names import count, quoted
from ci_gpu.report.sections.wording import size
from ci_gpu.report.types import Report

_COVERAGE_APART = 0.1


class _Side:
    """What is kept of one side's reports, without the bulk of their tests."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reports: list[Report] = []
        self.jobs: list[Figures] = []
        self.fixtures: list[tuple[str, Figures]] = []
        self.processes: list[Process] = []
        self.skipped: set[str] = set()
        self.cuts: list[str] = []
        self.has_counters = False

    def add(self, report: Report, phases: "_Pairs", tests: "_Pairs", *, has_times: bool) -> None:
        changes: dict[str, Any] = {} if has_times else {"duration_s": None}
        for pairs, named in ((phases, figures.of_phases(report)), (tests, figures.of_tests(report))):
            pairs.add(
                self.name, named if has_times else ((name, each._replace(**changes)) for name, each in named)
            )
        self.jobs.append(figures.of_job(report)._replace(**changes))
        fixtures = list(figures.of_fixtures(report))
        self.fixtures += fixtures
        self.processes += processes_of(figures.of_tests(report), fixtures)
        self.skipped |= skipped_ids(report)
        if why := why_cut(report):
            self.cuts.append(f"the {self.name} run {why}")
        self.has_counters |= any(test.memory_own_bytes for test in report.tests)
        self.reports.append(report._replace(tests=()))

    def blind_spots(self) -> list[str]:
        return [] if self.has_counters else blind_spots(self.name, self.reports)


def compare_runs(shards: Iterable[Report], base: Iterable[Report]) -> Comparison:
    """Sets a run against one earlier run. Given one at a time, no two reports are in memory whole."""
    phases = _Pairs("phase")
    tests = _Pairs("test")
    new = _Side("new")
    old = _Side("base")
    is_unlike = False
    for side, reports in ((new, shards), (old, base)):
        for report in reports:
            is_unlike = side is old and is_packed(report) != any(map(is_packed, new.reports))
            side.add(report, phases, tests, has_times=not is_unlike)
            del report
        tests.finish(side.name)
    for place, test in enumerate(tests.changes):
        test = with_order_of_memory(test, old.processes, new.processes)
        tests.changes[place] = with_order_of_time(test, old.processes, new.processes)
    [before] = old.reports
    name = new.reports[0].job.name or before.job.name or NO_NAME
    job = Change("job", name, joined(old.jobs)[:], joined(new.jobs)[:])
    job, *phase_changes = with_first_tests([job, *phases.sorted()], tests.changes)
    fixtures = _Pairs("fixture")
    fixtures.add("new", new.fixtures)
    fixtures.add("base", old.fixtures)

    ran = (test.name for test in tests.changes if test.new)
    skipped_on_gpu = skipped_gpu_tests(new.skipped, ran, [_base_tests(tests.changes)])
    omissions = [describe_skipped(skipped_on_gpu, "in the base")] if skipped_on_gpu else []
    omissions += all_gpu_tests_skipped("base", old.reports)
    omissions += all_gpu_tests_skipped("new", new.reports)
    cuts = list(dict.fromkeys(new.cuts + old.cuts))
    if not cuts:
        omissions += too_few_compared(
            tests.changes, count_tests(each for _, each in _base_tests(tests.changes))
        )
    warnings = list(_warnings(before, new.reports, tests.changes))
    if is_unlike:
        warnings.append("Only one run was packed, so times are not compared.")
    return Comparison(
        job,
        phase_changes,
        without_skipped(tests.sorted(), new.skipped),
        warnings,
        any(report.simulated for report in (before, *new.reports)),
        list(dict.fromkeys(why for report in new.reports for why in _mismatches(before, report))),
        cuts,
        old.blind_spots() + new.blind_spots(),
        omissions=omissions[:1],
        skipped_gpu_tests=skipped_on_gpu,
        shared=shared_changes(fixtures.changes, old.processes, new.processes),
    )


def _base_tests(tests: Iterable[Change]) -> Iterator[tuple[str, Figures]]:
    return ((test.name, Figures(*test.base)) for test in tests if test.base)


class _Pairs:
    """Pairs phases or tests by name. A phase that was resumed, or a test that was run again, is one."""

    def __init__(self, kind: Kind) -> None:
        self.changes = PackedList(Change)
        self._kind = kind
        self._places: dict[str, int] = {}
        self._with_addresses: list[tuple[str, Figures]] = []

    def finish(self, side: str) -> None:
        """Adds the tests with addresses in their ids, which get their names only once all are known."""
        waiting = matchable(by_name(self._with_addresses))
        self._with_addresses = []
        self.add(side, waiting.items())

    def add(self, side: str, named: Iterable[tuple[str, Figures]]) -> None:
        for name, each in named:
            if self._kind == "test" and has_address(name):
                self._with_addresses.append((name, each))
                continue
            place = self._places.setdefault(name, len(self.changes))
            if place == len(self.changes):
                sides = (each[:], None) if side == "base" else (None, each[:])
                self.changes.append(Change(self._kind, name or NO_NAME, *sides))
            else:
                earlier = getattr(change := self.changes[place], side)
                whole = (joined([Figures(*earlier), each]) if earlier else each)[:]
                self.changes[place] = (
                    change._replace(base=whole) if side == "base" else change._replace(new=whole)
                )

    def sorted(self) -> Sequence[Change]:
        self._places.clear()
        self.changes.sort(largest_first)
        return self.changes


def _mismatches(base: Report, new: Report) -> Iterator[str]:
    names = (base.job.key, new.job.key) if base.job.key and new.job.key else (base.job.name, new.job.name)
    if names[0] and names[1] and names[0] != names[1]:
        yield f"the base is a run of another job, {quoted(names[0])} and not {quoted(names[1])}"
    before = device_names(base)
    now = device_names(new)
    if before and now and before != now:
        yield f"the base ran on another kind of device, {quoted(before)} and not {quoted(now)}"


def _warnings(base: Report, shards: Sequence[Report], tests: Sequence[Change]) -> Iterator[str]:
    if other := next((new for new in shards if _hardware(new) != _hardware(base)), None):
        yield f"The hardware differs: {_hardware(base)} in the base, {_hardware(other)} in the new run."
    sides = (base.devices, [device for new in shards for device in new.devices])
    shares = [min((known_share(d, "memory") for d in devices), default=0) for devices in sides]
    before, after = (f"{share:.0%}" if share else "unknown" for share in shares)
    if not all(map(is_memory_known, (base, *shards))) or max(shares) - min(shares) > _COVERAGE_APART:
        state = "is low" if before == after else "differs"
        yield f"The coverage {state}: {before} in the base, {after} in the new run. A gap can hide a peak."
    if apart := sum(test.bases_differ for test in tests):
        yield f"The memory of {count(apart, 'test')} was not measured in the same way in both runs."
    if any(run_ids(base) & run_ids(new) for new in shards):
        yield "The same run is on both sides."


def _hardware(report: Report) -> str:
    kinds = Counter(
        f"{quoted(d.name or 'GPU')} ({size(d.memory_total_bytes or None)})" for d in report.devices
    )
    return " and ".join(f"{number} x {kind}" for kind, number in sorted(kinds.items())) or "no GPU"
