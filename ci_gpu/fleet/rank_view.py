"""Renders a ranking of jobs and hosts as a page, as JSON or as CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO, get_args

from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.fleet.causes import CauseRow, describe_cause
from ci_gpu.fleet.collect import CollectedReports
from ci_gpu.fleet.rank import HostRow, JobRow, WeekRow, has_costs
from ci_gpu.model.phrasing import count, word
from ci_gpu.report.blocks import Block, Cell, Name, Section, Table, Text
from ci_gpu.report.formats.csv_report import spreadsheet_text
from ci_gpu.report.sections.amounts import UNKNOWN, known_columns, shown_of, size
from ci_gpu.report.types import IdleCause

_TITLES = {"idle": "idle GPU-hours", "memory": "memory that they never use", "cost": "cost"}
_MEANINGS = "Spare is the memory that each GPU had free at its own peak, added up over the job's GPUs."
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
    causes: Sequence[CauseRow] = ()


def ranking_json(ranking: Ranking) -> dict[str, object]:
    """Returns the members of a ranking's JSON."""
    return {
        "by": ranking.order,
        "jobs": list(map(row_json, ranking.jobs)),
        "hosts": list(map(row_json, ranking.hosts)),
        "causes": list(map(row_json, ranking.causes)),
        "weeks": [{"week": week, **total_json(row)} for week, row in ranking.weeks],
        "skipped": ranking.collected.skipped,
        "repeats": ranking.collected.repeats,
    }


