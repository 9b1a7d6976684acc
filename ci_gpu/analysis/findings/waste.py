"""Findings about device time that went to waste: a hang, and a device that was never used."""

from collections.abc import Iterator

from ci_gpu.analysis.evidence import Evidence, Statement, shows_use, uuids_of, was_read_enough
from ci_gpu.analysis.hangs.wording import describe_stall
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.coverage import ran_whole


def stall(evidence: Evidence) -> Iterator[Statement]:
    """The job showed no progress for a long time, and did not then succeed."""
    longest = evidence.report.stall
    if longest is None:
        return
    tests = evidence.tests_at(longest.when.middle_ns, longest.uuid)
    in_phase = "" if tests else evidence.during(longest.when.middle_ns)
    has_hook = bool(evidence.observed.python_processes)
    message = describe_stall(
        longest, tests, evidence.name(longest.uuid), f"stood still{in_phase}", has_hook=has_hook
    )
    yield Statement(message, [longest.uuid], longest.when, tests)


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
