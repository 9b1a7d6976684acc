"""A job's history: its last passing builds on one kind of device, each made of one or more shards."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from ci_gpu.baseline import from_report
from ci_gpu.baseline.addresses import shared_id, with_stable_names
from ci_gpu.baseline.figures import Figures, by_name, joined, unknown_lowest
from ci_gpu.baseline.identity import build_id, has_overlapping_tests, is_packed
from ci_gpu.baseline.many_tests import tests_by_name
from ci_gpu.model.devices import cuda_version_of
from ci_gpu.model.meters import highest
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.report.types import Report

MAX_RUNS = 10
# A test that this many consecutive runs of main have skipped is no longer expected to run.
_RUNS_TO_ACCEPT_SKIP = 2
_CLOCK_SKEW_NS = 300 * NS_PER_S  # The clock difference tolerated between machines.


class Shard(NamedTuple):
    """The data that a baseline stores from one report: one job of a build, or one command in a job."""

    build_id: str
    name: str | None
    attempt: int  # 0 where the CI system does not count attempts
    job_id: str | None
    run_ids: tuple[str, ...]
    start: str  # ISO 8601, or empty
    revision: str | None
    device_count: int
    memory_total_bytes: int | None  # The memory of the smallest device.
    is_packed: bool | None
    has_overlapping_tests: bool | None
    driver_cuda_version: int | None  # The newest CUDA that the node's driver supports. 12080 is 12.8.
    job: Figures
    phases: dict[str, Figures]
    tests: Mapping[str, Figures]
    # One entry per shared fixture and per process that set the fixture up.
    fixtures: Sequence[tuple[str, Figures]] = ()

    @property
    def ran_serially(self) -> bool:
        """Whether the tests ran one after another, rather than in parallel as under xdist."""
        return not self.has_overlapping_tests

    @property
    def uses_gpu(self) -> bool:
        """Whether any of its tests is known to use the GPU."""
        return any(test.uses_gpu for test in self.tests.values())

    @property
    def has_totals(self) -> bool:
        """Whether the shard has figures for its job and phases, with which later runs can be compared."""
        return self.job != Figures()

    def without_totals(self) -> "Shard":
        """Returns a copy without the job and phase figures, for a run that skipped part of its work."""
        return self._replace(job=Figures(), phases={})

    def without_times(self) -> "Shard":
        """Returns a copy without durations, for comparing a packed run with an unpacked run."""
        tests = ((name, test._replace(duration_s=None)) for name, test in self.tests.items())
        return self._replace(
            job=self.job._replace(duration_s=None),
            phases={name: phase._replace(duration_s=None) for name, phase in self.phases.items()},
            tests=tests_by_name(tests, len(self.tests)),
        )

    def shares_a_run_with(self, other: "Shard") -> bool:
        """Whether the two shards have a sampler run in common."""
        return not set(self.run_ids).isdisjoint(other.run_ids)

    def is_replaced_by(self, other: "Shard") -> bool:
        """Whether `other` is a longer report of the same run, or a later attempt at the same job."""
        if self.shares_a_run_with(other):
            return unknown_lowest(other.job.duration_s) > unknown_lowest(self.job.duration_s)
        if (self.build_id, self.name) != (other.build_id, other.name) or other.attempt <= self.attempt:
            return False
        if self.tests and other.tests:
            # A CI system may give several jobs the same name. Only their tests distinguish them.
            return not self.test_ids().isdisjoint(other.test_ids())
        return True

    def test_ids(self) -> set[str]:
        """Returns the ids of the shard's tests, with object addresses removed."""
        return set(map(shared_id, self.tests))


class WholeRun(NamedTuple):
    """The combined figures of all shards of one build."""

    job_count: int
    job: Figures
    phases: dict[str, Figures]
    tests: Mapping[str, Figures]  # Keyed by test id, with object addresses removed.
    fixtures: dict[str, Figures]
    has_totals: bool  # Whether every shard has figures for its job and phases.

    @property
    def ran_only_cpu_tests(self) -> bool:
        """Whether the run has tests, none of which is known to use the GPU."""
        return bool(self.tests) and not any(test.uses_gpu for test in self.tests.values())


