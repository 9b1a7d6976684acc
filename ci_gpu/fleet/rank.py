"""Ranks jobs by wasted resources, and hosts by faults. clickhouse/ has the same rankings in SQL."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from ci_gpu.baseline.identity import job_key, run_ids
from ci_gpu.model.meters import highest, known
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.costs import cost_of
from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.types import DeviceReport, Report
from ci_gpu.settings.prices import Prices

# Maps each sort order to the `JobRow` field that it sorts by. If prices are known, "cost" sorts by the `cost`
# field instead.
ORDERS = {"idle": "idle_gpu_hours", "memory": "unused_memory_bytes", "cost": "gpu_hours"}
_NS_PER_HOUR = 3600 * NS_PER_S


class JobRow(NamedTuple):
    """The totals over all runs of one job. Simulated runs get a separate row. None means unknown."""

    name: str | None
    simulated: bool
    runs: int
    gpu_hours: float | None
    busy_gpu_hours: float | None
    idle_gpu_hours: float | None
    unknown_gpu_hours: float | None  # Time for which utilization is unknown.
    memory_peak_bytes: int | None  # The highest peak on any single device.
    # Memory above the peaks, summed over devices, in the run that had the least to spare.
    unused_memory_bytes: int | None
    cost: float | None
    idle_cost: float | None
    key: str | None = None
    # Covers only the time in which all of a run's devices were idle.
    idle_gpu_hours_by_cause: dict[str, float] | None = None


class WeekRow(NamedTuple):
    """The totals of all runs that began in one week."""

    week: str  # The date of the week's Monday, in UTC.
    total: JobRow


class HostRow(NamedTuple):
    """The faults of all runs on one host."""

    name: str | None
    simulated: bool
    runs: int
    runs_with_faults: int | None
    hardware_faults: int | None
    faults: int | None


def rank_jobs(runs: Iterable[Report], prices: Prices | None, order: str) -> list[JobRow]:
    """Returns a row for each job, sorted by one of `ORDERS`: worst first, and unknown values last."""
    by_job = defaultdict(list)
    for run in runs:
        by_job[job_key(run), run.simulated].append(run)
    rows = [total(runs_of_job, prices) for runs_of_job in by_job.values()]
    field = "cost" if order == "cost" and has_costs(rows) else ORDERS[order]
    return sorted(rows, key=lambda row: (worst_first(getattr(row, field)), row.key or ""))


def rank_hosts(runs: Iterable[Report]) -> list[HostRow]:
    """Returns a row for each host, ordered by hardware faults and then by all faults."""
    by_host = defaultdict(list)
    for run in runs:
        hosts = {device.host for device in run.devices} if run.devices else {run.job.host}
        for host in hosts:
            by_host[host, run.simulated].append(run)
    rows = [_host_row(host, runs_on_host) for (host, _), runs_on_host in by_host.items()]
    return sorted(
        rows, key=lambda row: (worst_first(row.hardware_faults), worst_first(row.faults), row.name or "")
    )


def trend(runs: Iterable[Report], prices: Prices | None) -> list[WeekRow]:
    """Returns a row for each week, earliest first. Runs without a start time are left out."""
    by_week = defaultdict(list)
    for run in runs:
        if start := start_of(run):
            monday = start.date() - timedelta(days=start.weekday())
            by_week[str(monday), run.simulated].append(run)
    return [WeekRow(week, total(runs_in_week, prices)) for (week, _), runs_in_week in sorted(by_week.items())]


def total(runs: Sequence[Report], prices: Prices | None) -> JobRow:
    """Sums runs into one row, which takes its name and key from the first run."""
    timed = [device for run in runs for device in _devices_with_time(run)]
    sampled = [device for device in timed if device.utilization_known_ns]
    busy_hours = _hours([device.busy_ns for device in sampled])
    idle_hours = _hours([device.idle_ns for device in sampled])
    unknown_hours = _hours([device.unknown_ns for device in timed])
    return JobRow(
        name=runs[0].job.name,
        simulated=runs[0].simulated,
        runs=_run_count(runs),
        gpu_hours=sum(known((busy_hours, idle_hours, unknown_hours))) if timed else None,
        busy_gpu_hours=busy_hours,
        idle_gpu_hours=idle_hours,
        unknown_gpu_hours=unknown_hours,
        memory_peak_bytes=highest(*(run.memory_peak_bytes for run in runs)),
        unused_memory_bytes=_never_used_bytes(runs),
        cost=cost_of([(device, device.utilization_known_ns + device.unknown_ns) for device in timed], prices),
        idle_cost=cost_of([(device, device.idle_ns) for device in sampled], prices),
        key=job_key(runs[0]) or None,
        idle_gpu_hours_by_cause=_idle_hours_by_cause(runs),
    )


def has_costs(rows: Iterable[JobRow]) -> bool:
    """Whether the cost of any of these jobs is known."""
    return any(row.cost is not None for row in rows)


def worst_first(figure: float | None) -> float:
    """A sort key that puts the largest value first and unknown values last."""
    return 1 if figure is None else -figure


def start_of(run: Report) -> datetime | None:
    """Returns a run's start time, or None if the time is missing or cannot be parsed."""
    if run.job.start is None:
        return None
    try:
        return parse_time(run.job.start)
    except (ValueError, OverflowError):
        return None


