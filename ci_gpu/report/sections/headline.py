"""Summarizes the whole job: its headline, and whether anything is wrong."""

from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.blocks import Room, Section, Text
from ci_gpu.report.sections.amounts import percent, size
from ci_gpu.report.sections.changes import has_growth
from ci_gpu.report.types import Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour

SIMULATED = "SIMULATED devices: no figure here comes from a real GPU."


def section(report: Report, _room: Room) -> Section:
    """The headline, which every report has."""
    return Section(headline(report) if report.devices else nothing_sampled(report), [], "lead")


def simulated_section(report: Report, _room: Room) -> Section | None:
    """The label of a report whose devices are simulated."""
    if not report.simulated:
        return None
    return Section("", [Text(SIMULATED, tone="warning")], "lead")


def headline(report: Report) -> str:
    """The report's first line, as "1 GPU for 36.0s: on average 62% utilization, peak 70.0 GiB"."""
    parts = []
    if report.utilization_mean is not None:
        parts.append(f"on average {percent(report.utilization_mean)} utilization")
        sm_activity = _mean_sm_activity(report)
        if sm_activity is not None:
            parts.append(f"{percent(sm_activity)} of multiprocessors active")
    if report.memory_peak_bytes is not None:
        parts.append(f"peak {size(report.memory_peak_bytes)}")
    if any(map(may_show_a_neighbour, report.devices)):
        parts.append("the job's own use is unknown")
    if report.exit_status:
        parts.append(f"exit {report.exit_status}")
    subject = f"{count(len(report.devices), 'GPU')} for {format_duration_ns(report.duration_ns)}"
    figures = ", ".join(parts) if parts else "nothing could be read"
    return f"{subject}: {figures}"


def nothing_sampled(report: Report) -> str:
    """The sentence that replaces the headline when the recording has no device."""
    if report.warnings:
        reasons = [report.warnings[-1]]
    else:
        reasons = list(dict.fromkeys(gap.reason for gap in report.gaps))
    yet = " yet" if report.state == "running" else ""
    because = f" ({listing(list(map(quoted, reasons)))})" if reasons else ""
    return f"No GPU was sampled{yet}{because}."


def has_problem(report: Report) -> bool:
    """Whether the report has anything that the job's owner should look at."""
    if report.verdict or not report.devices:
        return True
    if any(finding.level != "advice" for finding in report.findings):
        return True
    if report.packing and report.packing.passed_only_alone:
        return True
    return has_growth(report.baseline)


def _mean_sm_activity(report: Report) -> float | None:
    """The mean SM activity of the devices with known utilization, or None if any of them lacks it."""
    means = []
    for device in report.devices:
        if not device.utilization:
            continue
        stats = device.gauges.get("sm_activity")
        if not stats:
            return None
        means.append(stats.mean)
    return sum(means) / len(means) if means else None
