"""Ranks jobs by what they waste, and hosts by their faults. clickhouse/ has the same in SQL."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from ci_gpu.baseline.identity import job_key, run_ids
from ci_gpu.model.meters import highest, known
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.costs import cost_of
from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.types import Report
from ci_gpu.settings.prices import Prices

ORDERS = {"idle": "idle_gpu_hours", "memory": "unused_memory_bytes", "cost": "gpu_hours"}
_NS_PER_HOUR = 3600 * NS_PER_S


class JobRow(NamedTuple):
    """All runs that have one key. Simulated ones have a row of their own."""

    name: str | None
    simulated: bool
    runs: int
    gpu_hours: float | None
    busy_gpu_hours: float | None
    idle_gpu_hours: float | None
    unknown_gpu_hours: float | None
    memory_peak_bytes: int | None  # on any one device
    unused_memory_bytes: int | None  # on all of its devices together, in the run that left the least
    cost: float | None
    idle_cost: float | None
    key: str | None = None
    idle_gpu_hours_by_cause: dict[str, float] | None = None  # while all of a run's devices were idle


class WeekRow(NamedTuple):
    """All runs that began in one week."""

    week: str  # its Monday, in UTC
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
    """The worst first, and those whose figure is unknown last."""
    by_job = defaultdict(list)
    for run in runs:
        by_job[job_key(run), run.simulated].append(run)
    rows = [total(same, prices) for same in by_job.values()]
    field = "cost" if order == "cost" and any(row.cost is not None for row in rows) else ORDERS[order]
    return sorted(rows, key=lambda row: (_worst_first(getattr(row, field)), row.key or ""))


def trend(runs: Iterable[Report], prices: Prices | None) -> list[WeekRow]:
    by_week = defaultdict(list)
    for run in runs:
        if start := start_of(run):
            by_week[str(start.date() - timedelta(days=start.weekday())), run.simulated].append(run)
    return [WeekRow(week, total(same, prices)) for (week, _), same in sorted(by_week.items())]


def start_of(run: Report) -> datetime | None:
    try:
        return parse_time(run.job.start or "")
    except (ValueError, OverflowError):
        return None


def parse_time(text: str) -> datetime:
    """ISO 8601, and in UTC unless it says otherwise. Raises ValueError."""
    time = datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00"))
    return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)


def rank_hosts(runs: Iterable[Report]) -> list[HostRow]:
    by_host = defaultdict(list)
    for run in runs:
        for host in {device.host for device in run.devices} or {run.job.host}:
            by_host[host, run.simulated].append(run)
    rows = [_host_row(host, there) for (host, _), there in by_host.items()]
    return sorted(rows, key=lambda r: (_worst_first(r.hardware_faults), _worst_first(r.faults), r.name or ""))


def _worst_first(metric: float | None) -> float:
    return 1 if metric is None else -metric


def total(runs: Sequence[Report], prices: Prices | None) -> JobRow:
    """Its name and key are the first run's."""
    timed = [
        d for run in runs for d in run.devices if run.duration_ns or d.unknown_ns or d.utilization_known_ns
    ]
    read = [device for device in timed if device.utilization_known_ns]
    busy = _hours([d.busy_ns for d in read])
    idle = _hours([d.idle_ns for d in read])
    unknown = _hours([device.unknown_ns for device in timed])
    hours = sum(known((busy, idle, unknown))) if timed else None
    return JobRow(
        name=runs[0].job.name,
        simulated=runs[0].simulated,
        runs=_count(runs),
        gpu_hours=hours,
        busy_gpu_hours=busy,
        idle_gpu_hours=idle,
        unknown_gpu_hours=unknown,
        memory_peak_bytes=highest(*(run.memory_peak_bytes for run in runs)),
        unused_memory_bytes=_never_used_bytes(runs),
        cost=cost_of([(d, d.utilization_known_ns + d.unknown_ns) for d in timed], prices),
        idle_cost=cost_of([(d, d.idle_ns) for d in read], prices),
        key=job_key(runs[0]) or None,
        idle_gpu_hours_by_cause=_by_cause(runs),
    )


def _by_cause(runs: Sequence[Report]) -> dict[str, float] | None:
    hours: dict[str, float] = {}
    for run in runs:
        for cause, time_ns in (run.idle_causes_ns or {}).items() if run.host else ():
            hours[cause] = hours.get(cause, 0) + time_ns * len(run.devices) / _NS_PER_HOUR
    return hours or None


def _hours(times_ns: Sequence[int]) -> float | None:
    return sum(times_ns) / _NS_PER_HOUR if times_ns else None


def _count(runs: Iterable[Report]) -> int:
    return sum(len(run_ids(run)) or 1 for run in runs)


def _never_used_bytes(runs: Sequence[Report]) -> int | None:
    """A run with long gaps can show that memory was used, but not that it was not."""
    spare = [(spare_bytes, run) for run in runs if (spare_bytes := _spare_bytes(run)) is not None]
    return min(pair[0] for pair in spare) if any(is_memory_known(run) for _, run in spare) else None


def _spare_bytes(run: Report) -> int | None:
    by_memory: dict[object, int] = {}
    for place, device in enumerate(run.devices):
        if device.memory_peak_bytes is None or not device.memory_total_bytes:
            return None
        spare_bytes = max(0, device.memory_total_bytes - device.memory_peak_bytes)
        memory = (device.host, device.memory_pool or place)
        by_memory[memory] = min(spare_bytes, by_memory.get(memory, spare_bytes))
    return sum(by_memory.values()) if by_memory else None


def _host_row(host: str | None, runs: Sequence[Report]) -> HostRow:
    told = [run for run in runs if run.lists_faults and run.devices]
    if not told:
        return HostRow(host, runs[0].simulated, _count(runs), None, None, None)
    by_run = [[f.blame == "hardware" for f in run.faults if _host_of(f.uuid, run) == host] for run in told]
    faults = sum(map(len, by_run)) + sum(run.faults_left_out for run in told if run.job.host == host)
    return HostRow(
        host, runs[0].simulated, _count(runs), sum(map(bool, by_run)), sum(map(sum, by_run)), faults
    )


def _host_of(uuid: str, run: Report) -> str | None:
    return next((device.host for device in run.devices if device.uuid == uuid), run.job.host)