def shard_of(report: Report, *, only_passed: bool = True) -> Shard:
    """Extracts the data that a baseline stores from a report. By default it includes only passed tests."""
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
        driver_cuda_version=highest(*(cuda_version_of(device.inventory) for device in report.devices)),
        job=from_report.of_job(report),
        phases=by_name(from_report.of_phases(report)),
        tests=tests_by_name(from_report.of_tests(report, only_passed=only_passed), len(report.tests)),
        fixtures=list(from_report.of_fixtures(report)),
    )


def with_shard(history: Sequence[Shard], new: Shard) -> list[Shard]:
    """Returns the history with `new` added, trimmed to the latest `MAX_RUNS` builds.

    The history is unchanged if it already contains the same run, or a later attempt at the same job.
    """
    kept = [shard for shard in history if not shard.is_replaced_by(new)]
    if any(new.is_replaced_by(shard) or new.shares_a_run_with(shard) for shard in kept):
        return list(history)
    return [shard for build in builds([*kept, new])[-MAX_RUNS:] for shard in build]


def builds(shards: Sequence[Shard]) -> list[list[Shard]]:
    """Groups shards by build, oldest build first.

    A build dated in the future comes from a machine with a wrong clock, and is treated as the oldest.
    """
    by_build: dict[str, list[Shard]] = {}
    for shard in shards:
        by_build.setdefault(shard.build_id, []).append(shard)
    now = iso_time(time.time_ns() + _CLOCK_SKEW_NS)

    def age_order(build: list[Shard]) -> tuple[bool, str]:
        start = min(shard.start for shard in build)
        return start <= now, start

    return sorted(by_build.values(), key=age_order)


def recent_gpu_tests(shards: Sequence[Shard]) -> list[Mapping[str, Figures]]:
    """Returns the tests of each of the latest builds that used the GPU.

    A new run is expected not to skip the GPU tests among them.
    """
    on_gpu = [build for build in builds(shards) if any(shard.uses_gpu for shard in build)]
    return [added_up(build).tests for build in on_gpu[-_RUNS_TO_ACCEPT_SKIP:]]


def has_indistinguishable_jobs(build: Sequence[Shard]) -> bool:
    """Whether two jobs of a build look identical, as when a reusable workflow is called twice.

    Real shards have at most half of their tests in common or, if they have no tests, have different names.
    """
    names = [shard.name for shard in build if not shard.tests]
    if len(set(names)) < len(names):
        return True
    pairs = combinations([shard.test_ids() for shard in build if shard.tests], 2)
    return any(2 * len(one & other) > min(len(one), len(other)) for one, other in pairs)


def added_up(shards: Sequence[Shard]) -> WholeRun:
    """Combines the shards of one build into a single run."""
    return WholeRun(
        job_count=len(shards),
        job=joined([shard.job for shard in shards]),
        phases=by_name(pair for shard in shards for pair in shard.phases.items()),
        tests=with_stable_names(_all_tests(shards)),
        fixtures=by_name(pair for shard in shards for pair in shard.fixtures),
        has_totals=all(shard.has_totals for shard in shards),
    )


def _all_tests(shards: Sequence[Shard]) -> Mapping[str, Figures]:
    if len(shards) == 1:
        return shards[0].tests
    return tests_by_name(_each_test_once(shards), sum(len(shard.tests) for shard in shards))


def _each_test_once(shards: Sequence[Shard]) -> Iterator[tuple[str, Figures]]:
    shard_counts = Counter(name for shard in shards for name in shard.tests)
    for shard in shards:
        for name, test in shard.tests.items():
            shard_count = shard_counts.pop(name, 0)
            if shard_count == 1:
                yield name, test
            elif shard_count:
                parts = [each.tests[name] for each in shards if name in each.tests]
                yield name, reduce(_joined_across_shards, parts)


def _joined_across_shards(earlier: Figures, later: Figures) -> Figures:
    """Several shards may run the same test, such as a setup check. Its durations are not summed."""
    return joined([earlier, later])._replace(duration_s=later.duration_s)


def _run_ids(report: Report) -> tuple[str, ...]:
    """Returns the report's run ids. If another tool has removed them, derives an id from the content."""
    if ids := tuple(run.run_id for run in report.runs if run.run_id):
        return ids
    content = repr((report.job, report.duration_ns, report.devices))
    return (hashlib.sha256(content.encode()).hexdigest()[:32],)
