"""Findings about the host's CPU, memory and disk."""

from collections.abc import Iterator

from ci_gpu.analysis.evidence import Evidence, Statement, moment, shows_use, uuids_of
from ci_gpu.analysis.figures import exceeds, lower_bound
from ci_gpu.analysis.observations import Bottleneck
from ci_gpu.model.phrasing import cores, count
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.settings.thresholds import HOST_NEAR_OOM_FREE_SHARE

# A bottleneck is reported if it lasts for this share of the job, and for the minimum time of its kind.
_BOTTLENECK_SHARE = 0.1
_QUOTA_BOTTLENECK_NS = 5 * NS_PER_S
_LOADER_BOTTLENECK_NS = 9 * NS_PER_S


def host_near_oom(evidence: Evidence) -> Iterator[Statement]:
    """The job left little of the host's memory free."""
    tightest = evidence.observed.host.tightest_memory
    if tightest is None or tightest.free_share > HOST_NEAR_OOM_FREE_SHARE:
        return
    kill_count = len(evidence.observed.host.oom_kills_ns)
    kills = f", and the kernel killed {count(kill_count, 'process', 'processes')}" if kill_count else ""
    assert evidence.report.host  # the moment was found in its samples
    at_least = "at least " if evidence.report.host.memory_is_lower_bound else ""
    message = (
        f"The job held {at_least}{format_size(tightest.held_bytes)} of the host's memory"
        f"{evidence.during(tightest.time_ns)}, which left {format_size(tightest.free_bytes)} "
        f"of its limit of {format_size(tightest.limit_bytes)}{kills}: give it more RAM, "
        "or run fewer processes at once."
    )
    yield Statement(message, when=moment(tightest.time_ns), tests=evidence.tests_at(tightest.time_ns))


def cpu_throttled(evidence: Evidence) -> Iterator[Statement]:
    """The job's CPU quota held it back, while its devices had time to spare."""
    bottleneck = _if_lasting(evidence, evidence.observed.host.quota_bottleneck, _QUOTA_BOTTLENECK_NS)
    if bottleneck is None:
        return
    host = bottleneck.host
    message = (
        f"The job ran at its CPU quota of {cores(host.cpu_quota_cores)} {_how_long(evidence, bottleneck)}, "
        f"and was throttled in {host.cpu_throttled_percent:.0f}% of the scheduler's periods: "
        "raise the quota, or run fewer threads and compilers at once."
    )
    yield Statement(message, when=bottleneck.longest, tests=evidence.tests_at(bottleneck.longest.middle_ns))


def input_bound(evidence: Evidence) -> Iterator[Statement]:
    """The devices waited for PyTorch's data loaders."""
    bottleneck = _if_lasting(evidence, evidence.observed.host.loader_bottleneck, _LOADER_BOTTLENECK_NS)
    if bottleneck is None:
        return
    host = bottleneck.host
    # The disk is blamed only if the loaders are known to have waited for it more than they worked.
    if exceeds(host.loaders_blocked_percent, lower_bound(host.loaders_busy_percent)):
        reason = "waited for disk: put the data on a faster or local disk"
    else:
        reason = "were busy: give them more workers and cores, or prepare the data ahead"
    uuids = uuids_of(filter(shows_use, evidence.devices))
    message = (
        f"{evidence.name(*uuids)} worked in bursts, at {bottleneck.utilization:.0f}% utilization, "
        f"{_how_long(evidence, bottleneck)}, while PyTorch's data loaders {reason}."
    )
    yield Statement(message, uuids, bottleneck.longest, evidence.tests_at(bottleneck.longest.middle_ns))


def _if_lasting(evidence: Evidence, bottleneck: Bottleneck | None, least_ns: int) -> Bottleneck | None:
    """The bottleneck, if there is one and it lasted long enough to matter."""
    if bottleneck is None:
        return None
    host = evidence.report.host
    assert host  # the bottleneck was found in its samples
    matters = bottleneck.duration_ns >= max(least_ns, host.sampled_ns * _BOTTLENECK_SHARE)
    return bottleneck if matters else None


def _how_long(evidence: Evidence, bottleneck: Bottleneck) -> str:
    """Says for how long and where, as 'for 9.0s, as in phase "train"'."""
    text = f"for {format_duration_ns(bottleneck.duration_ns)}"
    during = evidence.during(bottleneck.longest.middle_ns)  # such as ' in phase "train"', or empty
    return f"{text}, as{during}" if during else text
