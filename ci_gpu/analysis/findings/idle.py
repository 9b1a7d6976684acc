"""The finding about devices that were idle for most of the job, and why they were."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.analysis.evidence import Evidence, Statement, shows_use, uuids_of
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import cores, quoted
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.report.costs import cost_of
from ci_gpu.report.coverage import is_known
from ci_gpu.report.types import DeviceReport, IdleStretch, PhaseReport, Report, Stretch
from ci_gpu.settings.prices import Prices

_MOSTLY_IDLE_SHARE = 0.6  # of the known time
_LEAST_JOB_NS = 60 * NS_PER_S  # a shorter job is mostly its own start-up
# A cause is known only while no device works. It is reported if such time makes up at least this
# share of the total idle time.
_EXPLAINED_SHARE = 0.5
# A stretch is "in" a phase that covers this share of it, and otherwise "partly in" it.
_WHOLLY_IN_PHASE_SHARE = 0.9

_CAUSES = {
    "cpu": ("work on the CPU", "Move this step to a machine without a GPU"),
    "disk": ("the disk", "Keep these files on a faster disk, or prepare them on a machine without a GPU"),
    "network": ("the network", "Keep downloads in a cache on the node or in the image"),
    "waiting": ("waiting", "Look for a sleep, a lock or a slow service"),
}


class _TimeWithCauses(NamedTuple):
    """Time in which these devices were idle, and no other device is known to have worked."""

    devices: Sequence[DeviceReport]
    causes_ns: Mapping[str, int]
    stretches: Sequence[IdleStretch]


def mostly_idle(evidence: Evidence) -> Iterator[Statement]:
    """The devices were idle for most of the time in which they were measured."""
    report = evidence.report
    judged = [device for device in evidence.devices if is_known(device, "utilization")]
    if not any(device.since_first_sample_ns >= _LEAST_JOB_NS for device in judged):
        return
    idle_ns = sum(device.idle_ns for device in judged)
    share = idle_ns / sum(device.utilization_known_ns for device in judged)
    if share < _MOSTLY_IDLE_SHARE:
        return
    uuids = uuids_of(judged)
    message = f"{evidence.name(*uuids)} sat idle for {share:.0%} of the measured time"
    message += _cost_clause(judged, evidence.settings.prices)
    times = _times_with_causes(report)
    stretch = _longest_of_largest_cause(times)
    tests = []
    if stretch and _is_explained(times, stretch, idle_ns):
        message += f". {_explanation(times, stretch, evidence.settings.prices)}"
        tests = known([stretch.test])
    else:
        message += _without_cause(report, judged)
    when = Stretch(stretch.start_ns, stretch.end_ns) if stretch else judged[0].longest_idle
    yield Statement(message, uuids, when, tests)


def _cost_clause(devices: Sequence[DeviceReport], prices: Prices | None) -> str:
    if prices is None:
        return ""
    cost = cost_of([(device, device.idle_ns) for device in devices], prices)
    if cost is None:
        return ""
    rate = "" if prices.by_model else f" at {prices.other:g} per device-hour"
    return f", which cost {cost:,.2f}{rate}"


def _times_with_causes(report: Report) -> list[_TimeWithCauses]:
    """The time in which all devices were idle, and each period in which those that could be read were."""
    times = []
    if report.idle_causes_ns:
        times.append(_TimeWithCauses(report.devices, report.idle_causes_ns, report.idle_stretches))
    for period in report.idle_periods:
        if period.unknown_uuids and period.causes_ns:
            devices = [device for device in report.devices if device.uuid in period.uuids]
            times.append(_TimeWithCauses(devices, period.causes_ns, period.parts))
    return times


def _longest_of_largest_cause(times: Sequence[_TimeWithCauses]) -> IdleStretch | None:
    causes_ns = Counter[str]()
    for time in times:
        causes_ns.update(time.causes_ns)
    if not causes_ns:
        return None
    cause = max(causes_ns, key=causes_ns.__getitem__)
    stretches = [stretch for time in times for stretch in time.stretches if stretch.cause == cause]
    return max(stretches, key=attrgetter("duration_ns"), default=None)


def _is_explained(times: Sequence[_TimeWithCauses], stretch: IdleStretch, idle_ns: int) -> bool:
    """Whether the largest cause is a known one, and the devices were mostly idle all at once."""
    if stretch.cause not in _CAUSES:
        return False
    explained_ns = sum(sum(time.causes_ns.values()) * len(time.devices) for time in times)
    return explained_ns >= idle_ns * _EXPLAINED_SHARE


def _explanation(times: Sequence[_TimeWithCauses], longest: IdleStretch, prices: Prices | None) -> str:
    """Sentences about the largest cause: what it cost, its longest stretch, and the remedy."""
    noun, remedy = _CAUSES[longest.cause]
    of_cause = [time for time in times if longest.cause in time.causes_ns]
    cause_ns = sum(time.causes_ns[longest.cause] for time in of_cause)
    device_times = [(device, time.causes_ns[longest.cause]) for time in of_cause for device in time.devices]
    device_ns = sum(time_ns for _, time_ns in device_times)
    costs = [format_duration_ns(cause_ns)]
    if device_ns > cause_ns:
        costs.append(f"{format_duration_ns(device_ns)} of GPU time")
    cost = cost_of(device_times, prices)
    if cost is not None:
        costs.append(f"costing {cost:,.2f}")
    return (
        f"The largest cause is {noun} ({', '.join(costs)}): "
        f"idle for {format_duration_ns(longest.duration_ns)} {_where(longest)}, "
        f"while {_what_the_job_did(longest)}. {remedy}."
    )


def _where(stretch: IdleStretch) -> str:
    places = []
    if stretch.test:
        places.append(f"test {quoted(stretch.test)}")
    if stretch.phase:
        places.append(f"phase {quoted(stretch.phase)}")
    return f"in {' of '.join(places)}" if places else f"from {format_duration_ns(stretch.start_ns)}"


def _what_the_job_did(stretch: IdleStretch) -> str:
    if stretch.cause == "waiting":
        return "the job used next to no CPU, disk or network"
    if stretch.cause == "cpu":
        if not stretch.process:
            return "the job used the CPU"
        return f"{quoted(stretch.process)} used {cores(stretch.cpu_cores)}"
    amount = "data" if stretch.bytes_per_s is None else f"{format_size(stretch.bytes_per_s)}/s"
    way = "from or to disk" if stretch.cause == "disk" else "over the network"
    busiest = f" ({quoted(stretch.process)} was busiest)" if stretch.process else ""
    return f"the job moved {amount} {way}{busiest}"


def _without_cause(report: Report, judged: Sequence[DeviceReport]) -> str:
    """The rest of the sentence when no cause is known: the longest stretch, and general advice."""
    # Prefer devices that were used. An unused device has its own finding, and its stretch says nothing about
    # the job.
    devices = list(filter(shows_use, judged)) or judged
    stretches = known(device.longest_idle for device in devices)
    clause = ""
    if stretches:
        longest = max(stretches, key=attrgetter("duration_ns"))
        clause = f", with a longest stretch of {format_duration_ns(longest.duration_ns)}"
        clause += _in_main_phase(report, longest)
    if report.host:
        clause += ", with no clear cause"
    return f"{clause}: move builds, downloads and CPU tests to a machine without a GPU."


def _in_main_phase(report: Report, stretch: Stretch) -> str:
    """Names the phase that overlaps the stretch the most, if any overlaps it."""

    def overlap_ns(phase: PhaseReport) -> int:
        return min(phase.end_ns, stretch.end_ns) - max(phase.start_ns, stretch.start_ns)

    overlapping = [phase for phase in report.phases if overlap_ns(phase) > 0]
    if not overlapping:
        return ""
    phase = max(overlapping, key=overlap_ns)
    if overlap_ns(phase) >= stretch.duration_ns * _WHOLLY_IN_PHASE_SHARE:
        return f" in phase {quoted(phase.name)}"
    return f", partly in phase {quoted(phase.name)}"
