"""Describes the job's use of its host, and why its GPUs were idle."""

from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.names import cores, count, quoted
from ci_gpu.report.sections.amounts import UNKNOWN, rate, size
from ci_gpu.report.types import HostReport, IdleStretch, PhaseReport, Report, TestReport

TITLE = "The job on its host"
STRETCH_TITLES = ("Idle from", "For", "Cause", "Busiest process", "In")
_USE_TITLES = ("CPU", "Host memory", "Disk", "Network")
_LEAST_SHOWN_CAUSE_NS = NS_PER_S // 20
_LEAST_SHOWN_STRETCH_NS = NS_PER_S


def facts(report: Report) -> list[tuple[str, str]]:
    """A (label, text) row for each host resource, or no rows if the host was not sampled."""
    host = report.host
    if not host:
        return []
    rows = [
        ("CPU", _cpu(host)),
        ("Memory", _memory(host)),
        ("Disk", _disk(host)),
        ("Network", _network(host)),
    ]
    idle_causes = _idle_causes(report)
    if idle_causes:
        rows.append(("GPU idle", idle_causes))
    return rows


def use_titles(report: Report) -> tuple[str, ...]:
    """The titles of a table's host usage columns, or no titles if the host was not sampled."""
    return _USE_TITLES if report.host else ()


def use(report: Report, interval: PhaseReport | TestReport) -> tuple[str, ...]:
    """The job's use of its host during a phase or a test, in the order of `use_titles`."""
    if not report.host:
        return ()
    return (
        cores(interval.cpu_cores_mean),
        size(interval.host_memory_peak_bytes),
        rate(interval.disk_bytes_per_s),
        rate(interval.network_bytes_per_s),
    )


def longest_stretches(report: Report, most: int) -> list[IdleStretch]:
    """The longest idle stretches. The list is empty without host metrics, since those supply the causes."""
    if not report.host:
        return []
    longest = report.idle_stretches[:most]
    return [stretch for stretch in longest if stretch.duration_ns >= _LEAST_SHOWN_STRETCH_NS]


def stretch_row(stretch: IdleStretch) -> tuple[str, str, str, str, str]:
    """An idle stretch, in the order of STRETCH_TITLES. A name that is unknown is empty."""
    where = stretch.test if stretch.test else stretch.phase
    return (
        format_duration_ns(stretch.start_ns),
        format_duration_ns(stretch.duration_ns),
        stretch.cause,
        stretch.process or "",
        where or "",
    )


def _cpu(host: HostReport) -> str:
    if not host.cpu_cores:
        return UNKNOWN
    text = f"mean {cores(host.cpu_cores.mean)}, max {cores(host.cpu_cores.max)}"
    if host.cpu_quota_cores:
        text += f", quota {cores(host.cpu_quota_cores)}"
    if host.cpu_throttled_ns:
        text += f", throttled {format_duration_ns(host.cpu_throttled_ns)}"
    if host.busiest_process:
        text += f", busiest {quoted(host.busiest_process)}"
    if host.misses_work:
        text += "; work behind a client such as docker is not in it"
    return text


def _memory(host: HostReport) -> str:
    if host.memory_peak_bytes is None:
        return UNKNOWN
    text = f"peak {size(host.memory_peak_bytes)}"
    if host.memory_limit_bytes:
        text += f" of {size(host.memory_limit_bytes)}"
    if host.oom_kills:
        text += f", {count(host.oom_kills, 'OOM kill')}"
    return text


def _disk(host: HostReport) -> str:
    if host.disk_read_bytes is None:
        return UNKNOWN
    return f"read {size(host.disk_read_bytes)}, written {size(host.disk_written_bytes)}"


def _network(host: HostReport) -> str:
    parts = []
    if host.network_received_bytes is not None:
        parts.append(f"received {size(host.network_received_bytes)}, sent {size(host.network_sent_bytes)}")
    if host.shared_network_bytes is not None:
        parts.append(f"{size(host.shared_network_bytes)} on a shared network, neighbours included")
    return "; ".join(parts) if parts else UNKNOWN


def _idle_causes(report: Report) -> str:
    """The idle time by cause, the longest first, as "cpu 1m15s, network 25.0s"."""
    if not report.idle_causes_ns:
        return ""
    longest_first = sorted(report.idle_causes_ns.items(), key=lambda pair: -pair[1])
    return ", ".join(
        f"{cause} {format_duration_ns(time_ns)}"
        for cause, time_ns in longest_first
        if time_ns >= _LEAST_SHOWN_CAUSE_NS
    )
