"""The sentences and figures that the formats for people share. Plain text, with names in double quotes."""

from collections.abc import Iterable
from heapq import nlargest
from itertools import chain

from ci_gpu.model.meters import MetricStats
from ci_gpu.model.metrics import GAUGES, Metric
from ci_gpu.model.records import Fault
from ci_gpu.model.units import GIB, format_duration_ns, format_size
from ci_gpu.report.names import count, device_labels, listing, quoted, shorten, word
from ci_gpu.report.sections import packing as packing_wording
from ci_gpu.report.sections.changes import has_growth
from ci_gpu.report.types import (
    DeviceReport,
    Finding,
    FixtureReport,
    GapReport,
    PhaseReport,
    Report,
    TestReport,
)
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import idle_use_bytes

UNKNOWN = "unknown"
SIMULATED = "SIMULATED devices: no figure here comes from a real GPU."
STATUSES = {
    "unsupported_mig": "MIG is on and the job's slice is not known",
    "mig_memory_only": "this MIG slice gives memory only",
    "unavailable_mig_memory": "the MIG slice's memory could not be read",
    "lost": "the device was lost",
    "denied": "the driver denied access",
    "error": "the driver gave errors",
}
_SAID_BY_CAUSE = {
    "node_fault": "hardware_fault",
    "stall": "stall",
    "out_of_memory": "near_oom",
    "host_out_of_memory": "host_near_oom",
}
_SAID_BY_FINDING = {"dirty_start": "foreign_process", "mostly_idle": "unused_device"}


def size(size_bytes: float | None) -> str:
    return UNKNOWN if size_bytes is None else format_size(size_bytes)


def percent(value: float | None) -> str:
    """Only a true 0 reads as 0%."""
    return UNKNOWN if value is None else "<1%" if 0 < value <= 0.5 else f"{value:.0f}%"


def nothing_sampled(report: Report) -> str:
    """All that there is to say when the recording has no device."""
    reasons = report.warnings[-1:] or tuple(dict.fromkeys(gap.reason for gap in report.gaps))
    because = f" ({listing(list(map(quoted, reasons)))})" if reasons else ""
    return f"No GPU was sampled{' yet' if report.state == 'running' else ''}{because}."


def headline(report: Report) -> str:
    parts = []
    if report.utilization_mean is not None:
        loaded = [d for d in report.devices if d.utilization]
        counted = [stats.mean for d in loaded if (stats := d.gauges.get("sm_activity"))]
        sms = (
            f", {percent(sum(counted) / len(counted))} of SMs active"
            if counted and len(counted) == len(loaded)
            else ""
        )
        parts.append(f"on average {percent(report.utilization_mean)} utilization{sms}")
    if report.memory_peak_bytes is not None:
        parts.append(f"peak {size(report.memory_peak_bytes)}")
    if any(map(may_show_a_neighbour, report.devices)):
        parts.append("the job's own use is unknown")
    if report.exit_status:
        parts.append(f"exit {report.exit_status}")
    subject = f"{count(len(report.devices), 'GPU')} for {format_duration_ns(report.duration_ns)}"
    return f"{subject}: {', '.join(parts) or 'nothing could be read'}"


def verdict_title(report: Report) -> str:
    """The cause, and the code of any finding that the verdict stands for."""
    assert report.verdict
    codes = [finding.code for finding in report.findings if _is_in_verdict(finding, report)]
    others = [code for code in codes if code != report.verdict.cause]
    return report.verdict.cause + (f" ({', '.join(others)})" if others else "")


def findings(report: Report) -> list[Finding]:
    """What the verdict or another finding says already is not said again. That one gets its code as well."""
    shown = {finding.code: finding for finding in report.findings if not _is_in_verdict(finding, report)}
    for code, other_code in _SAID_BY_FINDING.items():
        if code == "mostly_idle" and report.host:  # it has a cause to tell
            continue
        if code in shown and (other := shown.get(other_code)) and set(shown[code].uuids) <= set(other.uuids):
            shown[other_code] = other._replace(code=f"{other.code}, {shown.pop(code).code}")
    return list(shown.values())


def _is_in_verdict(finding: Finding, report: Report) -> bool:
    verdict = report.verdict
    is_like = verdict and _SAID_BY_CAUSE.get(verdict.cause) == finding.code
    return bool(verdict and is_like and set(finding.uuids) <= set(verdict.uuids))


def has_problem(report: Report) -> bool:
    is_warned = any(finding.level != "advice" for finding in report.findings)
    is_warned = is_warned or bool(report.packing and report.packing.passed_only_alone)
    return bool(report.verdict or is_warned or has_growth(report.baseline) or not report.devices)


