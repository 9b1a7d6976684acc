"""Compares the times of a job that timed out with main's: where did the time go, and how much was left?"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple

from ci_gpu.analysis.findings.health import throttled
from ci_gpu.analysis.interruptions import interruption_ns
from ci_gpu.analysis.replay.progress import SessionProgress
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.baseline.identity import device_kind, is_packed, job_key
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import NS_PER_S, format_duration

_RECENT_BUILDS = 3
_LEAST_TIMED_S = 0.05  # the ratio of shorter times is noise
# A job is evenly slower if it has this many times to compare, and three in four are this much longer.
_LEAST_RATIO_COUNT = 4
_SLOWER_RATIO = 1.15
# A part is named if it took this share of the job's time more than on main.
_NOTABLE_SHARE = 0.05
_MOST_NAMED = 3
_SAME_SUITE_SHARE = 0.1  # main's tests say what is left only if their number is this close to the job's


class _Part(NamedTuple):
    """A test or phase that main has too."""

    name: str  # as a sentence shows it
    now_s: float
    main_s: float
    is_finished: bool

    @property
    def extra_s(self) -> float:
        """How much longer it took than on main. It is negative for a part that took less."""
        return self.now_s - self.main_s


def against_main(failed: FailedRun) -> "AgainstMain | None":
    """Reads the job's history. Returns None if it has none; the report says why elsewhere."""
    report = failed.report
    if not failed.evidence.settings.baseline:
        return None
    try:
        stored = read_baseline(failed.evidence.settings.baseline).shards(job_key(report), device_kind(report))
    except UserError:
        return None
    comparable = [shard for shard in stored if bool(shard.is_packed) == is_packed(report)]
    shards = [shard for shard in comparable if shard.name == report.job.shard]
    recent = [build[-1] for build in builds(shards)[-_RECENT_BUILDS:]]
    return AgainstMain(failed, recent) if recent else None


