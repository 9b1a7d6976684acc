"""Compares a run with a baseline, or with a single earlier run."""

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
    """Compares a run with its job's history in a baseline.

    Multiple reports are treated as shards of one job. `is_whole_build` means that the job has no further
    shards. Raises UserError if the history cannot be used.
    """
    new = Side("new", reports, only_passed=True)
    first = new.reports[0]
    key = job_key(first)
    stored = baseline.shards(key, device_kind(first))
    ambiguity = mismatches.of_indistinguishable_jobs(key, stored, new.shards)
    history = stored if ambiguity else _earlier_than(new.shards, stored)
    comparison = Comparison(
        job=Change("job", shown_name(first.job.name, key), None, tuple(new.run.job)),
        simulated=new.is_simulated,
        mismatches=mismatches.with_baseline(new.reports, baseline, has_history=bool(history)) or ambiguity,
        cuts=new.cuts,
        blind_spots=new.blind_spots(),
        baseline_runs=len(builds(history)),
    )
    if comparison.mismatches:
        return comparison
    return with_all_changes(comparison, new, history, is_whole_build=is_whole_build)


def compare_with_run(reports: Iterable[Report], base_reports: Iterable[Report]) -> Comparison:
    """Compares a run, or all its shards, with one earlier run.

    The user chose both runs, so they are always compared, including their failed tests. The result lists any
    reasons to distrust the comparison. If the iterables are lazy, only one full report is in memory at a
    time.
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
    """Selects the stored shards with which the new shards should be compared.

    These are the shards of other builds. If there are none, earlier runs of the same job in the same build
    are used. Raises MissingBaseline if the baseline has only other shards of the same build.
    """
    own_builds = {shard.build_id for shard in new}
    earlier = [shard for shard in stored if shard.build_id not in own_builds]
    if not earlier:
        earlier = [shard for shard in stored if any(mismatches.is_same_job(shard, own) for own in new)]
    if stored and not earlier:
        raise MissingBaseline("the baseline has only other shards of this same build")
    return earlier
