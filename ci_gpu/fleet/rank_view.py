"""A ranking in each format."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO, get_args

from ci_gpu.fleet.collect import Collected
from ci_gpu.fleet.page import Block, Table
from ci_gpu.fleet.rank import HostRow, JobRow, WeekRow
from ci_gpu.report.formats.csv_report import spreadsheet_text
from ci_gpu.report.names import count, word
from ci_gpu.report.sections.wording import UNKNOWN, shown_of, size
from ci_gpu.report.types import IdleCause

_TITLES = {"idle": "idle GPU-hours", "memory": "memory that they never use", "cost": "cost"}
_DIGITS = 9


class Ranking(NamedTuple):
    """All that `rank` shows."""

    order: str
    jobs: Sequence[JobRow]
    hosts: Sequence[HostRow]
    weeks: Sequence[WeekRow]
    collected: Collected
    outside: int = 0  # runs from before --since, or without a start


def ranking_json(ranking: Ranking) -> dict[str, object]:
    return {
        "by": ranking.order,
        "jobs": list(map(members, ranking.jobs)),
        "hosts": list(map(members, ranking.hosts)),
        "weeks": [{"week": week, **total_members(row)} for week, row in ranking.weeks],
        "skipped": ranking.collected.skipped,
        "repeats": ranking.collected.repeats,
    }


def write_ranking_csv(ranking: Ranking, stream: TextIO) -> None:
    """One table, whose column `kind` tells jobs from hosts. Unknown is an empty cell."""
    causes = [f"idle_gpu_hours_{cause}" for cause in get_args(IdleCause)]
    job_columns = [name for name in JobRow._fields if name != "idle_gpu_hours_by_cause"]
    columns = dict.fromkeys(("kind", "name", "key", *job_columns, *causes, *HostRow._fields))
    writer = csv.DictWriter(stream, list(columns), lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    for kind, rows in (("job", ranking.jobs), ("host", ranking.hosts)):
        for row in rows:
            cells = members(row)
            cells |= {
                f"idle_gpu_hours_{k}": v for k, v in (cells.get("idle_gpu_hours_by_cause") or {}).items()
            }
            cells |= {name: spreadsheet_text(cells.get(name)) for name in ("name", "key")}
            writer.writerow({"kind": kind, **cells, "simulated": "simulated" if row.simulated else ""})


def ranking_blocks(ranking: Ranking, most: int) -> Iterator[Block]:
    priced = any(job.cost is not None for job in ranking.jobs)
    jobs = ranking.jobs[:most]
    by = "GPU-hours, for want of --price-per-hour" if ranking.order == "cost" and not priced else None
    yield job_table(f"Jobs by {by or _TITLES[ranking.order]}{shown_of(len(jobs), len(ranking.jobs))}", jobs)
    if priced and any(job.cost is None and job.gpu_hours for job in ranking.jobs):
        yield "A job's cost is unknown where one of its devices has no price."
    if len(ranking.weeks) > 1:
        yield _trend(ranking.weeks[-most:], priced)
    yield from _hosts(ranking.hosts, most)
    if any(job.simulated for job in ranking.jobs):
        yield "No figure in a row that is marked SIMULATED comes from a real GPU."
    if ranking.outside:
        yield f"Left out {count(ranking.outside, 'run')} from before that time, or without a start."
    yield from left_out(ranking.collected)


def left_out(collected: Collected) -> Iterator[str]:
    if repeats := collected.repeats:
        yield f"Left out {count(repeats, 'repeat')} of runs that are already counted."
    if skipped := collected.skipped:
        yield f"Skipped {count(len(skipped), 'file')} that could not be used."


def job_table(title: str, jobs: Sequence[JobRow], urls: Sequence[str | None] = ()) -> Table:
    priced = any(job.cost is not None for job in jobs)
    has_causes = any(j.idle_gpu_hours_by_cause for j in jobs)
    headers = ["Job", "Runs", "GPU-hours", "Idle", "Unknown", "Peak memory", "Never used"]
    headers += ["Cost", "Idle cost"] * priced + ["Idle mostly for"] * has_causes
    return Table(
        title, headers, [_job_cells(job, priced) + [_main_cause(job)] * has_causes for job in jobs], urls
    )


def _trend(weeks: Sequence[WeekRow], priced: bool) -> Table:
    rows = [
        [
            ("SIMULATED " if row.simulated else "") + week,
            f"{row.runs:,}",
            *map(amount, (row.gpu_hours, row.idle_gpu_hours, *[row.cost] * priced)),
            _main_cause(row),
        ]
        for week, row in weeks
    ]
    return Table(
        "By week", ["From", "Runs", "GPU-hours", "Idle", *["Cost"] * priced, "Idle mostly for"], rows
    )


def _main_cause(job: JobRow) -> str:
    hours = job.idle_gpu_hours_by_cause or {}
    cause = max(hours, key=hours.__getitem__, default=None)
    return f"{word(cause)} ({amount(hours[cause])})" if cause and hours[cause] else "" if hours else UNKNOWN


def _hosts(hosts: Sequence[HostRow], most: int) -> Iterator[Block]:
    sick = [host for host in hosts if host.faults]
    rows = [
        (label(h), *(f"{n:,}" for n in (h.hardware_faults, h.faults, h.runs_with_faults, h.runs)))
        for h in sick[:most]
    ]
    if rows:
        headers = ("Host", "Hardware faults", "All faults", "Runs with faults", "Runs")
        yield Table(f"Hosts by faults{shown_of(len(rows), len(sick))}", headers, rows)
    if sound := sum(host.faults == 0 for host in hosts):
        yield f"No fault was seen on {count(sound, 'other host' if sick else 'host')}."
    if unclear := sum(host.faults is None for host in hosts):
        yield f"The faults of {count(unclear, 'host')} are unknown."


def _job_cells(job: JobRow, priced: bool) -> list[str]:
    hours = map(amount, (job.gpu_hours, job.idle_gpu_hours, job.unknown_gpu_hours))
    costs = map(amount, (job.cost, job.idle_cost) if priced else ())
    memory = map(size, (job.memory_peak_bytes, job.unused_memory_bytes))
    return [label(job), f"{job.runs:,}", *hours, *memory, *costs]


def label(row: JobRow | HostRow) -> str:
    return ("SIMULATED " if row.simulated else "") + (
        (row.key if isinstance(row, JobRow) else row.name) or "(no name)"
    )


def amount(metric: float | None) -> str:
    """Only a true 0 reads as 0."""
    return UNKNOWN if metric is None else "<0.01" if 0 < metric < 0.005 else f"{metric:,.2f}"


def members(row: JobRow | HostRow) -> dict[str, Any]:
    return {k: round(v, _DIGITS) if isinstance(v, float) else v for k, v in row._asdict().items()}


def total_members(row: JobRow) -> dict[str, Any]:
    """Those that mean something for runs of several jobs."""
    return {
        key: value
        for key, value in members(row).items()
        if key not in ("name", "key") and "memory" not in key
    }
