"""Renders a ranking of jobs and hosts as a page, as JSON or as CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO, get_args

from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.fleet.collect import CollectedReports
from ci_gpu.fleet.page import Block, Table
from ci_gpu.fleet.rank import HostRow, JobRow, WeekRow, has_costs
from ci_gpu.report.formats.csv_report import spreadsheet_text
from ci_gpu.report.names import count, word
from ci_gpu.report.sections.amounts import UNKNOWN, shown_of, size
from ci_gpu.report.types import IdleCause

_TITLES = {"idle": "idle GPU-hours", "memory": "memory that they never use", "cost": "cost"}
_JSON_DIGITS = 9
_MIN_SHOWN_AMOUNT = 0.005  # A smaller amount would be printed as 0.00.


class Ranking(NamedTuple):
    """Everything that the `rank` command shows."""

    order: str  # A key of `rank.ORDERS`.
    jobs: Sequence[JobRow]
    hosts: Sequence[HostRow]
    weeks: Sequence[WeekRow]
    collected: CollectedReports
    outside: int = 0  # The number of runs excluded by --since: too old, or without a start time.


def ranking_json(ranking: Ranking) -> dict[str, object]:
    """Returns the members of a ranking's JSON."""
    return {
        "by": ranking.order,
        "jobs": list(map(row_json, ranking.jobs)),
        "hosts": list(map(row_json, ranking.hosts)),
        "weeks": [{"week": week, **total_json(row)} for week, row in ranking.weeks],
        "skipped": ranking.collected.skipped,
        "repeats": ranking.collected.repeats,
    }


def row_json(row: JobRow | HostRow) -> dict[str, object]:
    """Returns a row's fields as members of a JSON object."""
    return {
        name: round(value, _JSON_DIGITS) if isinstance(value, float) else value
        for name, value in row._asdict().items()
    }


def total_json(row: JobRow) -> dict[str, object]:
    """Returns a row's JSON members, without the members that are meaningful only for a single job."""
    single_job_fields = ("name", "key", "memory_peak_bytes", "unused_memory_bytes")
    return {name: value for name, value in row_json(row).items() if name not in single_job_fields}


