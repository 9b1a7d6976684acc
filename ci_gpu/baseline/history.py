"""A job's history: its last passing builds on one kind of device, each made of one or more shards."""

import hashlib
import time
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from ci_gpu.baseline import from_report
from ci_gpu.baseline.addresses import shared_id, with_stable_names
from ci_gpu.baseline.figures import Figures, by_name, joined, unknown_lowest
from ci_gpu.baseline.identity import build_id, has_overlapping_tests, is_packed
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.report.types import Report

MAX_RUNS = 10
_RUNS_TO_ACCEPT_SKIP = 2  # of main: a test that they have all skipped is no longer expected
_CLOCK_SKEW_NS = 300 * NS_PER_S  # between the machines of one fleet


class Shard(NamedTuple):
    """What a baseline keeps of one report: of one job of a build, or of one command of such a job."""

    build_id: str
    name: str | None
    attempt: int  # 0 where the CI system does not count attempts
    job_id: str | None
    run_ids: tuple[str, ...]
    start: str  # ISO 8601, or empty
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
        """Whether its tests ran one after another, and not side by side as under xdist."""
        return not self.has_overlapping_tests

    @property
    def uses_gpu(self) -> bool:
        """Whether any of its tests is known to use the GPU."""
        return any(test.uses_gpu for test in self.tests.values())

    @property
    def sets_levels(self) -> bool:
        """Whether a later run can be held to the figures of its job and phases."""
        return self.job != Figures()

    def without_levels(self) -> "Shard":
        """Drops the figures of its job and phases, for a run that skipped a part of its work."""
        return self._replace(job=Figures(), phases={})

    def without_times(self) -> "Shard":
        """Drops all its times, for a comparison with a run whose times are of another kind."""
        return self._replace(
            job=self.job._replace(duration_s=None),
            phases={name: phase._replace(duration_s=None) for name, phase in self.phases.items()},
            tests={name: test._replace(duration_s=None) for name, test in self.tests.items()},
        )

    def shares_a_run_with(self, other: "Shard") -> bool:
        """Whether both were made from the same run of a sampler."""
        return not set(self.run_ids).isdisjoint(other.run_ids)

    def is_replaced_by(self, other: "Shard") -> bool:
        """Whether the other is a longer account of the same run, or a later attempt at the same job."""
        if self.shares_a_run_with(other):
            return unknown_lowest(other.job.duration_s) > unknown_lowest(self.job.duration_s)
        if (self.build_id, self.name) != (other.build_id, other.name) or other.attempt <= self.attempt:
            return False
        if self.tests and other.tests:
            # Jobs to which a CI system gives one name can be told apart only by their tests.
            return not self.test_ids().isdisjoint(other.test_ids())
        return True

    def test_ids(self) -> set[str]:
        """Returns the ids of its tests, without addresses."""
        return set(map(shared_id, self.tests))


class WholeRun(NamedTuple):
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


def shard_of(report: Report, *, only_passed: bool = True) -> Shard:
    """Takes from a report what a baseline keeps of it. By default, that is only the tests that passed."""
    job = report.job
    run_ids = _run_ids(report)
    sizes_bytes = [device.memory_total_bytes for device in report.devices if device.memory_total_bytes]
    return Shard(
        build_id=build_id(report) or run_ids[0],
        name=job.shard,
        attempt=0 if job.attempt is None else job.attempt,
        job_id=job.id,
        run_ids=run_ids,
        start=job.start or "",
        revision=job.revision,
        device_count=len(report.devices),
        memory_total_bytes=min(sizes_bytes, default=None),
        is_packed=is_packed(report),
        has_overlapping_tests=has_overlapping_tests(report),
        job=from_report.of_job(report),
        phases=by_name(from_report.of_phases(report)),
        tests=by_name(from_report.of_tests(report, only_passed=only_passed)),
        fixtures=list(from_report.of_fixtures(report)),
    )


def with_shard(history: Sequence[Shard], new: Shard) -> list[Shard]:
    """Returns the history with one more shard, and without the builds that are then too old.

    It stays the same if it already has that run, or a later attempt at it.
    """
    kept = [shard for shard in history if not shard.is_replaced_by(new)]
    if any(new.is_replaced_by(shard) or new.shares_a_run_with(shard) for shard in kept):
        return list(history)
    return [shard for build in builds([*kept, new])[-MAX_RUNS:] for shard in build]


def builds(shards: Sequence[Shard]) -> list[list[Shard]]:
    """Groups shards by their build, the oldest first.

    A build that is dated in the future had a wrong clock, and counts as the oldest.
    """
    by_build: dict[str, list[Shard]] = {}
    for shard in shards:
        by_build.setdefault(shard.build_id, []).append(shard)
    now = iso_time(time.time_ns() + _CLOCK_SKEW_NS)

    def age_order(build: list[Shard]) -> tuple[bool, str]:
        start = min(shard.start for shard in build)
        return start <= now, start

    return sorted(by_build.values(), key=age_order)


def recent_gpu_tests(shards: Sequence[Shard]) -> list[dict[str, Figures]]:
    """Returns the tests of the last builds that used the GPU, which a new run is expected not to skip."""
    on_gpu = [build for build in builds(shards) if any(shard.uses_gpu for shard in build)]
    return [added_up(build).tests for build in on_gpu[-_RUNS_TO_ACCEPT_SKIP:]]


def has_twins(build: Sequence[Shard]) -> bool:
    """Whether two jobs of a build cannot be told apart, as with two calls of one reusable workflow.

    A true shard has mostly tests of its own or, if it has none, a name of its own.
    """
    names = [shard.name for shard in build if not shard.tests]
    if len(set(names)) < len(names):
        return True
    pairs = combinations([shard.test_ids() for shard in build if shard.tests], 2)
    return any(2 * len(one & other) > min(len(one), len(other)) for one, other in pairs)


def added_up(shards: Sequence[Shard]) -> WholeRun:
    """Adds the shards of one build up to one run."""
    return WholeRun(
        job_count=len(shards),
        job=joined([shard.job for shard in shards]),
        phases=by_name(pair for shard in shards for pair in shard.phases.items()),
        tests=with_stable_names(_all_tests(shards)),
        fixtures=by_name(pair for shard in shards for pair in shard.fixtures),
        sets_levels=all(shard.sets_levels for shard in shards),
    )


def _all_tests(shards: Sequence[Shard]) -> dict[str, Figures]:
    if len(shards) == 1:
        return shards[0].tests
    tests: dict[str, Figures] = {}
    for shard in shards:
        for name, test in shard.tests.items():
            if name in tests:
                # A test that every shard runs, as a check of the set-up, takes no longer for that.
                test = joined([tests[name], test])._replace(duration_s=test.duration_s)
            tests[name] = test
    return tests


def _run_ids(report: Report) -> tuple[str, ...]:
    """The ids of the report's runs. If another tool has dropped them, one is made from its content."""
    if ids := tuple(run.run_id for run in report.runs if run.run_id):
        return ids
    content = repr((report.job, report.duration_ns, report.devices))
    return (hashlib.sha256(content.encode()).hexdigest()[:32],)
