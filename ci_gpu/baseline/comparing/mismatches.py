"""Finds reasons why two runs cannot be compared, or should be compared with caution."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.comparing.comparison import OTHER_DEVICES, shown_name
from ci_gpu.baseline.comparing.side import Side
from ci_gpu.baseline.history import Shard, builds, has_indistinguishable_jobs
from ci_gpu.baseline.identity import device_kind, device_names, job_key, run_ids
from ci_gpu.baseline.storage.file import Baseline
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_memory_known, known_share
from ci_gpu.report.types import DeviceReport, Report

_BUILDS_CHECKED_FOR_AMBIGUITY = 3
_NOTABLE_COVERAGE_GAP = 0.1  # Warn if the runs' sampled fractions of time differ by more than this.


def with_baseline(reports: Sequence[Report], baseline: Baseline, *, has_history: bool) -> list[str]:
    """Returns a message if the reports belong to several jobs, or to a job that the baseline lacks."""
    kinds = list(dict.fromkeys((job_key(report), device_kind(report)) for report in reports))
    if len(kinds) > 1:
        jobs = listing([f"{_quoted_key(key)} on {quoted(devices)}" for key, devices in kinds])
        return [f"these runs are not shards of one job: {jobs}"]
    if has_history:
        return []
    [(key, devices)] = kinds
    other_devices = [quoted(stored) for stored_key, stored in baseline.history_keys() if stored_key == key]
    if other_devices:
        return [
            f"the baseline has this job on another kind of device, {listing(other_devices)} "
            f"and not {quoted(devices or 'none')}"
        ]
    reason = f"the baseline has no run of the job {_quoted_key(key)}"
    if other_keys := list(map(_quoted_key, dict(baseline.history_keys()))):
        reason += f", only of {listing(other_keys)}"
    return [reason]


def of_indistinguishable_jobs(key: str, stored: Sequence[Shard], new: Sequence[Shard]) -> list[str]:
    """Returns a message if several jobs share this key without being shards of one job.

    It checks the latest stored builds, and the build of the new run.
    """
    own_builds = {shard.build_id for shard in new}
    earlier = []
    siblings = []  # Already stored jobs from the new run's build, other than the new run's own job.
    for shard in stored:
        if shard.build_id not in own_builds:
            earlier.append(shard)
        elif not any(_is_surely_same_job(shard, own) for own in new):
            siblings.append(shard)
    checked = [*builds(earlier)[-_BUILDS_CHECKED_FOR_AMBIGUITY:], *builds([*siblings, *new])]
    if not any(map(has_indistinguishable_jobs, checked)):
        return []
    return [
        f"several jobs of one build have the key {_quoted_key(key)} and cannot be told apart; "
        "give each its own job-name"
    ]


def is_same_job(shard: Shard, other: Shard) -> bool:
    """Whether two shards of one build are the same job. A retry may have a different job id."""
    if shard.name != other.name:
        return False
    return shard.job_id == other.job_id or shard.attempt != other.attempt


def with_run(reports: Sequence[Report], base: Report) -> list[str]:
    """Returns messages if the base run belongs to a different job, or ran on different devices."""
    return list(dict.fromkeys(reason for new in reports for reason in _between_reports(base, new)))


def warnings_on_run(new: Side, base: Side, tests: Sequence[Change]) -> Iterator[str]:
    """Yields the warnings for a comparison with a single run, each as a full sentence."""
    [base_report] = base.reports
    base_hardware = _hardware(base_report)
    if others := [hardware for hardware in map(_hardware, new.reports) if hardware != base_hardware]:
        yield f"The hardware differs: {base_hardware} in the base, {others[0]} in the new run."
    yield from _warnings_on_coverage(new, base)
    if unlike_count := sum(test.bases_differ for test in tests):
        yield f"The memory of {count(unlike_count, 'test')} was not measured in the same way in both runs."
    if any(run_ids(base_report) & run_ids(report) for report in new.reports):
        yield "The same run is on both sides."
    if new.is_packed != base.is_packed:
        yield "Only one run was packed, so times are not compared."


def _quoted_key(key: str) -> str:
    return quoted(shown_name(key))


def _is_surely_same_job(shard: Shard, other: Shard) -> bool:
    """Like `is_same_job`, but does not trust a synthesized job id.

    If the CI system provides no job id, ci-gpu builds an id from the build id and the job name. Two different
    jobs with the same name then have the same id.
    """
    if shard.shares_a_run_with(other):
        return True
    has_made_up_id = shard.job_id is not None and shard.job_id.startswith(f"{shard.build_id}-")
    if has_made_up_id and shard.attempt == other.attempt:
        return False
    return is_same_job(shard, other)


def _between_reports(base: Report, new: Report) -> Iterator[str]:
    if base.job.key and new.job.key:
        jobs = _difference(base.job.key, new.job.key)
    else:
        jobs = _difference(base.job.name, new.job.name)
    if jobs:
        yield f"the base is a run of another job, {jobs}"
    if devices := _difference(device_names(base), device_names(new)):
        yield f"{OTHER_DEVICES}, {devices}"


def _difference(before: str | None, now: str | None) -> str | None:
    """Formats two values as '"a" and not "b"'. None if they are equal or either is unknown."""
    if not before or not now or before == now:
        return None
    return f"{quoted(before)} and not {quoted(now)}"


def _warnings_on_coverage(new: Side, base: Side) -> Iterator[str]:
    base_share = _least_known_share(base)
    new_share = _least_known_share(new)
    is_enough_known = all(map(is_memory_known, (*base.reports, *new.reports)))
    if is_enough_known and abs(base_share - new_share) <= _NOTABLE_COVERAGE_GAP:
        return
    before = f"{base_share:.0%}" if base_share else "unknown"
    now = f"{new_share:.0%}" if new_share else "unknown"
    state = "is low" if before == now else "differs"
    yield f"The coverage {state}: {before} in the base, {now} in the new run. A gap can hide a peak."


def _least_known_share(side: Side) -> float:
    """Returns the fraction of time for which memory was sampled, on the worst-covered device."""
    return min(
        (known_share(device, "memory") for report in side.reports for device in report.devices), default=0
    )


def _hardware(report: Report) -> str:
    if not report.devices:
        return "no GPU"
    models = Counter(map(_model, report.devices))
    return " and ".join(f"{number} x {model}" for model, number in sorted(models.items()))


def _model(device: DeviceReport) -> str:
    size = format_size(device.memory_total_bytes) if device.memory_total_bytes else "unknown"
    return f"{quoted(device.name or 'GPU')} ({size})"
