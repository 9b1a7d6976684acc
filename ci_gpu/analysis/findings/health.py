"""Findings about the node, and about how far the figures can be trusted."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, uuids_of
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.coverage import is_known, known_share
from ci_gpu.report.names import count, listing, quoted, word
from ci_gpu.settings import thresholds

_THROTTLE_CAUSES = {"power": "its power limit", "thermal": "heat", "hardware": "a hardware slowdown"}


def hardware_fault(evidence: Evidence) -> Found:
    faults = [fault for fault in evidence.faults if fault.blame == "hardware"]
    if faults:
        first = faults[0]
        more = f", and {count(len(faults) - 1, 'more fault')}" if len(faults) > 1 else ""
        during = evidence.during(first.time_ns, first.uuid)  # of the tick that brought it, so a little late
        yield (
            f"{evidence.name(first.uuid)} had a hardware fault{during and f', noticed{during}'} "
            f"({quoted(first.message)}{more}), so the node is to blame and not the change: "
            "have it checked, and rerun the job on another.",
            list(dict.fromkeys(fault.uuid for fault in faults)),
        )


def node_maintenance(evidence: Evidence) -> Found:
    faults = [fault for fault in evidence.faults if fault.preexisting]
    if faults:
        uuids = list(dict.fromkeys(fault.uuid for fault in faults))
        messages = [quoted(fault.message) for fault in faults if fault.uuid == uuids[0]]
        yield (
            f"{evidence.name(uuids[0])} already needed attention when the job began ({listing(messages)})"
            f"{evidence.likewise(uuids)}. That does not harm this job: tell the node's owner.",
            uuids,
        )


def foreign_process(evidence: Evidence) -> Found:
    shared = [d for d in evidence.devices if d.foreign_processes]
    if shared:
        strangers = {(d.host, p.pid): p for d in shared for p in d.foreign_processes}
        described = evidence.describe(list(strangers.values()))
        yield (
            f"The job shared {evidence.name(*uuids_of(shared))} with {described}, "
            "which it did not start, so its timings and figures are suspect: give it devices of its own.",
            uuids_of(shared),
        )


def throttled(evidence: Evidence) -> Found:
    slowed = [
        d
        for d in evidence.devices
        if d.throttled_ns and d.throttled_ns >= d.busy_ns * thresholds.THROTTLED_SHARE
    ]
    if slowed:
        slowed.sort(key=lambda d: -(d.throttled_ns or 0))
        worst = slowed[0]
        uuids = uuids_of(slowed)
        causes = [
            f"by {_THROTTLE_CAUSES.get(reason) or word(reason)} for {format_duration_ns(time_ns)}"
            for reason, time_ns in worst.throttled_ns_by_reason.items()
        ]
        busy = f" of its {format_duration_ns(worst.busy_ns)} at work" if worst.busy_ns else ""
        yield (
            f"{evidence.name(uuids[0])} was slowed {listing(causes)}{busy}{evidence.likewise(uuids)}: "
            "check the node's cooling and power limit before you trust these timings.",
            uuids,
        )


def low_coverage(evidence: Evidence) -> Found:
    report = evidence.report
    unclear = [d for d in report.devices if not is_known(d, "state")]
    if unclear:
        unclear.sort(key=lambda d: known_share(d, "state"))
        worst = unclear[0]
        uuids = uuids_of(unclear)
        reasons = {gap.reason for gap in report.gaps if gap.covers(uuids[0])}
        causes = listing([word(cause, 30) for cause in sorted({*reasons, *worst.statuses})])
        only_paused = "paused" in reasons and reasons <= {"paused", "starting"} and not worst.statuses
        advice = "pause for less of the job" if only_paused else "run 'ci-gpu doctor' on the node"
        yield (
            f"{evidence.name(uuids[0])} could be read for only {int(known_share(worst, 'state') * 100)}% "
            f"of the time{f' (cause: {causes})' if causes else ''}{evidence.likewise(uuids)}, "
            f"which is too little to judge by: {advice}.",
            uuids,
        )