def write_ranking_csv(ranking: Ranking, stream: TextIO) -> None:
    """Writes jobs and hosts as one CSV table, distinguished by the `kind` column. Unknowns are empty."""
    causes = map(_column_of_cause, get_args(IdleCause))
    job_columns = [name for name in JobRow._fields if name != "idle_gpu_hours_by_cause"]
    columns = dict.fromkeys(("kind", "name", "key", *job_columns, *causes, *HostRow._fields))
    writer = csv.DictWriter(stream, list(columns), lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    for job in ranking.jobs:
        cells = _csv_cells("job", job)
        cells["key"] = spreadsheet_text(job.key)
        if job.idle_gpu_hours_by_cause:
            cells |= {_column_of_cause(cause): hours for cause, hours in job.idle_gpu_hours_by_cause.items()}
        writer.writerow(cells)
    writer.writerows(_csv_cells("host", host) for host in ranking.hosts)


def ranking_blocks(ranking: Ranking, max_rows: int) -> Iterator[Block]:
    """Yields the page of a ranking, with at most `max_rows` rows in each table."""
    is_priced = has_costs(ranking.jobs)
    order = _TITLES[ranking.order]
    if ranking.order == "cost" and not is_priced:
        order = "GPU-hours, for want of --price-per-hour"
    shown = ranking.jobs[:max_rows]
    yield job_table(f"Jobs by {order}{shown_of(len(shown), len(ranking.jobs))}", shown)
    if is_priced and any(job.cost is None for job in ranking.jobs if job.gpu_hours):
        yield "A job's cost is unknown where one of its devices has no price."
    if len(ranking.weeks) > 1:
        yield _week_table(ranking.weeks[-max_rows:], is_priced=is_priced)
    yield from _host_blocks(ranking.hosts, max_rows)
    if any(job.simulated for job in ranking.jobs):
        yield "No figure in a row that is marked SIMULATED comes from a real GPU."
    if ranking.outside:
        yield f"Left out {count(ranking.outside, 'run')} from before that time, or without a start."
    yield from left_out(ranking.collected)


def left_out(collected: CollectedReports) -> Iterator[str]:
    """Yields a sentence about duplicate runs and a sentence about unusable files, if there were any."""
    if collected.repeats:
        yield f"Left out {count(collected.repeats, 'repeat')} of runs that are already counted."
    if collected.skipped:
        yield f"Skipped {count(len(collected.skipped), 'file')} that could not be used."


def job_table(title: str, jobs: Sequence[JobRow], urls: Sequence[str | None] = ()) -> Table:
    """Makes a table of jobs. The cost and idle-cause columns appear only if some job has such values."""
    columns = {
        "Job": [labelled(job.key, is_simulated=job.simulated) for job in jobs],
        "Runs": [f"{job.runs:,}" for job in jobs],
        "GPU-hours": [amount(job.gpu_hours) for job in jobs],
        "Idle": [amount(job.idle_gpu_hours) for job in jobs],
        "Unknown": [amount(job.unknown_gpu_hours) for job in jobs],
        "Peak memory": [size(job.memory_peak_bytes) for job in jobs],
        "Never used": [size(job.unused_memory_bytes) for job in jobs],
    }
    if has_costs(jobs):
        columns["Cost"] = [amount(job.cost) for job in jobs]
        columns["Idle cost"] = [amount(job.idle_cost) for job in jobs]
    if any(job.idle_gpu_hours_by_cause for job in jobs):
        columns["Idle mostly for"] = list(map(_main_cause, jobs))
    return _table_of_columns(title, columns)._replace(urls=urls)


def labelled(name: str | None, *, is_simulated: bool) -> str:
    """Returns a row's display name, prefixed with SIMULATED if the row's figures are simulated."""
    name = shown_name(name)
    return f"SIMULATED {name}" if is_simulated else name


def amount(value: float | None) -> str:
    """Formats hours or money. A small positive value is shown as "<0.01", never as zero."""
    if value is None:
        return UNKNOWN
    return "<0.01" if 0 < value < _MIN_SHOWN_AMOUNT else f"{value:,.2f}"


def _column_of_cause(cause: str) -> str:
    return f"idle_gpu_hours_{cause}"


def _csv_cells(kind: str, row: JobRow | HostRow) -> dict[str, object]:
    simulated = "simulated" if row.simulated else ""
    return row_json(row) | {"kind": kind, "name": spreadsheet_text(row.name), "simulated": simulated}


def _table_of_columns(title: str, columns: dict[str, list[str]]) -> Table:
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)))


def _week_table(weeks: Sequence[WeekRow], *, is_priced: bool) -> Table:
    totals = [week.total for week in weeks]
    columns = {
        "From": [labelled(monday, is_simulated=row.simulated) for monday, row in weeks],
        "Runs": [f"{row.runs:,}" for row in totals],
        "GPU-hours": [amount(row.gpu_hours) for row in totals],
        "Idle": [amount(row.idle_gpu_hours) for row in totals],
    }
    if is_priced:
        columns["Cost"] = [amount(row.cost) for row in totals]
    columns["Idle mostly for"] = list(map(_main_cause, totals))
    return _table_of_columns("By week", columns)


def _main_cause(job: JobRow) -> str:
    """Formats the largest cause of idle time with its hours. Empty if the job was never idle."""
    hours = job.idle_gpu_hours_by_cause
    if not hours:
        return UNKNOWN
    cause = max(hours, key=hours.__getitem__)
    return f"{word(cause)} ({amount(hours[cause])})" if hours[cause] else ""


def _host_blocks(hosts: Sequence[HostRow], max_rows: int) -> Iterator[Block]:
    faulty = [host for host in hosts if host.faults]
    if rows := list(map(_host_cells, faulty[:max_rows])):
        headers = ("Host", "Hardware faults", "All faults", "Runs with faults", "Runs")
        yield Table(f"Hosts by faults{shown_of(len(rows), len(faulty))}", headers, rows)
    if healthy_count := sum(host.faults == 0 for host in hosts):
        yield f"No fault was seen on {count(healthy_count, 'other host' if faulty else 'host')}."
    if unknown_count := sum(host.faults is None for host in hosts):
        yield f"The faults of {count(unknown_count, 'host')} are unknown."


def _host_cells(host: HostRow) -> list[str]:
    counts = (host.hardware_faults, host.faults, host.runs_with_faults, host.runs)
    return [labelled(host.name, is_simulated=host.simulated), *(f"{number:,}" for number in counts)]