def row_json(row: JobRow | HostRow | CauseRow) -> dict[str, object]:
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
    """Writes jobs, hosts and causes as one CSV table, told apart by `kind`. Unknowns are empty."""
    causes = map(_column_of_cause, get_args(IdleCause))
    job_columns = [name for name in JobRow._fields if name != "idle_gpu_hours_by_cause"]
    failure_columns = ("verdict_kind", "failures", "retries_advised", "hosts")
    columns = dict.fromkeys(
        ("kind", "name", "key", *job_columns, *causes, *HostRow._fields, *failure_columns)
    )
    writer = csv.DictWriter(stream, list(columns), lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    for job in ranking.jobs:
        cells = _csv_cells("job", job)
        cells["key"] = spreadsheet_text(job.key)
        if job.idle_gpu_hours_by_cause:
            cells |= {_column_of_cause(cause): hours for cause, hours in job.idle_gpu_hours_by_cause.items()}
        writer.writerow(cells)
    writer.writerows(_csv_cells("host", host) for host in ranking.hosts)
    writer.writerows(map(_csv_cells_of_cause, ranking.causes))


def ranking_blocks(ranking: Ranking, max_rows: int) -> Iterator[Block]:
    """Yields the page of a ranking, with at most `max_rows` rows in each table."""
    is_priced = has_costs(ranking.jobs)
    order = _TITLES[ranking.order]
    if ranking.order == "cost" and not is_priced:
        order = "GPU-hours, for want of --price-per-hour"
    shown = ranking.jobs[:max_rows]
    names = [Name(labelled(job.key, is_simulated=job.simulated)) for job in shown]
    yield job_table(f"Jobs by {order}{shown_of(len(shown), len(ranking.jobs))}", shown, names)
    if is_priced and any(job.cost is None for job in ranking.jobs if job.gpu_hours):
        yield Text("A job's cost is unknown where one of its devices has no price.")
    if len(ranking.weeks) > 1:
        yield _week_table(ranking.weeks[-max_rows:], is_priced=is_priced)
    if ranking.causes:
        yield _failure_table(ranking.causes, max_rows)
    yield from _host_blocks(ranking.hosts, max_rows)
    if any(job.simulated for job in ranking.jobs):
        yield Text("No figure in a row that is marked SIMULATED comes from a real GPU.")
    if ranking.outside:
        yield Text(f"Left out {count(ranking.outside, 'run')} from before that time, or without a start.")
    yield from repeats_left_out(ranking.collected)
    if skipped := ranking.collected.skipped:
        yield Text(f"Skipped {count(len(skipped), 'file')} that could not be used.")


def repeats_left_out(collected: CollectedReports) -> Iterator[Text]:
    """Yields a sentence about duplicate runs, if there were any."""
    if collected.repeats:
        yield Text(f"Left out {count(collected.repeats, 'repeat')} of runs that are already counted.")


def job_table(title: str, jobs: Sequence[JobRow], names: Sequence[Name]) -> Section:
    """Makes a table of jobs, and says what its columns mean. Costs and causes appear only if known."""
    columns: dict[str, Sequence[Cell]] = {
        "Job": names,
        "Runs": [f"{job.runs:,}" for job in jobs],
        "GPU-hours": [amount(job.gpu_hours) for job in jobs],
        "Idle hours": [amount(job.idle_gpu_hours) for job in jobs],
    }
    if any(job.unknown_gpu_hours != 0 for job in jobs):
        columns["Unmeasured hours"] = [amount(job.unknown_gpu_hours) for job in jobs]
    columns["Peak on one GPU"] = [size(job.memory_peak_bytes) for job in jobs]
    columns["Spare on all GPUs"] = [size(job.unused_memory_bytes) for job in jobs]
    if has_costs(jobs):
        columns["Cost"] = [amount(job.cost) for job in jobs]
        columns["Idle cost"] = [amount(job.idle_cost) for job in jobs]
    columns |= _cause_column(jobs)
    return Section(title, [Table.of_columns(columns), Text(_MEANINGS, tone="aside")])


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


def _csv_cells_of_cause(row: CauseRow) -> dict[str, object]:
    return row_json(row) | {
        "kind": "cause",
        "name": row.cause and spreadsheet_text(row.cause),
        "verdict_kind": row.kind and spreadsheet_text(row.kind),
        "simulated": "simulated" if row.simulated else "",
    }


def _cause_column(jobs: Sequence[JobRow]) -> dict[str, Sequence[Cell]]:
    return known_columns({"Main cause of idling": list(map(_main_cause, jobs))})


def _week_table(weeks: Sequence[WeekRow], *, is_priced: bool) -> Section:
    totals = [week.total for week in weeks]
    columns: dict[str, Sequence[Cell]] = {
        "From": [labelled(monday, is_simulated=row.simulated) for monday, row in weeks],
        "Runs": [f"{row.runs:,}" for row in totals],
        "GPU-hours": [amount(row.gpu_hours) for row in totals],
        "Idle hours": [amount(row.idle_gpu_hours) for row in totals],
    }
    if is_priced:
        columns["Cost"] = [amount(row.cost) for row in totals]
    return Section("By week", [Table.of_columns(columns | _cause_column(totals))])


def _main_cause(job: JobRow) -> str:
    """Formats the largest cause of idle time with its hours. Empty if the job was never idle."""
    hours = job.idle_gpu_hours_by_cause
    if not hours:
        return UNKNOWN
    cause = max(hours, key=hours.__getitem__)
    name = "no clear cause" if cause == "unknown" else word(cause)
    return f"{name} ({amount(hours[cause])} h)" if hours[cause] else ""


def _failure_table(causes: Sequence[CauseRow], max_rows: int) -> Section:
    shown = causes[:max_rows]
    columns: dict[str, Sequence[Cell]] = {
        "Cause": [labelled(describe_cause(row), is_simulated=row.simulated) for row in shown],
        "Failures": [f"{row.failures:,}" for row in shown],
        "Worth a retry": [f"{row.retries_advised:,}" for row in shown],
        "Hosts": [f"{row.hosts:,}" if row.hosts else UNKNOWN for row in shown],
        "GPU-hours": [amount(row.gpu_hours) for row in shown],
    }
    return Section(f"Failures by cause{shown_of(len(shown), len(causes))}", [Table.of_columns(columns)])


def _host_blocks(hosts: Sequence[HostRow], max_rows: int) -> Iterator[Block]:
    faulty = [host for host in hosts if host.faults]
    if rows := list(map(_host_cells, faulty[:max_rows])):
        headers = ("Host", "Hardware faults", "All faults", "Runs with faults", "Runs")
        yield Section(f"Hosts by faults{shown_of(len(rows), len(faulty))}", [Table(headers, rows)])
    if healthy_count := sum(host.faults == 0 for host in hosts):
        yield Text(f"No fault was seen on {count(healthy_count, 'other host' if faulty else 'host')}.")
    if unknown_count := sum(host.faults is None for host in hosts):
        yield Text(f"The faults of {count(unknown_count, 'host')} are unknown.")


def _host_cells(host: HostRow) -> list[Cell]:
    counts = (host.hardware_faults, host.faults, host.runs_with_faults, host.runs)
    return [Name(labelled(host.name, is_simulated=host.simulated)), *(f"{number:,}" for number in counts)]
