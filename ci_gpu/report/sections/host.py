"""The host's figures and the causes of idleness, as the formats for people give them."""

from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.names import cores, count, quoted
from ci_gpu.report.sections.wording import UNKNOWN, size
from ci_gpu.report.types import HostReport, IdleStretch, PhaseReport, Report, TestReport

USE_TITLES = ("CPU", "Host memory", "Disk", "Network")
STRETCH_TITLES = ("Idle from", "For", "Cause", "Busiest process", "In")
_LEAST_SHOWN_NS = NS_PER_S // 20


def facts(report: Report) -> list[tuple[str, str]]:
    """A label and a text for each resource. Empty if the host was not sampled."""
    if not (host := report.host):
        return []
    rows = [
        ("CPU", _cpu(host)),
        ("Memory", _memory(host)),
        ("Disk", _disk(host)),
        ("Network", _network(host)),
    ]
    causes_ns = sorted((report.idle_causes_ns or {}).items(), key=lambda pair: -pair[1])
    idle = [
        f"{cause} {format_duration_ns(time_ns)}" for cause, time_ns in causes_ns if time_ns >= _LEAST_SHOWN_NS
    ]
    return [*rows, ("GPU idle", ", ".join(idle))] if idle else rows


def _cpu(host: HostReport) -> str:
    if not host.cpu_cores:
        return UNKNOWN
    parts = [f"mean {cores(host.cpu_cores.mean)}", f"max {cores(host.cpu_cores.max)}"]
    parts += [f"quota {cores(host.cpu_quota_cores)}"] if host.cpu_quota_cores else []
    parts += [f"throttled {format_duration_ns(host.cpu_throttled_ns)}"] if host.cpu_throttled_ns else []
    parts += [f"busiest {quoted(host.busiest_process)}"] if host.busiest_process else []
    return ", ".join(parts) + (
        "; work behind a client such as docker is not in it" if host.misses_work else ""
    )


def _memory(host: HostReport) -> str:
    if host.memory_peak_bytes is None:
        return UNKNOWN
    limit = f" of {size(host.memory_limit_bytes)}" if host.memory_limit_bytes else ""
    return f"peak {size(host.memory_peak_bytes)}{limit}" + (
        f", {count(host.oom_kills, 'OOM kill')}" if host.oom_kills else ""
    )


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
    return "; ".join(parts) or UNKNOWN


def use(interval: PhaseReport | TestReport) -> tuple[str, str, str, str]:
    """In the order of USE_TITLES."""
    disk = interval.disk_bytes_per_s
    network = interval.network_bytes_per_s
    return cores(interval.cpu_cores_mean), size(interval.host_memory_peak_bytes), _rate(disk), _rate(network)


def _rate(bytes_per_s: int | None) -> str:
    return UNKNOWN if bytes_per_s is None else f"{size(bytes_per_s)}/s"


def longest_stretches(report: Report, most: int) -> list[IdleStretch]:
    """Without the host's metrics they have no cause, and so nothing to tell."""
    return [s for s in report.idle_stretches[:most] if s.duration_ns >= NS_PER_S] if report.host else []


def stretch_row(stretch: IdleStretch) -> tuple[str, str, str, str, str]:
    """In the order of STRETCH_TITLES."""
    times = map(format_duration_ns, (stretch.start_ns, stretch.duration_ns))
    return next(times), next(times), stretch.cause, stretch.process or "", stretch.test or stretch.phase or ""