def parse_time(text: str) -> datetime:
    """Parses an ISO 8601 time, assuming UTC if it has no offset. Raises ValueError if it is invalid."""
    time = datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00"))
    return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _devices_with_time(run: Report) -> Sequence[DeviceReport]:
    """Returns the run's devices for which a duration is known.

    A device is left out only if another tool has removed both the device's times and the run's duration.
    """
    if run.duration_ns:
        return run.devices
    return [device for device in run.devices if device.unknown_ns + device.utilization_known_ns]


def _idle_hours_by_cause(runs: Sequence[Report]) -> dict[str, float] | None:
    hours: dict[str, float] = defaultdict(float)
    for run in runs:
        if run.host and run.idle_causes_ns:  # Idle causes are known only if the host was sampled.
            for cause, time_ns in run.idle_causes_ns.items():
                hours[cause] += time_ns * len(run.devices) / _NS_PER_HOUR
    return dict(hours) if hours else None


def _hours(times_ns: Sequence[int]) -> float | None:
    return sum(times_ns) / _NS_PER_HOUR if times_ns else None


def _run_count(reports: Iterable[Report]) -> int:
    """Counts the runs in the reports. A report without run ids counts as one run."""
    return sum(max(1, len(run_ids(report))) for report in reports)


def _never_used_bytes(runs: Sequence[Report]) -> int | None:
    """Returns the smallest spare memory of any run, or None if no run was sampled well enough.

    A run with long gaps can prove that memory was used, but not that memory was unused.
    """
    spares_bytes = list(map(_spare_bytes, runs))
    measured = [run for run, size_bytes in zip(runs, spares_bytes, strict=True) if size_bytes is not None]
    if not any(map(is_memory_known, measured)):
        return None
    return min(known(spares_bytes))


def _spare_bytes(run: Report) -> int | None:
    """Returns the memory above each device's peak, summed over the run. A shared pool counts once."""
    by_pool: dict[object, int] = {}
    for index, device in enumerate(run.devices):
        if device.memory_peak_bytes is None or not device.memory_total_bytes:
            return None
        spare_bytes = max(0, device.memory_total_bytes - device.memory_peak_bytes)
        pool = (device.host, device.memory_pool or index)
        by_pool[pool] = min(spare_bytes, by_pool.get(pool, spare_bytes))
    return sum(by_pool.values()) if by_pool else None


def _host_row(host: str | None, runs: Sequence[Report]) -> HostRow:
    unknown = HostRow(host, runs[0].simulated, _run_count(runs), None, None, None)
    watched = [run for run in runs if run.lists_faults and run.devices]
    if not watched:
        return unknown
    by_run = [[fault for fault in run.faults if _host_of(fault.uuid, run) == host] for run in watched]
    listed = [fault for faults in by_run for fault in faults]
    unlisted_count = sum(run.faults_left_out for run in watched if run.job.host == host)
    return unknown._replace(
        runs_with_faults=sum(map(bool, by_run)),
        hardware_faults=sum(fault.blame == "hardware" for fault in listed),
        faults=len(listed) + unlisted_count,
    )


def _host_of(uuid: str, run: Report) -> str | None:
    return next((device.host for device in run.devices if device.uuid == uuid), run.job.host)
