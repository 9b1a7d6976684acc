"""Findings about device time that went to waste."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, uuids_of
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.coverage import is_known, ran_whole


def stall(evidence: Evidence) -> Found:
    if evidence.report.stall:
        start_ns, end_ns, held = evidence.report.stall
        during = evidence.during((start_ns + end_ns) // 2, held.uuid)
        yield (
            f"Nothing changed for {format_duration_ns(end_ns - start_ns)}{during} "
            f"while {evidence.name(held.uuid)} held {format_size(held.memory_used_bytes or 0)} at "
            f"{held.utilization:.0f}% utilization, which looks like a hang: dump the stacks with --on-stall.",
            [held.uuid],
        )


def unused_device(evidence: Evidence) -> Found:
    devices = evidence.devices
    unused = [d for d in devices if is_known(d, "utilization") and is_known(d, "memory") and not shows_use(d)]
    if unused and ran_whole(evidence.report):
        advice = "ask for fewer devices" if len(unused) < len(devices) else "run it without a device"
        if evidence.report.narrowed_by is None:
            advice = f"{advice}, if all of the host's are this job's"
        yield (
            f"{evidence.name(*uuids_of(unused))} did no work and took no memory for the job in "
            f"{format_duration_ns(max(d.idle_ns for d in unused))} of samples: {advice}.",
            uuids_of(unused),
        )
