"""What a recording shows that someone should act on. Each finding rests on evidence, or is not made."""

from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.analysis.coverage import Basis
from ci_gpu.analysis.findings import health, host, idle, left_behind, memory, missed_work, sizing, time
from ci_gpu.analysis.findings.evidence import Evidence, Found
from ci_gpu.analysis.report import Finding, Level


class Rule(NamedTuple):
    """One finding, whose code is the name of its function."""

    find: Callable[[Evidence], Found]
    level: Level
    rests_on: tuple[Basis, ...] = ()  # where too little of these is known, `check --fail-on` cannot tell
    argues_from_absence: bool = False  # and so is never made on less than the usual coverage


RULES = {
    rule.find.__name__: rule
    for rule in (  # the gravest first
        Rule(health.hardware_fault, "error", ("state",)),
        Rule(time.stall, "warning", ("utilization", "memory")),
        Rule(missed_work.outside_mask, "warning", ("mask",)),
        Rule(
            missed_work.gpu_tests_skipped,
            "warning",
            ("utilization", "memory", "whole_job", "test_outcomes"),
            argues_from_absence=True,
        ),
        Rule(memory.near_oom, "warning", ("memory", "total_memory")),
        Rule(host.host_near_oom, "warning", ("host",)),
        Rule(memory.dirty_start, "warning", ("memory_before",)),
        Rule(health.foreign_process, "warning", ("state", "owners")),
        Rule(health.throttled, "warning", ("state", "throttling")),
        Rule(host.cpu_throttled, "warning", ("host", "cpu_throttling")),
        Rule(health.node_maintenance, "warning", ("state",)),
        Rule(left_behind.memory_left_behind, "warning", ("memory_after",)),
        Rule(health.low_coverage, "warning"),
        Rule(time.unused_device, "advice", ("utilization", "memory", "whole_job"), argues_from_absence=True),
        Rule(idle.mostly_idle, "advice", ("utilization",), argues_from_absence=True),
        Rule(host.input_bound, "advice", ("utilization", "host")),
        Rule(sizing.preallocated, "advice", ("memory", "total_memory")),
        Rule(
            sizing.fits_smaller, "advice", ("memory", "total_memory", "whole_job"), argues_from_absence=True
        ),
    )
}


def find_all(evidence: Evidence) -> tuple[Finding, ...]:
    """At most one for each code."""
    findings = []
    has_missed_work = missed_work.has_missed_work(evidence.report)
    for code, rule in RULES.items():
        if has_missed_work and rule.level == "advice" and rule.argues_from_absence:
            continue  # the work that would have used the devices ran elsewhere, or not at all
        if found := list(rule.find(evidence)):
            uuids = dict.fromkeys(uuid for _, uuids in found for uuid in uuids)
            findings.append(
                Finding(code, " ".join(message for message, _ in found), rule.level, tuple(uuids))
            )
    return tuple(findings)
