"""What a recording shows that someone should act on. Each finding rests on evidence, or is not made."""

from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.analysis.findings import health, host, idle, left_behind, memory, missed_work, sizing, time
from ci_gpu.analysis.findings.evidence import Evidence, Found
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.report.coverage import Basis
from ci_gpu.report.types import Finding


class Rule(NamedTuple):
    """One finding, whose code is the name of its function."""

    find: Callable[[Evidence], Found]
    rests_on: tuple[Basis, ...] = ()  # where too little of these is known, `check --fail-on` cannot tell
    argues_from_absence: bool = False  # and so is never made on less than the usual coverage


RULES = {
    rule.find.__name__: rule
    for rule in (
        Rule(health.hardware_fault, ("state",)),
        Rule(time.stall, ("utilization", "memory")),
        Rule(missed_work.outside_mask, ("mask",)),
        Rule(
            missed_work.gpu_tests_skipped,
            ("utilization", "memory", "whole_job", "test_outcomes"),
            argues_from_absence=True,
        ),
        Rule(memory.near_oom, ("memory", "total_memory")),
        Rule(host.host_near_oom, ("host",)),
        Rule(memory.dirty_start, ("memory_before",)),
        Rule(health.foreign_process, ("state", "owners")),
        Rule(health.throttled, ("state", "throttling")),
        Rule(host.cpu_throttled, ("host", "cpu_throttling")),
        Rule(health.node_maintenance, ("state",)),
        Rule(left_behind.memory_left_behind, ("memory_after",)),
        Rule(health.low_coverage),
        Rule(time.unused_device, ("utilization", "memory", "whole_job"), argues_from_absence=True),
        Rule(idle.mostly_idle, ("utilization",), argues_from_absence=True),
        Rule(host.input_bound, ("utilization", "host")),
        Rule(sizing.preallocated, ("memory", "total_memory")),
        Rule(sizing.fits_smaller, ("memory", "total_memory", "whole_job"), argues_from_absence=True),
    )
}


def find_all(evidence: Evidence) -> tuple[Finding, ...]:
    """At most one for each code."""
    findings = []
    has_missed_work = missed_work.has_missed_work(evidence.report)
    for code, level in FINDING_LEVELS.items():
        rule = RULES[code]
        if has_missed_work and level == "advice" and rule.argues_from_absence:
            continue  # the work that would have used the devices ran elsewhere, or not at all
        if found := list(rule.find(evidence)):
            uuids = dict.fromkeys(uuid for _, uuids in found for uuid in uuids)
            findings.append(Finding(code, " ".join(message for message, _ in found), level, tuple(uuids)))
    return tuple(findings)
