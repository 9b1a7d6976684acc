"""The host's totals and the causes of idleness, as attributes of spans."""

from ci_gpu.export.encode.spans import RawAttributes, millicores
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.types import Report


def host_attributes(report: Report) -> RawAttributes:
    """The job's total host usage and its idle time by cause, or nothing if the host was not sampled."""
    host = report.host
    if host is None:
        return {}
    idle_causes_ns = {} if report.idle_causes_ns is None else report.idle_causes_ns
    return {
        "host.cpu.mean_millicores": millicores(host.cpu_cores.mean) if host.cpu_cores else None,
        "host.cpu.max_millicores": millicores(host.cpu_cores.max) if host.cpu_cores else None,
        "host.cpu.quota_millicores": millicores(host.cpu_quota_cores),
        "host.cpu.throttled_ms": None if host.cpu_throttled_ns is None else host.cpu_throttled_ns / NS_PER_MS,
        "host.process.name": host.busiest_process,
        "host.memory.peak_bytes": host.memory_peak_bytes,
        "host.memory.is_lower_bound": True if host.memory_is_lower_bound else None,
        "host.memory.limit_bytes": host.memory_limit_bytes,
        "host.oom_kill.count": host.oom_kills,
        "host.disk.read_bytes": host.disk_read_bytes,
        "host.disk.written_bytes": host.disk_written_bytes,
        "host.network.received_bytes": host.network_received_bytes,
        "host.network.sent_bytes": host.network_sent_bytes,
        "host.network.shared_bytes": host.shared_network_bytes,
        **{f"host.{metric}.scope": scope for metric, scope in host.scopes.items()},
        **{f"gpu.idle.{cause}_ms": time_ns / NS_PER_MS for cause, time_ns in idle_causes_ns.items()},
    }