def peak_memory(device: DeviceReport) -> str:
    peak_bytes = device.memory_peak_bytes
    total_bytes = device.memory_total_bytes
    if peak_bytes is None or not total_bytes:
        return size(peak_bytes)
    return f"{size(peak_bytes)} of {size(total_bytes)} ({percent(100 * peak_bytes / total_bytes)})"


def times(device: DeviceReport) -> tuple[str, str, str]:
    """Busy, idle and unknown. Without any utilization, the first two are not 0."""
    busy, idle = (
        format_duration_ns(ns if device.utilization else None) for ns in (device.busy_ns, device.idle_ns)
    )
    return busy, idle, format_duration_ns(device.unknown_ns)


def sensors(device: DeviceReport) -> list[str]:
    """Those that the device gave."""
    parts = [_gauge(GAUGES[name], stats) for name, stats in device.gauges.items() if stats]
    if (energy_j := device.energy_j) is not None:
        parts.append(f"{energy_j / 3600:,.1f} Wh" if energy_j >= 3600 else f"{energy_j:.0f} J")
    throttled = device.throttled_ns_by_reason.items()
    return parts + [
        f"throttled {format_duration_ns(time_ns)} ({word(reason)})" for reason, time_ns in throttled
    ]


def _gauge(metric: Metric, stats: MetricStats) -> str:
    which, value = ("max", stats.max) if metric.downsample == "max" else ("mean", stats.mean)
    if metric.unit == "B/s":
        return f"{which} {metric.label} {size(value)}/s"
    # The unit alone says which it is, for the first metric that has it.
    is_plain = metric.unit != "%" and metric is next(
        each for each in GAUGES.values() if each.unit == metric.unit
    )
    figure = percent(value) if metric.unit == "%" else f"{value:.0f} {metric.unit}"
    return f"{which} {figure}" if is_plain else f"{which} {metric.label} {figure}"


def statuses(device: DeviceReport) -> list[str]:
    return [STATUSES.get(status) or word(status) for status in device.statuses]


def caveats(report: Report) -> list[str]:
    """What a reader must know before trusting the figures, the label of a simulation apart."""
    lines = []
    unfinished: dict[str, list[str]] = {}
    for test in reversed([t for t in report.tests if not t.finished] if report.unfinished_tests else []):
        goes_on = report.state == "running" and not test.died and test.end_ns == report.duration_ns
        state = "Running now" if goes_on else "Still running when the job or its process ended"
        unfinished.setdefault(state, []).append(quoted(test.id))
    lines += [f"{state}: {listing(ids, most=8)}." for state, ids in unfinished.items()]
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


def _about_owners(report: Report) -> list[str]:
    """Which devices were left out, and which may not be the job's."""
    lines = []
    if left_out := report.left_out_devices:
        names = listing([f"GPU {device.index}" for device in left_out], most=8)
        verb = "was" if len(left_out) == 1 else "were"
        lines.append(f"{names} {verb} left out of this report, being used only by a neighbour.")
    if faulty := [f"GPU {device.index}" for device in left_out if device.hardware_faults]:
        lines.append(f"A hardware fault on {listing(faulty)} is not this job's: tell the node's owner.")
    labels = device_labels(report)
    if unknown := [labels[device.uuid] for device in report.devices if device.owner_is_unknown]:
        lines.append(
            f"The host may have a neighbour, and the owner of {listing(unknown, most=8)} is unknown, so "
            "nothing is concluded from that use. Name the job's devices with a mask or --devices."
        )
    if not lines and report.narrowed_by is None and not _has_host_to_itself(report):
        lines.append(f"Nothing narrowed the host's devices. {_why_devices_count(report)}")
    return lines


def _why_devices_count(report: Report) -> str:
    """What the findings and the verdict have taken for granted."""
    labels = device_labels(report)
    if shared := [labels[device.uuid] for device in report.devices if device.foreign_processes]:
        counts, its = ("counts", "its") if len(shared) == 1 else ("count", "their")
        return f"{listing(shared)} {counts} as this job's, and {its} figures include a neighbour's use."
    if len(report.devices) == 1:
        return "The only one counts as this job's, with memory that a neighbour may have taken earlier."
    return "With no sign of a neighbour, all are taken to be this job's."


def notes(report: Report) -> list[str]:
    """What is true, and calls for no care."""
    is_alone = report.narrowed_by is None and _has_host_to_itself(report)
    packing = packing_wording.lines(report.packing) if report.packing else []
    return (
        packing + ["Nothing narrowed the host's devices: its only GPU is taken to be this job's."] * is_alone
    )


