"""Holds a report to a budget."""

from collections.abc import Iterator

from ci_gpu.analysis.findings import RULES
from ci_gpu.analysis.findings.evidence import Evidence
from ci_gpu.baseline.skipped import SIZING_ADVICE, SKIPPED
from ci_gpu.baseline.summary import Against, with_skipped_tests
from ci_gpu.gates.answer import Objection, no, sizes_apart, unknown
from ci_gpu.gates.budget import Budget
from ci_gpu.gates.growth import growth_objections
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.coverage import Basis, shortfalls
from ci_gpu.report.names import device_labels, quoted, word
from ci_gpu.report.types import Report
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE

WITHIN_BUDGET = "within budget"
NEEDS_A_BASELINE = "a limit on growth needs a baseline"
_FINDINGS_OF_FAULTS = ("hardware_fault", "node_maintenance")


def check(report: Report, budget: Budget, against: Against | None = None) -> list[Objection]:
    """What stands in the way of a yes. Without `against`, nothing is held to a baseline."""
    if against:
        report = with_skipped_tests(report, against, ignore=())
    objections = [*_breaches(report, budget), *_unknowns(report, budget)]
    if against:
        objections += _against_baseline(report, budget, against)
    return objections


def _against_baseline(report: Report, budget: Budget, against: Against) -> Iterator[Objection]:
    comparison = against.comparison
    if comparison:
        yield from growth_objections(comparison, budget.growth_limits)
    elif budget.growth_limits:
        yield unknown(against.problem or "")
    if SKIPPED in budget.fail_on:
        problems = comparison.mismatches if comparison else [against.problem]
        yield from (unknown(f"{SKIPPED}: {problem}") for problem in problems)
    if comparison and comparison.skipped_gpu_tests:
        withdrawn = [code for code in budget.fail_on if code in SIZING_ADVICE]
        yield from (unknown(f"{code}: tests that use the GPU were skipped") for code in withdrawn)


def _unseen_faults(report: Report, code: str) -> Iterator[Objection]:
    labels = device_labels(report)
    for device in report.devices:
        if not device.inventory.get("reports_faults"):
            message = f"{code}: the source of {labels[device.uuid]}, {word(device.source)}, cannot see faults"
            yield unknown(message, device.uuid)


def _breaches(report: Report, budget: Budget) -> Iterator[Objection]:
    evidence = Evidence(report, Settings())
    if budget.max_memory_bytes is not None:
        yield from _fuller_devices(evidence, budget.max_memory_bytes)
    if budget.max_test_memory_bytes is not None:
        yield from _heavier_tests(evidence, budget.max_test_memory_bytes)
    if budget.min_utilization is not None:
        yield from _idler_devices(evidence, budget.min_utilization)
    for finding in (*report.findings, *report.ignored_findings):
        if finding.code in budget.fail_on:
            yield no(f"{finding.code}: {finding.message.removesuffix('.')}", next(iter(finding.uuids), None))


def _fuller_devices(evidence: Evidence, limit_bytes: int) -> Iterator[Objection]:
    for d in sorted(evidence.devices, key=lambda d: -(d.memory_peak_bytes or 0)):
        if d.memory_peak_bytes is not None and d.memory_peak_bytes > limit_bytes:
            peak, limit = sizes_apart(d.memory_peak_bytes, limit_bytes)
            uuid = d.uuid
            when = evidence.during(d.memory_peak_time_ns or 0, uuid, using_memory=True)
            yield no(f"{evidence.name(uuid)} reached {peak}{when}, over the limit of {limit}", uuid)


def _heavier_tests(evidence: Evidence, limit_bytes: int) -> Iterator[Objection]:
    over = [test for test in evidence.report.tests if (test.memory_need_bytes or 0) > limit_bytes]
    for test in sorted(over, key=lambda test: -(test.memory_need_bytes or 0)):
        need, limit = sizes_apart(test.memory_need_bytes or 0, limit_bytes)
        uuid = test.fullest_uuid
        where = f" on {evidence.name(uuid)}" if uuid else ""
        if test.memory_basis == "device" and test.memory_need_basis == "sampled":
            where += " (with the memory there that no process explains)"
        needs = "needs at least" if test.memory_need_basis == "lower_bound" else "needs"
        yield no(f"test {quoted(test.id)} {needs} {need}{where}, over the limit of {limit}", uuid)
    for test in evidence.report.tests:
        if test.most_need_bytes and test.most_need_bytes > limit_bytes:
            most, limit = sizes_apart(test.most_need_bytes, limit_bytes)
            yield unknown(
                f"test {quoted(test.id)} may need up to {most}, and the limit is {limit}: an earlier peak "
                "hides its own, since peaks are not reset under --no-torch-peak or for JAX",
                test.uuid,
            )


def _idler_devices(evidence: Evidence, least: float) -> Iterator[Objection]:
    for d in evidence.devices:
        # Rounded as in the report, so that the error of a sum of floats is no breach.
        if d.utilization and (mean := round(d.utilization.mean, 3)) < least:
            measured = f"{mean:g}% utilization in {format_duration_ns(d.utilization_known_ns)} of samples"
            yield no(f"{evidence.name(d.uuid)} averaged {measured}, under {least:g}%", d.uuid)


def _unknowns(report: Report, budget: Budget) -> Iterator[Objection]:
    if not report.devices:
        because = f" ({report.warnings[-1]})" if report.warnings else ""
        yield unknown(f"no GPU was sampled{because}" if report.runs else "the recording is empty")
        return
    if budget.min_coverage:  # how much is missing cannot be worked out in these cases
        if report.has_killed_run:
            yield unknown("the sampler was killed, so the rest of the job is unknown")
        if report.is_cut_at_limit:
            yield unknown("only the first 1 GiB of the recording was read")
        if not all(run.has_devices for run in report.runs):
            yield unknown("one of the recording's runs sampled no GPU")
    bases: list[Basis] = [] if budget.max_memory_bytes is None else ["memory"]
    bases += [] if budget.max_test_memory_bytes is None else ["memory", "tests"]
    bases += [] if budget.min_utilization is None else ["utilization"]
    yield from (unknown(*shortfall) for shortfall in shortfalls(report, bases, budget.min_coverage))
    for code in budget.fail_on:
        least_share = max(budget.min_coverage, MIN_KNOWN_SHARE * RULES[code].argues_from_absence)
        for message, uuid in shortfalls(report, RULES[code].rests_on, least_share):
            yield unknown(f"{code}: {message}", uuid)
        if code in _FINDINGS_OF_FAULTS:
            yield from _unseen_faults(report, code)
