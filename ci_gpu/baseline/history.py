"""One job's last passing runs on one kind of device."""

import hashlib
import time
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from ci_gpu.baseline import figures
from ci_gpu.baseline.addresses import matchable, shared_id
from ci_gpu.baseline.figures import Figures, by_name, joined
from ci_gpu.baseline.identity import build_id, has_overlapping_tests, is_packed
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.report.types import Report

MAX_RUNS = 10
_RUNS_TO_ACCEPT_SKIP = 2  # of main: a test that they have all skipped is no longer expected
_CLOCK_SKEW_NS = 300 * NS_PER_S  # between the machines of one fleet


class Shard(NamedTuple):
    """One job of a build, or one command of such a job."""

    build_id: str
    name: str | None
    attempt: int
    job_id: str | None
    run_ids: tuple[str, ...]
    start: str  # ISO 8601
    revision: str | None
    device_count: int
    memory_total_bytes: int | None  # of its smallest device
    is_packed: bool | None
    has_overlapping_tests: bool | None
    job: Figures
    phases: dict[str, Figures]
    tests: dict[str, Figures]
    fixtures: Sequence[tuple[str, Figures]] = ()  # each once for each process that set it up

    @property
    def ran_in_a_row(self) -> bool:
        """Whether no test ran beside another, as they do under xdist."""
        return not self.has_overlapping_tests

    @property
    def uses_gpu(self) -> bool:
        """Whether any of its tests does."""
        return any(test.uses_gpu for test in self.tests.values())

    @property
    def sets_levels(self) -> bool:
        """Whether the figures of its job and phases are ones to hold a later run to."""
        return self.job != Figures()

    def without_levels(self) -> "Shard":
        """For a run that skipped a part of its work: only the tests that ran show anything."""
        return self._replace(job=Figures(), phases={})

    def without_times(self) -> "Shard":
        phases, tests = (
            {name: each._replace(duration_s=None) for name, each in named.items()}
            for named in (self.phases, self.tests)
        )
        return self._replace(job=self.job._replace(duration_s=None), phases=phases, tests=tests)

    def is_replaced_by(self, other: "Shard") -> bool:
        """Legs that a CI system gives one name can be told apart only by their tests."""
        if set(self.run_ids) & set(other.run_ids):
            return (other.job.duration_s or 0) > (self.job.duration_s or 0)
        if (self.build_id, self.name) != (other.build_id, other.name) or other.attempt <= self.attempt:
            return False
        return not (self.tests and other.tests) or not self.test_ids().isdisjoint(other.test_ids())

    def test_ids(self) -> set[str]:
        """The ids of its tests, without addresses."""
        return set(map(shared_id, self.tests))


class Run(NamedTuple):
    """The shards of one build, added up."""

    job_count: int
    job: Figures
    phases: dict[str, Figures]
    tests: dict[str, Figures]  # by names without addresses
    fixtures: dict[str, Figures]
    sets_levels: bool

    @property
    def ran_only_cpu_tests(self) -> bool:
        """Whether it has tests, and none of them is known to use the GPU."""
        return bool(self.tests) and not any(test.uses_gpu for test in self.tests.values())


def shard_of(report: Report) -> Shard:
    job = report.job
    ids = tuple(run.run_id for run in report.runs if run.run_id)
    ids = ids or (hashlib.sha256(repr((job, report.duration_ns, report.devices)).encode()).hexdigest()[:32],)
    return Shard(
        build_id(report) or ids[0],
        job.shard,
        job.attempt or 0,
        job.id,
        ids,
        job.start or "",
        job.revision,
        len(report.devices),
        min((d.memory_total_bytes for d in report.devices if d.memory_total_bytes), default=None),
        is_packed(report),
        has_overlapping_tests(report),
        figures.of_job(report),
        by_name(figures.of_phases(report)),
        by_name(figures.of_tests(report, only_passed=True)),
        list(figures.of_fixtures(report)),
    )


def with_shard(shards: Sequence[Shard], new: Shard) -> list[Shard]:
    """The same list, if it has that run or a later attempt at it."""
    kept = [shard for shard in shards if not shard.is_replaced_by(new)]
    if any(new.is_replaced_by(shard) or set(shard.run_ids) & set(new.run_ids) for shard in kept):
        return list(shards)
    return [shard for build in builds([*kept, new])[-MAX_RUNS:] for shard in build]


def builds(shards: Sequence[Shard]) -> list[list[Shard]]:
    """The oldest first. One that is dated in the future had a wrong clock, and counts as the oldest."""
    by_build: dict[str, list[Shard]] = {}
    for shard in shards:
        by_build.setdefault(shard.build_id, []).append(shard)
    now = iso_time(time.time_ns() + _CLOCK_SKEW_NS)

    def age_order(build: list[Shard]) -> tuple[bool, str]:
        start = min(shard.start for shard in build)
        return start <= now, start

    return sorted(by_build.values(), key=age_order)


def recent_gpu_tests(shards: Sequence[Shard]) -> list[dict[str, Figures]]:
    """The tests of the last builds that used the GPU, which a new run is expected not to skip."""
    on_gpu = [build for build in builds(shards) if any(shard.uses_gpu for shard in build)]
    return [added_up(build).tests for build in on_gpu[-_RUNS_TO_ACCEPT_SKIP:]]


def has_twins(build: Sequence[Shard]) -> bool:
    """Whether two jobs of a build cannot be told apart, as with two calls of one reusable workflow.

    Each shard has mostly tests of its own or, if it has none, a name of its own.
    """
    names = [shard.name for shard in build if not shard.tests]
    if len(set(names)) < len(names):
        return True
    pairs = combinations([shard.test_ids() for shard in build if shard.tests], 2)
    return any(2 * len(one & other) > min(len(one), len(other)) for one, other in pairs)


def added_up(shards: Sequence[Shard]) -> Run:
    """A test that every shard runs, as a check of the set-up, takes no longer for that."""
    tests = shards[0].tests.copy()
    for shard in shards[1:]:
        for name, each in shard.tests.items():
            earlier = tests.get(name)
            tests[name] = joined([earlier, each])._replace(duration_s=each.duration_s) if earlier else each
    phases = by_name(pair for shard in shards for pair in shard.phases.items())
    job = joined([shard.job for shard in shards])
    fixtures = by_name(pair for shard in shards for pair in shard.fixtures)
    return Run(
        len(shards), job, phases, matchable(tests), fixtures, all(shard.sets_levels for shard in shards)
    )
