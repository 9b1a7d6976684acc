"""Findings about the host's CPU, memory and disk."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, uuids_of
from ci_gpu.analysis.host.track import free_share
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.names import cores, count
from ci_gpu.report.types import Bottleneck
from ci_gpu.settings import thresholds


def host_near_oom(evidence: Evidence) -> Found:
    host = evidence.report.host
    if host and (fullest := host.fullest) and free_share(fullest) <= thresholds.HOST_NEAR_OOM_FREE_SHARE:
        kills = (
            f", and the kernel killed {count(host.oom_kills, 'process', 'processes')}"
            if host.oom_kills
            else ""
        )
        yield (
            f"The job held {format_size(fullest.memory_bytes or 0)} of the host's memory"
            f"{evidence.during(fullest.time_ns)}, which left {format_size(fullest.memory_free_bytes or 0)} "
            f"of its limit of {format_size(fullest.memory_limit_bytes or 0)}{kills}: give it more RAM, "
            "or run fewer processes at once.",
            [],
        )


def cpu_throttled(evidence: Evidence) -> Found:
    host = evidence.report.host
    if (
        host
        and (found := host.quota_bottleneck)
        and _matters(found, host.sampled_ns, thresholds.QUOTA_BOTTLENECK_NS)
    ):
        yield (
            f"The job ran at its CPU quota of {cores(found.host.cpu_quota_cores)} {_when(evidence, found)}, "
            f"and was throttled in {found.host.cpu_throttled_percent:.0f}% of the scheduler's periods: "
            "raise the quota, or run fewer threads and compilers at once.",
            [],
        )


def input_bound(evidence: Evidence) -> Found:
    host = evidence.report.host
    used = uuids_of(list(filter(shows_use, evidence.devices)))
    if (
        host
        and (found := host.loader_bottleneck)
        and _matters(found, host.sampled_ns, thresholds.LOADER_BOTTLENECK_NS)
    ):
        is_disk = (found.host.loaders_blocked_percent or 0) > (found.host.loaders_busy_percent or 0)
        reason = (
            "waited for disk: put the data on a faster or local disk"
            if is_disk
            else "were busy: give them more workers and cores, or prepare the data ahead"
        )
        yield (
            f"{evidence.name(*used)} worked in bursts, at {found.utilization:.0f}% utilization, "
            f"{_when(evidence, found)}, while PyTorch's data loaders {reason}.",
            used,
        )


def _matters(found: Bottleneck, sampled_ns: int, least_ns: int) -> bool:
    return found.duration_ns >= max(least_ns, sampled_ns * thresholds.BOTTLENECK_SHARE)


def _when(evidence: Evidence, found: Bottleneck) -> str:
    during = evidence.during((found.longest.start_ns + found.longest.end_ns) // 2)
    return f"for {format_duration_ns(found.duration_ns)}{during and f', as{during}'}"
