"""The section of caveats: what to know before trusting the figures."""

from collections.abc import Iterator

from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.blocks import Room, Section, Subject, Text
from ci_gpu.report.names import device_labels
from ci_gpu.report.types import Report, Stretch, TestReport
from ci_gpu.settings.thresholds import idle_use_bytes

_MOST_NAMED = 8
_LATE_START_NS = 2 * NS_PER_S  # a first sample within this time is not reported as late
_FIRST_GAP_WITHIN_NS = NS_PER_S // 2  # a gap that begins later has a sample before it


def section(report: Report, _room: Room) -> Section | None:
    """The caveats. Without devices or tests, the headline says all that there is to say."""
    if not report.devices and not report.tests:
        return None
    caveats = [*_about_late_start(report), *_about_unfinished_tests(report)]
    caveats += map(Text, _about_recording(report))
    if report.devices:
        caveats += map(Text, _about_owners(report))
    if not caveats:
        return None
    return Section("", [caveat._replace(tone="warning") for caveat in caveats], "lead")


def _about_recording(report: Report) -> Iterator[str]:
    if report.state == "running":
        yield "The recording is still running."
    if report.has_killed_run:
        yield "The sampler was killed, so what came after its last record is unknown."
    if len(report.runs) > 1:
        yield f"These are {len(report.runs)} runs; time between them is left out."
    if report.damaged_lines:
        yield f"Skipped {count(report.damaged_lines, 'damaged line')} of the recording."
    if report.is_cut_at_limit:
        yield "Only the first 1 GiB of the recording was read."


def _about_late_start(report: Report) -> Iterator[Text]:
    """Says for how long the first sample was late, and which tests ran meanwhile."""
    end_ns = _FIRST_GAP_WITHIN_NS
    reasons: dict[str, None] = {}
    for gap in sorted(report.gaps):
        if gap.uuids or gap.reason in ("paused", "suspended"):
            continue
        if gap.start_ns <= end_ns:
            end_ns = max(end_ns, gap.end_ns)
            reasons[gap.reason] = None
    if end_ns <= _LATE_START_NS:
        return
    is_whole_job = end_ns + _LATE_START_NS >= report.duration_ns
    extent = "in all" if is_whole_job else "for the first"
    sentence = (
        f"No sample came {extent} {format_duration_ns(end_ns)} ({', '.join(reasons)}): "
        "the driver hung or was slow to open, or the job's container was not there."
    )
    ids = list(dict.fromkeys(test.id for test in report.tests if test.start_ns < end_ns))
    ids.reverse()
    if ids:
        sentence += f" Running meanwhile: {listing(list(map(quoted, ids)))}."
    yield Text(sentence, Subject(when=Stretch(0, end_ns), tests=ids[:_MOST_NAMED]))


def _about_unfinished_tests(report: Report) -> Iterator[Text]:
    """Names the tests that have not ended, the latest first."""
    if not report.unfinished_tests:
        return  # avoids scanning the tests, of which there may be a million
    unfinished = [test for test in report.tests if not test.finished]
    ids_by_state: dict[str, list[str]] = {}
    for test in reversed(unfinished):
        is_running = _is_running_now(test, report)
        state = "Running now" if is_running else "Still running when the job or its process ended"
        ids_by_state.setdefault(state, []).append(test.id)
    for state, ids_with_repeats in ids_by_state.items():
        ids = list(dict.fromkeys(ids_with_repeats))  # a test on several ranks is named once
        names = listing(list(map(quoted, ids)), _MOST_NAMED)
        yield Text(f"{state}: {names}.", Subject(tests=ids[:_MOST_NAMED]))


def _is_running_now(test: TestReport, report: Report) -> bool:
    if test.died or report.state != "running":
        return False
    return test.end_ns == report.duration_ns


def _about_owners(report: Report) -> list[str]:
    """Says which devices were left out, and which may not be the job's."""
    lines = _about_left_out_devices(report)
    labels = device_labels(report)
    unknown = [labels[device.uuid] for device in report.devices if device.owner_is_unknown]
    if unknown:
        lines.append(
            f"The host may have a neighbour, and the owner of {listing(unknown, _MOST_NAMED)} is unknown, so "
            "nothing is concluded from that use. Name the job's devices with --devices."
        )
    if lines:
        return lines
    if report.narrowed_by is None and not _has_host_to_itself(report):
        return [f"No GPUs were assigned to this job. {_ownership_assumption(report)}"]
    return []


def _about_left_out_devices(report: Report) -> list[str]:
    left_out = report.left_out_devices
    if not left_out:
        return []
    names = listing([f"GPU {device.index}" for device in left_out], _MOST_NAMED)
    verb = "was" if len(left_out) == 1 else "were"
    lines = [f"{names} {verb} left out of this report, being used only by a neighbour."]
    faulty = [f"GPU {device.index}" for device in left_out if device.hardware_faults]
    if faulty:
        lines.append(f"A hardware fault on {listing(faulty)} is not this job's: tell the node's owner.")
    return lines


def _ownership_assumption(report: Report) -> str:
    """Explains which devices are assumed to be the job's when no mask selected any."""
    labels = device_labels(report)
    shared = [labels[device.uuid] for device in report.devices if device.foreign_processes]
    if len(shared) == 1:
        return f"{shared[0]} counts as this job's, and its figures include a neighbour's use."
    if shared:
        return f"{listing(shared)} count as this job's, and their figures include a neighbour's use."
    if len(report.devices) == 1:
        return "The only one counts as this job's, with memory that a neighbour may have taken earlier."
    return "All of the host's count as its own."


def _has_host_to_itself(report: Report) -> bool:
    """Whether the host has one device, and nobody else was seen to use it."""
    if len(report.devices) != 1 or report.left_out_devices:
        return False
    [device] = report.devices
    if device.foreign_processes:
        return False
    return device.before_job is None or device.before_job.used_bytes <= idle_use_bytes(device)
