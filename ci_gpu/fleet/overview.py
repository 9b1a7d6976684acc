"""One page for all the jobs of a build."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.identity import build_id, device_kind, has_passed, job_key
from ci_gpu.baseline.summary import Against, changes_report
from ci_gpu.fleet.collect import Collected
from ci_gpu.fleet.page import Block, Item, Listing
from ci_gpu.fleet.rank import JobRow, total
from ci_gpu.fleet.rank_view import amount, job_table, left_out, members, total_members
from ci_gpu.report.formats.json_writer import to_json
from ci_gpu.report.names import count, shorten, word
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections import wording
from ci_gpu.report.types import ChangesReport, Report
from ci_gpu.settings.prices import Prices

MOST_ROWS = 100  # which keeps Markdown under the sites' 1 MiB
_CHANGES_OF_A_JOB = 5


class Overview(NamedTuple):
    """An attempt that was made again counts only towards the total."""

    total: JobRow
    jobs: list[tuple[Report, JobRow]]  # the most idle first
    changes: list[
        tuple[Report, ChangesReport]
    ]  # growth first; shards have one between them, if a baseline is given
    collected: Collected
    groups: list[tuple[list[Report], Against | None]]  # each job's shards, and their comparison


def overview(
    collected: Collected, prices: Prices | None, compare: Callable[[Sequence[Report]], Against] | None
) -> Overview:
    """`compare` sets a job's shards against its baseline. Without it, each report's own changes are shown."""
    reports = collected.reports
    latest = [report for report in reports if not any(_is_retried_by(report, other) for other in reports)]
    jobs = [(report, total([report], prices)) for report in latest]
    jobs.sort(key=lambda job: (-(job[1].idle_cost or 0), -(job[1].idle_gpu_hours or 0), _name(job[0])))
    groups = [
        (shards, compare(shards) if compare and shards[0].devices else None) for shards in by_job(latest)
    ]
    changes = [pair for group in groups for pair in _changes(*group)]
    changes.sort(key=lambda pair: (not changes_wording.has_growth(pair[1]), _name(pair[0])))
    return Overview(total(reports, prices), jobs, changes, collected, groups)


def by_job(reports: Sequence[Report]) -> list[list[Report]]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for report in reports:
        groups.setdefault((job_key(report), device_kind(report)), []).append(report)
    return list(groups.values())


def _is_retried_by(report: Report, other: Report) -> bool:
    place, others = ((build_id(each), job_key(each), each.job.shard) for each in (report, other))
    return place == others and place[0] is not None and (other.job.attempt or 0) > (report.job.attempt or 0)


def _changes(shards: list[Report], against: Against | None) -> list[tuple[Report, ChangesReport]]:
    if against:
        return [(shards[0], changes_report(against))]
    # Each was compared by itself, so that it was one shard of several says nothing of the build.
    return [(report, report.baseline._replace(shards=None)) for report in shards if report.baseline]


def _name(report: Report) -> str:
    key = job_key(report) or "(no name)"
    shard = report.job.shard
    return ("SIMULATED " if report.simulated else "") + (
        key if not shard or shard in key else f"{key}: {shard}"
    )


def _has_failed(report: Report) -> bool:
    return bool(report.verdict or report.exit_status)


def _verdict(report: Report) -> str:
    if not report.verdict:
        return f"It failed with exit status {report.exit_status}."
    return f"{word(report.verdict.cause)}: {shorten(report.verdict.message, 1500)}"


def overview_blocks(page: Overview, most: int) -> Iterator[Block]:
    failed = sorted((report for report, _ in page.jobs if _has_failed(report)), key=_name)
    yield _headline(page, len(failed))
    if any(report.simulated for report, _ in page.jobs):
        yield "No figure of a job that is marked SIMULATED comes from a real GPU."
    if failed:
        items = [Item(_name(report), report.job.url, [_verdict(report)]) for report in failed[:most]]
        yield Listing(f"Failures{wording.shown_of(len(items), len(failed))}", items)
    yield from _change_blocks(page.changes, most)
    shown = page.jobs[:most]
    rows = [row._replace(key=_name(report), simulated=False) for report, row in shown]
    title = f"Jobs, the most waste first{wording.shown_of(len(shown), len(page.jobs))}"
    yield job_table(title, rows, [report.job.url for report, _ in shown])
    yield from left_out(page.collected)


def _headline(page: Overview, failed: int) -> str:
    row = page.total
    unknown = sum(not _has_failed(r) and not has_passed(r) for r, _ in page.jobs)
    ends = [
        f"{failed:,} failed" if failed else "none failed",
        *[f"{unknown:,} with an unknown end"] * bool(unknown),
    ]
    hours = f"{amount(row.gpu_hours)} GPU-hours, {amount(row.idle_gpu_hours)} of them idle"
    is_priced = any(each.cost is not None for _, each in page.jobs)
    cost = f"; cost {amount(row.cost)}, {amount(row.idle_cost)} of it idle" if is_priced else ""
    return f"{count(len(page.jobs), 'GPU job')}, {' and '.join(ends)}: {hours}{cost}."


def _change_blocks(changes: Sequence[tuple[Report, ChangesReport]], most: int) -> Iterator[Block]:
    items = [
        Item(_name(report), report.job.url, [changes_wording.title(each), *lines])
        for report, each in changes
        if (lines := changes_wording.lines(each, _CHANGES_OF_A_JOB)) or each.problem or each.shards
    ]
    if items:
        yield Listing(f"Changes against main{wording.shown_of(len(items[:most]), len(items))}", items[:most])
    if same := len(changes) - len(items):
        caveat = "" if all(each.are_times_compared for _, each in changes) else " Times take 3 runs of main."
        yield f"No change against main in {count(same, 'other job' if items else 'job')}.{caveat}"


def overview_json(page: Overview) -> dict[str, object]:
    def about(report: Report) -> dict[str, object]:
        return {
            "key": job_key(report) or None,
            "name": report.job.name,
            "shard": report.job.shard,
            "url": report.job.url,
        }

    return {
        "total": total_members(page.total) | {"simulated": any(report.simulated for report, _ in page.jobs)},
        "failures": [
            about(report) | {"exit_status": report.exit_status, "verdict": to_json(report.verdict)}
            for report, _ in page.jobs
            if _has_failed(report)
        ],
        "changes": [about(report) | to_json(each) for report, each in page.changes],
        "jobs": [members(row) | about(report) for report, row in page.jobs],
        "skipped": page.collected.skipped,
        "repeats": page.collected.repeats,
    }
