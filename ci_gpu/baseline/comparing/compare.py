"""Compares a run with a baseline, or with one earlier run, which is a history of one."""

from collections.abc import Iterable, Sequence

from ci_gpu.baseline.comparing import mismatches
from ci_gpu.baseline.comparing.against_history import with_all_changes
from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.comparing.comparison import Comparison, all_gpu_tests_skipped, shown_name
from ci_gpu.baseline.comparing.side import Side
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.baseline.identity import device_kind, job_key
from ci_gpu.baseline.storage.file import Baseline, MissingBaseline
from ci_gpu.report.types import Report


def compare_with_baseline(
    reports: Iterable[Report], baseline: Baseline, *, is_whole_build: bool = False
) -> Comparison:
    """Compares a run with the history that a baseline has of its job. Raises UserError.

    Several reports are shards of one job. With `is_whole_build`, it has no other shards.
    """
    new = Side("new", reports, only_passed=True)
    first = new.reports[0]
    key = job_key(first)
    stored = baseline.shards(key, device_kind(first))
    twins = mismatches.of_twins(key, stored, new.shards)
    history = stored if twins else _earlier_than(new.shards, stored)
    comparison = Comparison(
        job=Change("job", shown_name(first.job.name, key), None, tuple(new.run.job)),
        simulated=new.is_simulated,
        mismatches=mismatches.with_baseline(new.reports, baseline, has_history=bool(history)) or twins,
        cuts=new.cuts,
        blind_spots=new.blind_spots(),
        baseline_runs=len(builds(history)),
    )
    if comparison.mismatches:
        return comparison
    return with_all_changes(comparison, new, history, is_whole_build=is_whole_build)


def compare_with_run(reports: Iterable[Report], base_reports: Iterable[Report]) -> Comparison:
    """Compares a run, or all its shards, with one earlier run.

    The user has chosen both, so they are compared whatever they are, failed tests included, and the result
    says what speaks against that. If the reports come one at a time, no two are in memory whole.
    """
    new = Side("new", reports, only_passed=False)
    base = Side("base", base_reports, only_passed=False)
    [base_report] = base.reports
    name = shown_name(new.reports[0].job.name, base_report.job.name)
    comparison = Comparison(
        job=Change("job", name, None, tuple(new.run.job)),
        simulated=new.is_simulated or base.is_simulated,
        mismatches=mismatches.with_run(new.reports, base_report),
        cuts=[*new.cuts, *base.cuts],
        blind_spots=[*base.blind_spots(), *new.blind_spots()],
        omissions=all_gpu_tests_skipped("base", base.reports),
    )
    comparison = with_all_changes(comparison, new, base.shards, is_whole_build=True)
    return comparison._replace(warnings=list(mismatches.warnings_on_run(new, base, comparison.tests)))


def _earlier_than(new: Sequence[Shard], stored: Sequence[Shard]) -> list[Shard]:
    """Picks the stored shards that are history to the new ones. Raises Missing if there are only others.

    The other shards of the run's own build are no history of it, but its own job's earlier runs are.
    """
    own_builds = {shard.build_id for shard in new}
    earlier = [shard for shard in stored if shard.build_id not in own_builds]
    if not earlier:
        earlier = [shard for shard in stored if any(mismatches.is_same_job(shard, own) for own in new)]
    if stored and not earlier:
        raise MissingBaseline("the baseline has only other shards of this same build")
    return earlier
