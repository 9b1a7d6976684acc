"""The caveats and notes shown beside the figures. Caveats affect how far the figures can be trusted."""

from ci_gpu.model.devices import Process
from ci_gpu.report.names import count, describe_process, device_labels, listing, quoted
from ci_gpu.report.sections import packing as packing_wording
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import idle_use_bytes

_MOST_NAMED = 8


def caveats(report: Report) -> list[str]:
    """The warnings to read before trusting the figures. Simulated runs are labelled separately."""
    lines = _about_unfinished_tests(report)
    if report.state == "running":
        lines.append("The recording is still running.")
    if report.has_killed_run:
        lines.append("The sampler was killed, so what came after its last record is unknown.")
    if len(report.runs) > 1:
        lines.append(f"These are {len(report.runs)} runs; time between them is left out.")
    lines += _about_owners(report)
    if report.damaged_lines:
        lines.append(f"Skipped {count(report.damaged_lines, 'damaged line')} of the recording.")
    if report.is_cut_at_limit:
        lines.append("Only the first 1 GiB of the recording was read.")
    return lines


def notes(report: Report) -> list[str]:
    """The informational sentences, which do not affect how far the figures can be trusted."""
    lines = packing_wording.lines(report.packing) if report.packing else []
    lines += _about_leftovers(report)
    if report.narrowed_by is None and _has_host_to_itself(report):
        lines.append("Nothing narrowed the host's devices: its only GPU is taken to be this job's.")
    return lines


def _about_leftovers(report: Report) -> list[str]:
    """Names the processes that --kill-leftovers ended."""
    names = [
        describe_process(Process(leftover.pid, leftover.memory_bytes, leftover.name))
        for run in report.runs
        for leftover in run.ended_leftovers
    ]
    if not names:
        return []
    return [f"ci-gpu ended what the job had left running on its devices: {listing(names, _MOST_NAMED)}."]


def _about_unfinished_tests(report: Report) -> list[str]:
    """Names the tests that have not ended, the latest first."""
    if not report.unfinished_tests:
        return []  # avoids scanning the tests, of which there may be a million
    unfinished = [test for test in report.tests if not test.finished]
    names_by_state: dict[str, list[str]] = {}
    for test in reversed(unfinished):
        is_running = _is_running_now(test, report)
        state = "Running now" if is_running else "Still running when the job or its process ended"
        names_by_state.setdefault(state, []).append(quoted(test.id))
    return [f"{state}: {listing(names, _MOST_NAMED)}." for state, names in names_by_state.items()]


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
            "nothing is concluded from that use. Name the job's devices with a mask or --devices."
        )
    if lines:
        return lines
    if report.narrowed_by is None and not _has_host_to_itself(report):
        return [f"Nothing narrowed the host's devices. {_ownership_assumption(report)}"]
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
    return "With no sign of a neighbour, all are taken to be this job's."


def _has_host_to_itself(report: Report) -> bool:
    """Whether the host has one device, and nobody else was seen to use it."""
    if len(report.devices) != 1 or report.left_out_devices:
        return False
    [device] = report.devices
    if device.foreign_processes:
        return False
    return device.before_job is None or device.before_job.used_bytes <= idle_use_bytes(device)
