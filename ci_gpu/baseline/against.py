"""A run against the history that a baseline has of its job."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from ci_gpu.baseline.change import Change, largest_first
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
from ci_gpu.baseline.figure_changes import LEAST_RUNS_FOR_TIME, changes_of
from ci_gpu.baseline.file import Baseline, Missing
from ci_gpu.baseline.history import Run, Shard, added_up, builds, has_twins, recent_gpu_tests, shard_of
from ci_gpu.baseline.identity import device_kind, job_key, why_cut
from ci_gpu.baseline.omissions import count_tests, describe_skipped, too_few_compared
from ci_gpu.baseline.order import Process, processes_of
from ci_gpu.baseline.skipped import skipped_gpu_tests, skipped_ids
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import Report

_RECENT_RUNS = 3  # of which one at least is taken to have all its shards


class _Offered(NamedTuple):
    """One report of the new run, without the bulk of its tests."""

    report: Report
    shard: Shard
    why_cut: str | None
    skipped: frozenset[str]


def compare_with_baseline(
    reports: Iterable[Report], baseline: Baseline, *, is_whole_build: bool = False
) -> Comparison:
    """Several reports are shards of one job: all that it has, if `is_whole_build`. Raises UserError."""
    offered = _latest_attempts(
        [
            _Offered(report._replace(tests=()), shard_of(report), why_cut(report), skipped_ids(report))
            for report in reports
        ]
    )
    kept = [each.report for each in offered]
    new_shards = [each.shard for each in offered]
    new = added_up(new_shards)
    key = job_key(kept[0])
    stored = baseline.shards(key, device_kind(kept[0]))
    twins = _twins(key, stored, new_shards)
    earlier = stored if twins else _earlier(stored, new_shards)
    has_counters = any(test.has_counters for test in new.tests.values())
    comparison = Comparison(
        Change("job", kept[0].job.name or key or NO_NAME, None, new.job[:]),
        simulated=any(report.simulated for report in kept),
        mismatches=_mismatches(kept, baseline, has_runs=bool(earlier)) or twins,
        cuts=list(dict.fromkeys(f"the new run {each.why_cut}" for each in offered if each.why_cut)),
        blind_spots=[] if has_counters else blind_spots("new", kept),
        baseline_runs=len(builds(earlier)),
    )
    if comparison.mismatches:
        return comparison
    return _with_changes(comparison, offered, new, earlier, is_whole_build=is_whole_build)


def _with_changes(
    comparison: Comparison,
    offered: Sequence[_Offered],
    new: Run,
    earlier: Sequence[Shard],
    *,
    is_whole_build: bool,
) -> Comparison:
    """Sets the new run against the earlier runs of its job."""
    is_packed = any(each.shard.is_packed for each in offered)
    earlier = [shard if bool(shard.is_packed) == is_packed else shard.without_times() for shard in earlier]
    runs = list(map(added_up, builds(earlier)))
    usual_count = max(run.job_count for run in runs[-_RECENT_RUNS:])
    is_part = new.job_count < usual_count
    names = {each.shard.name for each in offered}
    same_shards = [shard for shard in earlier if shard.name in names]
    skipped = [test_id for each in offered for test_id in each.skipped]
    expected_on_gpu = recent_gpu_tests(earlier) if skipped else []
    skipped_on_gpu = skipped_gpu_tests(skipped, new.tests, map(dict.items, expected_on_gpu))
    omissions = [describe_skipped(skipped_on_gpu, "on main")] if skipped_on_gpu else []
    if not is_part:  # one shard of several may well have no use for the GPU
        omissions += all_gpu_tests_skipped("new", [each.report for each in offered])

    # A shard alone, or a job that left work undone, says nothing of the whole or of the tests that it lacks.
    if comparison.cuts or omissions or (is_part and new.tests):
        alike = []
    elif is_part:  # without tests, all there is to go by is what the same shards did before
        alike = list(map(added_up, builds(same_shards)))
    else:
        alike = runs
    alike = [run for run in alike if run.job_count == new.job_count and run.sets_levels]
    if not new.ran_only_cpu_tests:  # an earlier release kept runs that had skipped all their GPU tests
        alike = [run for run in alike if not run.ran_only_cpu_tests] or alike
    is_whole = not (is_part or comparison.cuts)
    tests = changes_of("test", new.tests, [run.tests for run in runs], is_whole=is_whole)
    before = _latest_processes(earlier, usual_count)
    timed = [shard for shard in earlier if bool(shard.is_packed) == is_packed]
    timed_before = before if len(timed) == len(earlier) else _latest_processes(timed, usual_count)
    now = _processes(each.shard for each in offered)
    tests = [with_order_of_time(with_order_of_memory(test, before, now), timed_before, now) for test in tests]
    tests.sort(key=largest_first)
    fixtures = changes_of("fixture", new.fixtures, [run.fixtures for run in runs], is_whole=False)
    job, *phases = with_first_tests(_job_and_phases(comparison.job.name, new, alike), tests)

    # A job that main does not shard yet has shards under names that the baseline lacks.
    is_shard = not is_whole_build and (is_part or (None not in names and not same_shards))
    if is_shard and same_shards:
        expected = added_up(builds(same_shards)[-1])
    else:
        expected = next(run for run in reversed(runs) if run.job_count >= usual_count)
    if not comparison.cuts:
        omissions += too_few_compared(tests, count_tests(expected.tests.values()), is_shard=is_shard)
        if not job.base and not any(test.base and test.new for test in tests):
            omissions.append("neither a test nor the job as a whole has an earlier run to be compared with")
    shards = f"{new.job_count} of {count(usual_count, 'shard')}" if is_part else None
    return comparison._replace(
        job=job,
        phases=phases,
        tests=without_skipped(tests, skipped),
        warnings=[f"This is {shards}, so only its tests are compared."] if is_part and not alike else [],
        shards=shards,
        lacks_runs_for_time=sum(map(_is_timed, runs)) < LEAST_RUNS_FOR_TIME,
        omissions=omissions[:1],
        skipped_gpu_tests=skipped_on_gpu,
        shared=shared_changes(fixtures, before, now),
    )


def _processes(shards: Iterable[Shard]) -> list[Process]:
    return [process for shard in shards for process in processes_of(shard.tests.items(), shard.fixtures)]


def _latest_processes(shards: Sequence[Shard], usual_count: int) -> list[Process]:
    """Those of the latest build. Earlier builds stand in for the shards that it lacks."""
    latest: list[Shard] = []
    for build in reversed(builds(shards)):
        names = {name for shard in latest for name in shard.tests}
        latest += [shard for shard in build if names.isdisjoint(shard.tests)]
        if len(build) >= usual_count:
            break
    return _processes(latest)


def _is_timed(run: Run) -> bool:
    return any(each.duration_s is not None for each in chain([run.job], run.tests.values()))


def _job_and_phases(name: str, new: Run, alike: Sequence[Run]) -> list[Change]:
    job = changes_of("job", {name: new.job}, [{name: run.job} for run in alike], is_whole=False)
    if not alike:
        return job
    phases = changes_of("phase", new.phases, [run.phases for run in alike], is_whole=True)
    return job + sorted(phases, key=largest_first)


def _earlier(shards: Sequence[Shard], new: Sequence[Shard]) -> list[Shard]:
    """The other shards of the run's own build are no history of it. Raises Missing."""
    own_builds = {shard.build_id for shard in new}
    earlier = [shard for shard in shards if shard.build_id not in own_builds]
    if not earlier:
        earlier = [shard for shard in shards if any(_is_same_job(shard, each) for each in new)]
    if shards and not earlier:
        raise Missing("the baseline has only other shards of this same build")
    return earlier


