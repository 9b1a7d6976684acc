"""Finds the problems in a recording that someone should act on. Every finding requires evidence.

The entry point is `find_all`, and `advise_xdist` says how many workers fit. To add a finding, declare its
code in `model/findings.py`, write its rule in a module of this package, and list the rule in `RULES`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ci_gpu.analysis.evidence import Evidence, Statement
from ci_gpu.analysis.findings import (
    health,
    host,
    idle,
    left_behind,
    memory,
    missed_work,
    sizing,
    time_limit,
    unseen_tests,
    waste,
)
from ci_gpu.analysis.findings.xdist_advice import advise_xdist
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.report.coverage import DataKind
from ci_gpu.report.types import Finding

__all__ = ["RULES", "advise_xdist", "find_all"]

_MOST_TESTS = 100  # for each finding


class Rule(NamedTuple):
    """How one finding is made. The finding's code is the name of its function."""

    find: Callable[[Evidence], Iterable[Statement]]  # yields nothing unless the finding applies
    # The data that the rule needs; with too little of it, `check --fail-on` answers "cannot tell".
    rests_on: tuple[DataKind, ...] = ()
    # The rule infers from a lack of activity, so it always requires the usual coverage.
    argues_from_absence: bool = False


RULES = {
    rule.find.__name__: rule
    for rule in (
        Rule(health.hardware_fault, ("state",)),
        Rule(waste.stall, ("utilization", "memory", "stacks")),
        Rule(missed_work.outside_mask, ("mask",)),
        Rule(
            missed_work.gpu_tests_skipped,
            ("utilization", "memory", "whole_job", "test_outcomes"),
            argues_from_absence=True,
        ),
        Rule(unseen_tests.no_tests_seen, ("test_outcomes",)),
        Rule(memory.near_oom, ("memory", "total_memory")),
        Rule(host.host_near_oom, ("host", "host_memory")),
        Rule(time_limit.near_timeout, ("time_limit",)),
        Rule(memory.dirty_start, ("memory_before",)),
        Rule(health.foreign_process, ("state", "owners")),
        Rule(health.throttled, ("state", "throttling")),
        Rule(host.cpu_throttled, ("host", "cpu_throttling")),
        Rule(health.node_maintenance, ("state",)),
        Rule(left_behind.memory_left_behind, ("memory_after",)),
        Rule(health.low_coverage),
        Rule(waste.unused_device, ("utilization", "memory", "whole_job"), argues_from_absence=True),
        Rule(idle.mostly_idle, ("utilization",), argues_from_absence=True),
        Rule(host.input_bound, ("utilization", "host")),
        Rule(sizing.preallocated, ("memory", "total_memory")),
        Rule(sizing.fits_smaller, ("memory", "total_memory", "whole_job"), argues_from_absence=True),
    )
}


def find_all(evidence: Evidence) -> tuple[Finding, ...]:
    """Runs every rule, and returns the findings: at most one for each code, the most severe first."""
    findings = []
    has_missed_work = missed_work.has_missed_work(evidence)
    for code, level in FINDING_LEVELS.items():
        rule = RULES[code]
        advises_less = level == "advice" and rule.argues_from_absence
        if advises_less and has_missed_work:
            continue  # the work that would have used the devices ran elsewhere, or not at all
        statements = list(rule.find(evidence))
        if statements:
            message = " ".join(statement.message for statement in statements)
            uuids = dict.fromkeys(uuid for statement in statements for uuid in statement.uuids)
            ids = dict.fromkeys(test_id for statement in statements for test_id in statement.tests)
            tests = tuple(ids)[:_MOST_TESTS]
            findings.append(Finding(code, message, level, tuple(uuids), statements[0].when, tests))
    return tuple(findings)
