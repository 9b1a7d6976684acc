"""What changed between two runs: for the job, each phase and each test."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ci_gpu.analysis.coverage import is_memory_known, known_share
from ci_gpu.analysis.names import count, quoted
from ci_gpu.analysis.packed import PackedList
from ci_gpu.analysis.report import Report
from ci_gpu.baseline import figures
from ci_gpu.baseline.addresses import has_address, matchable, shared_id
from ci_gpu.baseline.change import Change, Kind, largest_first
from ci_gpu.baseline.figures import Figures, by_name, joined
from ci_gpu.baseline.identity import device_names, is_packed, run_ids, why_cut
from ci_gpu.baseline.omissions import count_tests, describe_skipped, too_few_compared
from ci_gpu.baseline.skipped import SKIPPED, skipped_gpu_tests, skipped_ids
from ci_gpu.report.wording import size

NO_NAME = "(no name)"
_COVERAGE_APART = 0.1


class Comparison(NamedTuple):
    """The changes from a run or a baseline to a new run."""

    job: Change
    phases: Sequence[Change] = ()  # the largest change first
    tests: Sequence[Change] = ()
    warnings: Sequence[str] = ()
    simulated: bool = False
    mismatches: Sequence[str] = ()  # why no difference means anything
    cuts: Sequence[str] = ()  # why a side is no whole job
    blind_spots: Sequence[str] = ()  # why growth of memory may have gone unseen
    baseline_runs: int | None = None
    shards: str | None = None  # as "1 of 3 shards", if some are lacking
    lacks_runs_for_time: bool = False
    omissions: Sequence[str] = ()  # why too little was compared
    skipped_gpu_tests: Sequence[str] = ()  # those that used the GPU before

    def in_both(self) -> Iterator[Change]:
        return (change for change in chain([self.job], self.phases, self.tests) if change.base and change.new)


def compare_runs(shards: Iterable[Report], base: Iterable[Report]) -> Comparison:
    """Given one at a time, no two reports are in memory whole."""
    phases, tests = _Pairs("phase"), _Pairs("test")
    jobs: dict[str, list[Figures]] = {"new": [], "base": []}
    kept: dict[str, list[Report]] = {"new": [], "base": []}
    cuts: list[str] = []
    skipped: set[str] = set()
    for side, reports in (("new", shards), ("base", base)):
        for report in reports:
            is_unlike = side == "base" and is_packed(report) != any(map(is_packed, kept["new"]))
            changes: dict[str, Any] = {"duration_s": None} if is_unlike else {}
            for pairs, named in ((phases, figures.of_phases(report)), (tests, figures.of_tests(report))):
                pairs.add(
                    side, ((name, each._replace(**changes)) for name, each in named) if changes else named
                )
            jobs[side].append(figures.of_job(report)._replace(**changes))
            cuts += [f"the {side} run {why}"] if (why := why_cut(report)) else []
            if side == "new":
                skipped |= skipped_ids(report)
            kept[side].append(report._replace(tests=()))
            del report
        tests.finish(side)
    [before], new = kept["base"], kept["new"]
    name = new[0].job.name or before.job.name or NO_NAME
    job = Change("job", name, joined(jobs["base"])[:], joined(jobs["new"])[:])
    job, *phase_changes = apart_from_new_tests([job, *phases.sorted()], tests.changes)
    ran = (test.name for test in tests.changes if test.new)
    skipped_on_gpu = skipped_gpu_tests(skipped, ran, [_base_tests(tests.changes)])
    omissions = [describe_skipped(skipped_on_gpu, "in the base")] if skipped_on_gpu else []
    omissions += all_gpu_tests_skipped("base", [before])
    omissions += all_gpu_tests_skipped("new", new)
    if not cuts:
        omissions += too_few_compared(
            tests.changes, count_tests(each for _, each in _base_tests(tests.changes))
        )
    return Comparison(
        job,
        phase_changes,
        without_skipped(tests.sorted(), skipped),
        [
            *_warnings(before, new, tests.changes),
            *["Only one run was packed, so times are not compared."] * is_unlike,
        ],
        any(report.simulated for report in (before, *new)),
        list(dict.fromkeys(why for report in new for why in _mismatches(before, report))),
        list(dict.fromkeys(cuts)),
        [*blind_spots("base", [before]), *blind_spots("new", new)],
        omissions=omissions[:1],
        skipped_gpu_tests=skipped_on_gpu,
    )


def _base_tests(tests: Iterable[Change]) -> Iterator[tuple[str, Figures]]:
    return ((test.name, Figures(*test.base)) for test in tests if test.base)


def without_skipped(tests: Sequence[Change], skipped: Iterable[str]) -> Sequence[Change]:
    """A test that was skipped has not vanished."""
    names = set(map(shared_id, skipped))
    if not names:
        return tests
    return PackedList(Change, (test for test in tests if test.new or shared_id(test.name) not in names))


def all_gpu_tests_skipped(side: str, reports: Sequence[Report]) -> list[str]:
    """Why a side has shown too little, if each of the reports itself warns of skipped GPU tests."""
    for report in reports:
        if not any(finding.code == SKIPPED for finding in report.findings):
            return []
    return [f"the {side} run skipped tests that use the GPU"]


def apart_from_new_tests(changes: Iterable[Change], tests: Iterable[Change]) -> list[Change]:
    """Marks the job, or a phase, whose heaviest test is new. One that had no need before goes by its peak."""
    new_needs_bytes = {test.sides()[1].memory_need_bytes for test in tests if not test.base} - {None}
    return [
        change._replace(is_need_of_new_test=change.sides()[1].memory_need_bytes in new_needs_bytes)
        if change.sides()[0].memory_need_bytes is not None
        else change
        for change in changes
    ]


def blind_spots(side: str, reports: Sequence[Report]) -> list[str]:
    return [] if all(map(is_memory_known, reports)) else [f"too little is known of the {side} run's memory"]


class _Pairs:
    """Pairs phases or tests by name. A phase that was resumed, or a test that was run again, is one."""

    def __init__(self, kind: Kind) -> None:
        self.changes, self._kind = PackedList(Change), kind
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
    before, now = device_names(base), device_names(new)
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