class AgainstMain:
    """A failed run's times, beside the median times of the same shard in main's recent builds."""

    def __init__(self, failed: FailedRun, shards: Sequence[Shard]) -> None:
        self._failed = failed
        self._end_ns = interruption_ns(failed.run)
        self._spent_s = self._end_ns / NS_PER_S
        job_times_s = known(shard.job.duration_s for shard in shards)
        self._main_job_s = median(job_times_s) if job_times_s else None
        self._main_tests_s = _median_times_s([shard.tests for shard in shards])
        self._main_phases_s = _median_times_s([shard.phases for shard in shards])
        self._tests: dict[str, _Part] = {}  # by stable key
        self._new_tests_s: dict[str, float] = {}
        self._match_tests()
        self._phases = self._matched_phases()

    def usual_test_ns(self, test_id: str) -> int | None:
        """How long a test takes on main."""
        main_s = self._main_tests_s.get(stable_key(test_id))
        return None if main_s is None else round(main_s * NS_PER_S)

    def more_time_ns(self, session: SessionProgress | None) -> int | None:
        """How long the rest of main's job would take at this run's pace. None if that cannot be told."""
        if session and session.finished_count < session.test_count:
            left_s = self._time_of_tests_left_s(session)
        else:
            left_s = self._time_of_phases_left_s()
        return round(left_s * self._pace() * NS_PER_S) if left_s else None

    def where_the_time_went(self) -> list[str]:
        """Sentences that say what took longer than on main."""
        ratio = self._even_slowdown()
        if ratio:
            throttling = self._throttling_clause()
            return [f"Everything alike took about {ratio:.1f} times as long as on main{throttling}."]
        losses = self._losses()
        if losses:
            return [f"Against main, the time went to {listing(losses, _MOST_NAMED)}."]
        if self._main_job_s is None:
            return []
        usual = format_duration(self._main_job_s)
        return [f"No test or phase stands out against main, where the job takes {usual}."]

    def throttled_uuids(self) -> tuple[str, ...]:
        """The throttled devices, if they explain the timeout because the job was evenly slower."""
        if not self._even_slowdown():
            return ()
        return tuple(uuid for statement in throttled(self._failed.evidence) for uuid in statement.uuids)

    def _match_tests(self) -> None:
        for test in self._failed.report.tests:
            if test.outcome == "skipped":
                continue
            key = stable_key(test.id)
            now_s = (test.end_ns - test.start_ns) / NS_PER_S
            if key in self._main_tests_s:
                self._tests[key] = _Part(
                    f"test {quoted(test.id)}", now_s, self._main_tests_s[key], test.finished
                )
            elif not test.has_failed:
                self._new_tests_s[key] = now_s

    def _matched_phases(self) -> dict[str, _Part]:
        phases: dict[str, _Part] = {}
        for phase in self._failed.report.phases:
            key = stable_key(phase.name)
            if key in self._main_phases_s:
                earlier_s = phases[key].now_s if key in phases else 0
                now_s = earlier_s + (phase.end_ns - phase.start_ns) / NS_PER_S
                is_finished = phase.end_ns < self._end_ns
                phases[key] = _Part(
                    f"phase {quoted(phase.name)}", now_s, self._main_phases_s[key], is_finished
                )
        return phases

    def _ratios(self) -> list[float]:
        """How many times as long as on main each finished test took, or failing those, each phase."""
        of_tests = _ratios_of(self._tests.values())
        return of_tests if of_tests else _ratios_of(self._phases.values())

    def _pace(self) -> float:
        """The seconds that this run takes for each second on main. It is 1 if there is little to go by."""
        ratios = self._ratios()
        return median(ratios) if len(ratios) >= _LEAST_RATIO_COUNT else 1

    def _even_slowdown(self) -> float | None:
        """How many times as long as on main the job's parts took, if they were all slower by about that."""
        ratios = self._ratios()
        if len(ratios) < _LEAST_RATIO_COUNT:
            return None
        lower_quartile, slowdown, _ = quantiles(ratios, method="inclusive")
        if lower_quartile < _SLOWER_RATIO:
            return None
        # If one part lost much more than the common slowdown explains, that part is the news.
        parts = [*self._tests.values(), *self._phases.values()]
        common_loss_s = self._spent_s * (1 - 1 / slowdown)
        most_unexplained_s = max(part.now_s - part.main_s * slowdown for part in parts)
        return None if most_unexplained_s > common_loss_s / 2 else slowdown

    def _throttling_clause(self) -> str:
        uuids = self.throttled_uuids()
        if not uuids:
            return ""
        verb = "was" if len(uuids) == 1 else "were"
        return f", while {self._failed.evidence.name(*uuids)} {verb} throttled: retry on another node"

    def _losses(self) -> list[str]:
        """Names what took notably longer than on main, the greatest loss first."""
        least_s = _NOTABLE_SHARE * self._spent_s
        losses = [(part.extra_s, _describe(part)) for part in self._tests.values() if part.extra_s >= least_s]
        new_s = sum(self._new_tests_s.values())
        if self._main_tests_s and new_s >= least_s:
            losses.append((new_s, f"{count(len(self._new_tests_s), 'new test')} ({format_duration(new_s)})"))
        # A phase's loss is no news if the tests that were named account for it.
        in_tests_s = sum(loss_s for loss_s, _ in losses)
        with_tests = self._keys_of_phases_with_tests()
        for key, part in self._phases.items():
            explained_s = in_tests_s if key in with_tests else 0
            if part.extra_s - explained_s >= least_s:
                losses.append((part.extra_s, _describe(part)))
        return [text for _, text in sorted(losses, reverse=True)]

    def _keys_of_phases_with_tests(self) -> set[str]:
        report = self._failed.report
        starts_ns = [test.start_ns for test in report.tests]  # sorted
        return {
            stable_key(phase.name)
            for phase in report.phases
            if bisect_left(starts_ns, phase.start_ns) < bisect_left(starts_ns, phase.end_ns)
        }

    def _time_of_tests_left_s(self, session: SessionProgress) -> float | None:
        """Main's time for the tests that had not finished. None if main's suite is too unlike this one."""
        left_s = [main_s for key, main_s in self._main_tests_s.items() if key not in self._tests]
        running = [part for part in self._tests.values() if not part.is_finished]
        left_s += [max(0, part.main_s - part.now_s) for part in running]
        left_count = session.test_count - session.finished_count
        if abs(len(left_s) - left_count) > _SAME_SUITE_SHARE * session.test_count:
            return None
        return sum(left_s) / max(1, len(running))  # as many tests run side by side as were interrupted

    def _time_of_phases_left_s(self) -> float | None:
        """Main's time for the phases that had not finished or, if main has none, for the rest of the job."""
        if not self._main_phases_s:
            return None if self._main_job_s is None else max(0, self._main_job_s - self._spent_s)
        left_s = [main_s for key, main_s in self._main_phases_s.items() if key not in self._phases]
        running = [part for part in self._phases.values() if not part.is_finished]
        if any(part.extra_s > 0 for part in running):
            return None  # the phase has outlasted main's, so its length is unknown
        return sum(left_s) + sum(part.main_s - part.now_s for part in running)


def _median_times_s(all_figures: Sequence[Mapping[str, Figures]]) -> dict[str, float]:
    """The median time of each test or phase of the latest build, by its stable key."""
    times_s: dict[str, list[float]] = {stable_key(name): [] for name in all_figures[-1]}
    for by_name in all_figures:
        for name, figures in by_name.items():
            key = stable_key(name)
            if key in times_s and figures.duration_s is not None:
                times_s[key].append(figures.duration_s)
    return {key: median(times) for key, times in times_s.items() if times}


def _ratios_of(parts: Iterable[_Part]) -> list[float]:
    return [part.now_s / part.main_s for part in parts if part.is_finished and part.main_s >= _LEAST_TIMED_S]


def _describe(part: _Part) -> str:
    now = format_duration(part.now_s) if part.is_finished else f"over {format_duration(part.now_s)}"
    return f"{part.name} ({now} instead of {format_duration(part.main_s)})"