def _is_same_job(shard: Shard, other: Shard) -> bool:
    """Within one build. Another attempt at a job may have another id."""
    return shard.name == other.name and (shard.job_id == other.job_id or shard.attempt != other.attempt)


def _is_surely_same_job(shard: Shard, other: Shard) -> bool:
    """Where GitHub does not give a job's id, one is made of the build's id and its name. Twins share it."""
    if set(shard.run_ids) & set(other.run_ids):
        return True
    has_made_up_id = (shard.job_id or "").startswith(f"{shard.build_id}-")
    return _is_same_job(shard, other) and not (has_made_up_id and shard.attempt == other.attempt)


def _latest_attempts(offered: Sequence[_Offered]) -> list[_Offered]:
    def is_replaced(each: _Offered) -> bool:
        # A failed one may not have got to any test.
        shard = each.shard._replace(tests={}) if each.why_cut else each.shard
        return any(shard.is_replaced_by(other.shard) for other in offered)

    return list({each.shard.run_ids: each for each in offered if not is_replaced(each)}.values())


def _twins(key: str, stored: Sequence[Shard], new: Sequence[Shard]) -> list[str]:
    """Looks at the last builds, and at the run's own, of which the baseline may have other jobs already."""
    own_builds = {shard.build_id for shard in new}
    earlier = [shard for shard in stored if shard.build_id not in own_builds]
    siblings = [
        shard
        for shard in stored
        if shard.build_id in own_builds and not any(_is_surely_same_job(shard, each) for each in new)
    ]
    if not any(map(has_twins, [*builds(earlier)[-_RECENT_RUNS:], *builds([*siblings, *new])])):
        return []
    return [
        f"several jobs of one build have the key {quoted(key or NO_NAME)} and cannot be told apart; "
        "give each its own job-name"
    ]


def _mismatches(reports: Sequence[Report], baseline: Baseline, *, has_runs: bool) -> list[str]:
    kinds = list(dict.fromkeys((job_key(report), device_kind(report)) for report in reports))
    if len(kinds) > 1:
        named = listing([f"{quoted(key or NO_NAME)} on {quoted(devices)}" for key, devices in kinds])
        return [f"these runs are not shards of one job: {named}"]
    [(key, devices)] = kinds
    if has_runs:
        return []
    if others := [quoted(kind) for each, kind in baseline.kinds() if each == key]:
        return [
            f"the baseline has this job on another kind of device, {listing(others)} "
            f"and not {quoted(devices or 'none')}"
        ]
    keys = listing([quoted(each or NO_NAME) for each in dict(baseline.kinds())])
    return [f"the baseline has no run of the job {quoted(key or NO_NAME)}" + (keys and f", only of {keys}")]
