"""The section on the job's use of its host."""

from collections.abc import Sequence

from ci_gpu.model.phrasing import cores, count, quoted
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.blocks import Bullets, Room, Section, Text
from ci_gpu.report.sections.amounts import UNKNOWN, rate, size
from ci_gpu.report.types import HostReport, PhaseReport, Report, TestReport

TITLE = "The job on its host"


def section(report: Report, _room: Room) -> Section | None:
    """The job's CPU, memory, disk and network."""
    if not report.host:
        return None
    return Section(TITLE, [Bullets([Text(f"{label}: {words}") for label, words in facts(report)])], "detail")


def facts(report: Report) -> list[tuple[str, str]]:
    """A (label, text) row for each host resource, or no rows if the host was not sampled."""
    host = report.host
    if not host:
        return []
    return [
        ("CPU", _cpu(host)),
        ("Memory", _memory(host)),
        ("Disk", _disk(host)),
        ("Network", _network(host)),
    ]


def memory_title(report: Report) -> str:
    """The title of a column of the job's RAM."""
    return "Host memory, at least" if report.host and report.host.memory_is_lower_bound else "Host memory"


def use_columns(report: Report, intervals: Sequence[PhaseReport | TestReport]) -> dict[str, list[str]]:
    """A table's columns for the job's use of its host during some phases or tests."""
    return {
        "CPU": [cores(interval.cpu_cores_mean) for interval in intervals],
        memory_title(report): [size(interval.host_memory_peak_bytes) for interval in intervals],
        "Disk": [rate(interval.disk_bytes_per_s) for interval in intervals],
        "Network": [rate(interval.network_bytes_per_s) for interval in intervals],
    }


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
    at_least = "at least " if host.memory_is_lower_bound else ""
    text = f"peak {at_least}{size(host.memory_peak_bytes)}"
    if host.memory_limit_bytes:
        text += f" of {size(host.memory_limit_bytes)}"
    if host.oom_kills:
        text += f", {count(host.oom_kills, 'process', 'processes')} killed for lack of memory"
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
