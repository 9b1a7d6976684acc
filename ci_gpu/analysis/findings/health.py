"""Findings about the node, and about how far the figures can be trusted."""

from collections.abc import Iterator
from operator import attrgetter

from ci_gpu.analysis.evidence import Evidence, Statement, moment, uuids_of
from ci_gpu.model.phrasing import count, listing, quoted, word
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.coverage import is_known, known_share
from ci_gpu.report.types import DeviceReport, Stretch

_THROTTLED_SHARE = 0.1  # the least share of busy time to report; less is lost in the noise of timings
_THROTTLE_CAUSES = {"power": "its power limit", "thermal": "heat", "hardware": "a hardware slowdown"}


def hardware_fault(evidence: Evidence) -> Iterator[Statement]:
    """A device of the job reported an error of its hardware."""
    faults = [fault for fault in evidence.faults if fault.blame == "hardware"]
    if not faults:
        return
    first = faults[0]
    more = f", and {count(len(faults) - 1, 'more fault')}" if len(faults) > 1 else ""
    during = evidence.during(first.time_ns, first.uuid)
    # Say "noticed", because the fault has the time of the tick that reported it, which is a little late.
    noticed = f", noticed{during}" if during else ""
    message = (
        f"{evidence.name(first.uuid)} had a hardware fault{noticed} ({quoted(first.message)}{more}), "
        "so the node is to blame and not the change: have it checked, and rerun the job on another."
    )
    tests = evidence.tests_at(first.time_ns, first.uuid)
    yield Statement(message, [fault.uuid for fault in faults], moment(first.time_ns), tests)


def node_maintenance(evidence: Evidence) -> Iterator[Statement]:
    """A device had a fault from before the job, which does the job no harm."""
    faults = [fault for fault in evidence.faults if fault.preexisting]
    if not faults:
        return
    uuids = list(dict.fromkeys(fault.uuid for fault in faults))
    problems = listing([quoted(fault.message) for fault in faults if fault.uuid == uuids[0]])
    message = (
        f"{evidence.name(uuids[0])} already needed attention when the job began ({problems})"
        f"{evidence.likewise(uuids)}. That does not harm this job: tell the node's owner."
    )
    yield Statement(message, uuids, moment(faults[0].time_ns))


def foreign_process(evidence: Evidence) -> Iterator[Statement]:
    """A process that the job did not start was on one of its devices."""
    shared = [device for device in evidence.devices if device.foreign_processes]
    if not shared:
        return
    processes = {}  # by host and pid, so that a process on several devices counts once
    for device in shared:
        for process in device.foreign_processes:
            processes[device.host, process.pid] = process
    uuids = uuids_of(shared)
    message = (
        f"The job shared {evidence.name(*uuids)} with {evidence.describe(list(processes.values()))}, "
        "which it did not start, so its timings and figures are suspect: give it devices of its own."
    )
    yield Statement(message, uuids, evidence.observed_on(shared[0]).shared_period)


def throttled(evidence: Evidence) -> Iterator[Statement]:
    """A device was slowed down for a notable share of its time at work."""
    slowed = sorted(filter(_was_slowed, evidence.devices), key=attrgetter("throttled_ns"), reverse=True)
    if not slowed:
        return
    worst = slowed[0]
    uuids = uuids_of(slowed)
    causes = [
        f"by {_THROTTLE_CAUSES.get(reason, word(reason))} for {format_duration_ns(time_ns)}"
        for reason, time_ns in worst.throttled_ns_by_reason.items()
    ]
    of_busy_time = f" of its {format_duration_ns(worst.busy_ns)} at work" if worst.busy_ns else ""
    message = (
        f"{evidence.name(worst.uuid)} was slowed {listing(causes)}{of_busy_time}{evidence.likewise(uuids)}: "
        "check the node's cooling and power limit before you trust these timings."
    )
    yield Statement(message, uuids, evidence.observed_on(worst).throttled_period)


def _was_slowed(device: DeviceReport) -> bool:
    if not device.throttled_ns:
        return False
    return device.throttled_ns >= device.busy_ns * _THROTTLED_SHARE


def low_coverage(evidence: Evidence) -> Iterator[Statement]:
    """A device could be read for too little of the job to judge by."""
    unclear = [device for device in evidence.report.devices if not is_known(device, "state")]
    if not unclear:
        return
    unclear.sort(key=lambda device: known_share(device, "state"))
    worst = unclear[0]
    uuids = uuids_of(unclear)
    gaps = [gap for gap in evidence.report.gaps if gap.covers(worst.uuid)]
    causes = {*(gap.reason for gap in gaps), *worst.statuses}
    because = f" (cause: {listing([word(cause, 30) for cause in sorted(causes)])})" if causes else ""
    was_only_paused = causes - {"starting"} == {"paused"}
    advice = "pause for less of the job" if was_only_paused else "run 'ci-gpu doctor' on the node"
    message = (
        f"{evidence.name(worst.uuid)} could be read for only {int(known_share(worst, 'state') * 100)}% "
        f"of the time{because}{evidence.likewise(uuids)}, which is too little to judge by: {advice}."
    )
    longest = max(gaps, key=attrgetter("duration_ns"), default=None)
    yield Statement(message, uuids, Stretch(longest.start_ns, longest.end_ns) if longest else None)
