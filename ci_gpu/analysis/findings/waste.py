"""Findings about device time that went to waste: a hang, and a device that was never used."""

from collections.abc import Iterator

from ci_gpu.analysis.evidence import Evidence, Statement, shows_use, uuids_of, was_read_enough
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.coverage import ran_whole


def stall(evidence: Evidence) -> Iterator[Statement]:
    """The job held memory for a long time in which nothing changed."""
    longest = evidence.report.stall
    if longest is None:
        return
    during = evidence.during(longest.when.middle_ns, longest.uuid)
    message = (
        f"Nothing changed for {format_duration_ns(longest.duration_ns)}{during} "
        f"while {evidence.name(longest.uuid)} held {format_size(longest.memory_used_bytes)} at "
        f"{longest.utilization:.0f}% utilization, which looks like a hang: dump the stacks with --on-stall."
    )
    yield Statement(message, [longest.uuid], longest.when)


def unused_device(evidence: Evidence) -> Iterator[Statement]:
    """A job that ran to its end neither worked on a device nor took any of its memory."""
    unused = [device for device in filter(was_read_enough, evidence.devices) if not shows_use(device)]
    if not unused or not ran_whole(evidence.report):
        return
    advice = "ask for fewer devices" if len(unused) < len(evidence.devices) else "run it without a device"
    if evidence.report.narrowed_by is None:
        advice += ", if all of the host's are this job's"
    uuids = uuids_of(unused)
    idle_ns = max(device.idle_ns for device in unused)
    message = (
        f"{evidence.name(*uuids)} did no work and took no memory for the job in "
        f"{format_duration_ns(idle_ns)} of samples: {advice}."
    )
    yield Statement(message, uuids)
