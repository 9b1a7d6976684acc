"""Summarizes the failures, changes and waste of all jobs in a build, as a page or as JSON."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.baseline.identity import build_id, device_kind, has_passed, job_key
from ci_gpu.baseline.summary import BaselineComparison, changes_report
from ci_gpu.fleet.causes import by_cause, describe_cause, has_failed
from ci_gpu.fleet.collect import CollectedReports
from ci_gpu.fleet.rank import JobRow, total, worst_first
from ci_gpu.fleet.rank_view import amount, job_table, labelled, repeats_left_out, row_json, total_json
from ci_gpu.model.phrasing import count, listing, quoted, shorten
from ci_gpu.report.blocks import Block, Item, Lines, Listing, Name, Section, Text
from ci_gpu.report.formats.json_writer import to_json
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections.amounts import shown_of
from ci_gpu.report.types import ChangesReport, Report
from ci_gpu.settings.prices import Prices

MOST_ROWS = 100  # Keeps the Markdown under the 1 MiB that CI sites accept.
_MAX_CHANGES_PER_JOB = 5
_MAX_VERDICT_CHARACTERS = 20_000  # Has room for several of the longest test ids.
_MOST_DOUBTS = 10
_MAX_SKIPPED_CHARACTERS = 500

_JobChanges = tuple[Report, ChangesReport]


class Overview(NamedTuple):
    """The figures of a build's jobs. An attempt that was later retried counts only toward `total`."""

    total: JobRow
    jobs: list[tuple[Report, JobRow]]  # Sorted by idle cost, then by idle time, largest first.
    # Jobs with growth come first. When compared with a baseline, all shards of a job share one entry.
    changes: list[_JobChanges]
    collected: CollectedReports
    # For each job, the reports of its shards and their comparison with the baseline.
    groups: list[tuple[list[Report], BaselineComparison | None]]


def overview(
    collected: CollectedReports,
    prices: Prices | None,
    compare: Callable[[Sequence[Report]], BaselineComparison] | None,
) -> Overview:
    """Computes the overview of a build's reports.

    `compare` compares a job's shards with the baseline. If it is None, the changes stored in each report are
    shown instead.
    """
    reports = collected.reports
    latest = [report for report in reports if not any(_is_retried_by(report, other) for other in reports)]
    jobs = sorted(((report, total([report], prices)) for report in latest), key=_most_waste_first)
    groups = []
    changes = []
    for shards in _shards_by_job(latest):
        against = compare(shards) if compare and shards[0].devices else None
        groups.append((shards, against))
        changes += _changes(shards, against)
    changes.sort(key=_growth_first)
    return Overview(total(reports, prices), jobs, changes, collected, groups)


def overview_blocks(page: Overview, max_rows: int) -> Iterator[Block]:
    """Yields the page of an overview, with at most `max_rows` jobs in each section."""
    failed = sorted((report for report, _ in page.jobs if has_failed(report)), key=_name)
    unended = sorted((report for report, _ in page.jobs if _has_unknown_end(report)), key=_name)
    yield Text(_headline(page, len(failed), len(unended)))
    if doubts := list(_doubts(page.collected.skipped, unended)):
        yield Section("", doubts, "lead")
    if _has_simulated_job(page):
        yield Text("No figure of a job that is marked SIMULATED comes from a real GPU.")
    yield from _failure_blocks(failed, max_rows)
    yield from _change_blocks(page.changes, max_rows)
    shown = page.jobs[:max_rows]
    title = f"Jobs, the most waste first{shown_of(len(shown), len(page.jobs))}"
    yield job_table(title, [row for _, row in shown], [_link(report) for report, _ in shown])
    yield from repeats_left_out(page.collected)


def overview_json(page: Overview) -> dict[str, object]:
    """Returns the members of an overview's JSON."""
    return {
        "total": total_json(page.total) | {"simulated": _has_simulated_job(page)},
        "failures": [
            _job_json(report) | {"exit_status": report.exit_status, "verdict": to_json(report.verdict)}
            for report, _ in page.jobs
            if has_failed(report)
        ],
        "causes": [row_json(row) for row, _ in by_cause(report for report, _ in page.jobs)],
        "changes": [_job_json(report) | to_json(changes) for report, changes in page.changes],
        "jobs": [row_json(row) | _job_json(report) for report, row in page.jobs],
        "skipped": page.collected.skipped,
        "repeats": page.collected.repeats,
    }


def _shards_by_job(reports: Sequence[Report]) -> list[list[Report]]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for report in reports:
        groups.setdefault((job_key(report), device_kind(report)), []).append(report)
    return list(groups.values())


def _is_retried_by(report: Report, other: Report) -> bool:
    if build_id(report) is None or _identity_in_build(report) != _identity_in_build(other):
        return False
    return _attempt(other) > _attempt(report)


def _identity_in_build(report: Report) -> tuple[str | None, str, str | None]:
    return build_id(report), job_key(report), report.job.shard