def _has_host_to_itself(report: Report) -> bool:
    if len(report.devices) != 1 or report.left_out_devices:
        return False
    [device] = report.devices
    was_taken = device.before_job and device.before_job.used_bytes > idle_use_bytes(device)
    return not (device.foreign_processes or was_taken)


def export_state(report: Report) -> str:
    sent, unsent, rejected_spans, last_error, _, metrics_unsent = report.delivery
    if not (sent or unsent or last_error):
        exporting = any(run.exporting for run in report.runs)
        return "nothing was sent" + ("." if exporting else ", as no endpoint is set.")
    state = f"{count(sent, 'batch', 'batches')} sent"
    state += f", {unsent:,} unsent" if unsent else ""
    state += (
        f", the metrics of {metrics_unsent:,} unsent" if metrics_unsent and metrics_unsent != unsent else ""
    )
    state += f" ({quoted(last_error)})" if last_error else ""
    state += f", {count(rejected_spans, 'span')} rejected by the receiver" if rejected_spans else ""
    return state + (
        "; 'ci-gpu flush' sends the rest." if report.delivery.is_owing and report.state != "running" else "."
    )


def describe_gap(gap: GapReport, labels: dict[str, str]) -> str:
    devices = listing([labels.get(uuid) or quoted(uuid) for uuid in gap.uuids])
    scope = f", {devices}" if devices else ""
    when = format_duration_ns(gap.start_ns)
    return f"{format_duration_ns(gap.duration_ns)} at {when} ({gap.reason}{scope})"


def describe_fault(fault: Fault, labels: dict[str, str]) -> str:
    device = labels.get(fault.uuid) or quoted(fault.uuid)
    unknown_blame = "from before the job" if fault.preexisting else "cause unknown"
    blame = unknown_blame if fault.blame == "unknown" else fault.blame
    return f"{device} at {format_duration_ns(fault.time_ns)} ({blame}): {quoted(fault.message)}"


def heaviest_tests(report: Report, most: int) -> list[TestReport]:
    """By own memory, and by need where a test has none."""
    measured = (test for test in report.tests if _weight_bytes(test) is not None)
    return nlargest(most, measured, key=lambda test: (_weight_bytes(test), test.memory_need_bytes or 0))


def _weight_bytes(test: TestReport) -> int | None:
    if test.memory_own_bytes is not None:
        return test.memory_own_bytes
    if test.memory_need_bytes is None and test.memory_peak_bytes is not None:
        return 0  # its peak may be the cache of other tests
    return test.memory_need_bytes


def has_own_memory(tests: Iterable[TestReport]) -> bool:
    """Whether a table of these tests needs a column for it."""
    return any(test.memory_own_bytes is not None for test in tests)


def most_kept(report: Report) -> str | None:
    """A sentence on the test or fixture that left the most memory live, which own memory leaves out."""
    keepers: Iterable[FixtureReport | TestReport] = chain(report.fixtures, report.tests)
    keeper = max(keepers, key=lambda each: each.memory_kept_bytes or 0, default=None)
    if keeper is None or (keeper.memory_kept_bytes or 0) < GIB:
        return None
    name = quoted(shorten(keeper.id))
    return f"Own memory leaves out what stays live. {name} kept the most: {size(keeper.memory_kept_bytes)}."


def need_basis(test: TestReport) -> str:
    return word(test.memory_need_basis or "").replace("_", " ")


def longest_phases(report: Report, most: int) -> list[PhaseReport]:
    """In the order in which they ran."""
    longest = nlargest(most, report.phases, key=lambda phase: phase.duration_ns or 0)
    return sorted(longest, key=lambda phase: phase.start_ns)


def phase_row(phase: PhaseReport) -> tuple[str, str, str, str]:
    """Its name, time, mean utilization and peak memory."""
    return (
        phase.name,
        format_duration_ns(phase.duration_ns),
        percent(phase.utilization_mean),
        size(phase.memory_peak_bytes),
    )


def longest_gaps(report: Report, most: int) -> list[GapReport]:
    """In the order in which they came."""
    return sorted(nlargest(most, report.gaps, key=lambda gap: gap.duration_ns))


def outcome(test: TestReport) -> str:
    return word(test.outcome or "", 10) or (UNKNOWN if test.finished else "unfinished")


def shown_of(shown: int, total: int, which: str = "first") -> str:
    """For a heading, such as ` (the 5 longest of 12)`."""
    some = f"first {shown:,}" if which == "first" else f"{shown} {which}"
    return f" (the {some} of {total:,})" if shown < total else ""
