"""The list of a report's sections, which the terminal, Markdown and HTML all draw."""

from collections.abc import Callable

from ci_gpu.report.blocks import Room, Section
from ci_gpu.report.sections import (
    caveats,
    changes,
    delivery,
    devices,
    events,
    findings,
    headline,
    host,
    idle,
    leftovers,
    packing,
    phases,
    stacks,
    start_ups,
    tests,
    verdict,
)
from ci_gpu.report.types import Report

# By name, in the order in which they are shown. A function returns None if it has nothing to say.
SECTIONS: dict[str, Callable[[Report, Room], Section | None]] = {
    "verdict": verdict.section,
    "waits": stacks.short_section,
    "headline": headline.section,
    "simulated": headline.simulated_section,
    "alerts": caveats.section,
    "findings": findings.section,
    "faults": events.faults_section,
    "leftovers": leftovers.section,
    "changes": changes.section,
    "packing": packing.section,
    "timelines": devices.timelines_section,
    "long idle periods": idle.long_periods_section,
    "tests": tests.section,
    "workers": tests.workers_section,
    "start-ups": start_ups.section,
    "idle": idle.section,
    "phases": phases.section,
    "host": host.section,
    "devices": devices.figures_section,
    "stacks": stacks.section,
    "gaps": events.gaps_section,
    "details": events.warnings_section,
    "export": delivery.section,
}


def sections_of(report: Report, room: Room) -> list[Section]:
    """Builds the sections that have something to say about this report."""
    sections = []
    for name, build in SECTIONS.items():
        if section := build(report, room):
            sections.append(section._replace(name=name))
    return sections


def summary_sections(report: Report, room: Room) -> list[Section]:
    """The sections of a summary. A job without devices gets only those that are always shown."""
    sections = sections_of(report, room)
    if report.devices:
        return sections
    return [section for section in sections if section.weight in ("lead", "essential")]