def _attempt(report: Report) -> int:
    """Returns the attempt number, or 0 if there is none, so that an unnumbered attempt sorts first."""
    return 0 if report.job.attempt is None else report.job.attempt


def _most_waste_first(job: tuple[Report, JobRow]) -> tuple[float, float, str]:
    report, row = job
    # Jobs with an unknown or zero idle cost tie here, and are then ordered by idle time.
    cost_key = -row.idle_cost if row.idle_cost else 0
    return cost_key, worst_first(row.idle_gpu_hours), _name(report)


def _growth_first(job: _JobChanges) -> tuple[bool, str]:
    report, changes = job
    return not changes_wording.has_growth(changes), _name(report)


def _changes(shards: list[Report], against: BaselineComparison | None) -> list[_JobChanges]:
    if against:
        return [(shards[0], changes_report(against))]
    # Each shard was compared separately, so its "1 of N shards" note does not apply to the whole build.
    return [(report, report.baseline._replace(shards=None)) for report in shards if report.baseline]


def _name(report: Report) -> str:
    name = shown_name(job_key(report))
    shard = report.job.shard
    if shard and shard not in name:
        name += f": {shard}"
    return labelled(name, is_simulated=report.simulated)


def _link(report: Report) -> Name:
    return Name(_name(report), report.job.url)


def _has_unknown_end(report: Report) -> bool:
    return not has_failed(report) and not has_passed(report)


def _has_simulated_job(page: Overview) -> bool:
    return any(report.simulated for report, _ in page.jobs)


def _failure_blocks(failed: Sequence[Report], max_rows: int) -> Iterator[Block]:
    """Yields a section for each cause and kind. The sections share `max_rows` equally."""
    groups = by_cause(failed)[:max_rows]
    for row, reports in groups:
        items = [Item(_link(report), [_verdict(report)]) for report in reports[: max_rows // len(groups)]]
        jobs = f"{count(len(reports), 'job')}{shown_of(len(items), len(reports))}"
        yield Section(f"Failures: {describe_cause(row)}, {jobs}", [Listing(items)])


def _verdict(report: Report) -> str:
    if not report.verdict:
        return f"It failed with exit status {report.exit_status}."
    return shorten(report.verdict.message, _MAX_VERDICT_CHARACTERS)


def _doubts(skipped: Sequence[str], unended: Sequence[Report]) -> Iterator[Block]:
    """Names the jobs and files that may hide a failure."""
    if unended:
        names = listing([quoted(_name(report)) for report in unended], _MOST_DOUBTS)
        yield Text(f"Not known to have passed or failed: {names}.", tone="warning")
    if skipped:
        shown = [shorten(message, _MAX_SKIPPED_CHARACTERS) for message in skipped[:_MOST_DOUBTS]]
        extent = shown_of(len(shown), len(skipped))
        yield Text(f"A failed job may be in what could not be read{extent}:", tone="warning")
        yield Lines(shown)


def _headline(page: Overview, failed_count: int, unended_count: int) -> str:
    doubts = []
    if unended_count:
        doubts.append(f"{unended_count:,} with an unknown end")
    if page.collected.skipped:
        doubts.append(f"{count(len(page.collected.skipped), 'file')} not read")
    failures = f"{failed_count:,} failed"
    if not failed_count:
        failures = "none known to have failed" if doubts else "none failed"
    ends = ", ".join([failures, *doubts])
    use = f"{amount(page.total.gpu_hours)} GPU-hours, {amount(page.total.idle_gpu_hours)} of them idle"
    if any(row.cost is not None for _, row in page.jobs):
        use += f"; cost {amount(page.total.cost)}, {amount(page.total.idle_cost)} of it idle"
    return f"{count(len(page.jobs), 'GPU job')}, {ends}: {use}."


def _change_blocks(jobs: Sequence[_JobChanges], max_rows: int) -> Iterator[Block]:
    """Lists the jobs that have changes, a problem or missing shards, and counts the remaining jobs."""
    items = []
    for report, changes in jobs:
        lines = changes_wording.lines(changes, _MAX_CHANGES_PER_JOB)
        if lines or changes.problem or changes.shards:
            items.append(Item(_link(report), [changes_wording.title(changes), *lines]))
    if items:
        shown = items[:max_rows]
        yield Section(f"Changes against main{shown_of(len(shown), len(items))}", [Listing(shown)])
    if unchanged_count := len(jobs) - len(items):
        are_all_timed = all(changes.are_times_compared for _, changes in jobs)
        caveat = "" if are_all_timed else " Times are compared only once main has 3 runs."
        jobs_text = count(unchanged_count, "other job" if items else "job")
        yield Text(f"No change against main in {jobs_text}.{caveat}")


def _job_json(report: Report) -> dict[str, object]:
    job = report.job
    return {"key": job_key(report) or None, "name": job.name, "shard": job.shard, "url": job.url}
