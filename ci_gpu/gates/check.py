"""Checks a report against a budget."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.findings import RULES
from ci_gpu.baseline.skipped import SIZING_ADVICE, SKIPPED
from ci_gpu.baseline.summary import BaselineComparison, with_skipped_tests
from ci_gpu.gates.answer import Objection, no, sizes_apart, unknown
from ci_gpu.gates.budget import Budget
from ci_gpu.gates.growth import growth_objections
from ci_gpu.model.phrasing import quoted, word
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.coverage import DataKind, shortfalls
from ci_gpu.report.names import device_labels
from ci_gpu.report.ranks import on_rank
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE

WITHIN_BUDGET = "within budget"
NEEDS_A_BASELINE = "a limit on growth needs a baseline"
_FINDINGS_OF_FAULTS = ("hardware_fault", "node_maintenance")
_PEAK_IS_HIDDEN = "an earlier peak hides its own, since peaks are not reset under --no-torch-peak or for JAX"
_CONTEXT_IS_UNREAD = "no reading of the driver showed the size of its CUDA context"
_Item = TypeVar("_Item")


def check(report: Report, budget: Budget, against: BaselineComparison | None = None) -> list[Objection]:
    """Returns each reason why the report exceeds the budget, or cannot be shown to meet it.

    `against` is the report's comparison with its baseline. Without it, growth is not checked.
    """
    if against:
        report = with_skipped_tests(report, against, ignore=())
    objections = [*_breaches(report, budget), *_unknowns(report, budget)]
    if against:
        objections += _against_baseline(budget, against)
    return objections


def _against_baseline(budget: Budget, against: BaselineComparison) -> Iterator[Objection]:
    """Yields the objections that depend on the baseline: growth, and skipped GPU tests."""
    comparison = against.comparison
    if comparison is None:
        if budget.growth_limits:
            yield unknown(str(against.problem))
        if SKIPPED in budget.fail_on:
            yield unknown(f"{SKIPPED}: {against.problem}")
        return
    yield from growth_objections(comparison, budget.growth_limits)
    if SKIPPED in budget.fail_on:
        yield from (unknown(f"{SKIPPED}: {mismatch}") for mismatch in comparison.mismatches)
    if comparison.skipped_gpu_tests:
        withdrawn = [code for code in budget.fail_on if code in SIZING_ADVICE]
        yield from (unknown(f"{code}: tests that use the GPU were skipped") for code in withdrawn)


def _undetectable_faults(report: Report, code: str) -> Iterator[Objection]:
    """Yields an unknown for each device whose source cannot detect faults."""
    labels = device_labels(report)
    for device in report.devices:
        if not device.inventory.get("reports_faults"):
            message = f"{code}: the source of {labels[device.uuid]}, {word(device.source)}, cannot see faults"
            yield unknown(message, device.uuid)


def _breaches(report: Report, budget: Budget) -> Iterator[Objection]:
    """Yields an objection for each limit that the report's figures and findings exceed."""
    evidence = Evidence(report, Settings())
    if budget.max_memory_bytes is not None:
        yield from _devices_over_memory_limit(evidence, budget.max_memory_bytes)
    if budget.max_test_memory_bytes is not None:
        yield from _tests_over_memory_limit(evidence, budget.max_test_memory_bytes)
        yield from _tests_possibly_over_memory_limit(report, budget.max_test_memory_bytes)
    if budget.min_utilization is not None:
        yield from _underutilized_devices(evidence, budget.min_utilization)
    for finding in (*report.findings, *report.ignored_findings):
        if finding.code in budget.fail_on:
            yield no(f"{finding.code}: {finding.message.removesuffix('.')}", next(iter(finding.uuids), None))


def _devices_over_memory_limit(evidence: Evidence, limit_bytes: int) -> Iterator[Objection]:
    peaks = [(device.memory_peak_bytes, device) for device in evidence.devices]
    for peak_bytes, device in _over_limit(peaks, limit_bytes):
        peak, limit = sizes_apart(peak_bytes, limit_bytes)
        when = ""
        if device.memory_peak_time_ns is not None:
            when = evidence.during(device.memory_peak_time_ns, device.uuid, using_memory=True)
        yield no(f"{evidence.name(device.uuid)} reached {peak}{when}, over the limit of {limit}", device.uuid)


def _tests_over_memory_limit(evidence: Evidence, limit_bytes: int) -> Iterator[Objection]:
    needs = ((test.memory_need_bytes, test) for test in evidence.report.tests)
    named_ids = set()
    for need_bytes, test in _over_limit(needs, limit_bytes):
        if test.rank is not None and test.id in named_ids:
            continue  # its heaviest rank speaks for the test
        named_ids.add(test.id)
        need, limit = sizes_apart(need_bytes, limit_bytes)
        uuid = test.fullest_uuid
        where = f" on {evidence.name(uuid)}" if uuid else ""
        if test.memory_basis == "device" and test.memory_need_basis == "sampled":
            where += " (with the memory there that no process explains)"
        verb = "needs at least" if test.memory_need_basis == "lower_bound" else "needs"
        yield no(f"{_test_name(test)} {verb} {need}{where}, over the limit of {limit}", uuid)


def _tests_possibly_over_memory_limit(report: Report, limit_bytes: int) -> Iterator[Objection]:
    """Yields an unknown for each test whose need has an upper bound above the limit."""

    def may_need(test: TestReport, most_bytes: int, why: str, uuid: str | None) -> Objection:
        most, limit = sizes_apart(most_bytes, limit_bytes)
        return unknown(f"{_test_name(test)} may need up to {most}, and the limit is {limit}: {why}", uuid)

    for test in report.tests:
        if test.most_need_bytes and test.most_need_bytes > limit_bytes:
            yield may_need(test, test.most_need_bytes, _PEAK_IS_HIDDEN, test.uuid)
        if test.memory_need_bytes is not None:
            with_context_bytes = test.memory_need_bytes + test.unread_context_bytes
            if test.memory_need_bytes <= limit_bytes < with_context_bytes:
                yield may_need(test, with_context_bytes, _CONTEXT_IS_UNREAD, test.fullest_uuid)


def _test_name(test: TestReport) -> str:
    return f"test {quoted(test.id)}{on_rank(test.rank)}"


def _over_limit(sized: Iterable[tuple[int | None, _Item]], limit_bytes: int) -> list[tuple[int, _Item]]:
    """Returns the (size, item) pairs that exceed the limit, largest first.

    Unknown sizes are skipped, because `_unknowns` reports them.
    """
    over = [(size, item) for size, item in sized if size is not None and size > limit_bytes]
    return sorted(over, key=lambda pair: pair[0], reverse=True)


def _underutilized_devices(evidence: Evidence, least_percent: float) -> Iterator[Objection]:
    for device in evidence.devices:
        if device.utilization is None:
            continue
        # Round as the report does, so that a floating-point error cannot fail the check.
        mean = round(device.utilization.mean, 3)
        if mean < least_percent:
            measured = (
                f"{mean:g}% utilization in {format_duration_ns(device.utilization_known_ns)} of samples"
            )
            yield no(
                f"{evidence.name(device.uuid)} averaged {measured}, under {least_percent:g}%", device.uuid
            )


def _unknowns(report: Report, budget: Budget) -> Iterator[Objection]:
    """Yields an unknown for each figure that the budget needs but that was not measured for long enough."""
    if not report.devices:
        because = f" ({report.warnings[-1]})" if report.warnings else ""
        yield unknown(f"no GPU was sampled{because}" if report.runs else "the recording is empty")
        return
    if budget.min_coverage:
        yield from _gaps_of_unknown_length(report)
    for message, uuid in shortfalls(report, _figures_for_limits(budget), budget.min_coverage):
        yield unknown(message, uuid)
    for code in budget.fail_on:
        yield from _unknowns_of_finding(report, code, budget.min_coverage)


def _gaps_of_unknown_length(report: Report) -> Iterator[Objection]:
    """Yields an unknown for each missing part of the recording whose duration cannot be determined."""
    if report.has_killed_run:
        yield unknown("the sampler was killed, so the rest of the job is unknown")
    if report.is_cut_at_limit:
        yield unknown("only the first 1 GiB of the recording was read")
    if not all(run.has_devices for run in report.runs):
        yield unknown("one of the recording's runs sampled no GPU")


def _figures_for_limits(budget: Budget) -> list[DataKind]:
    figures: list[DataKind] = []
    if budget.max_memory_bytes is not None:
        figures.append("memory")
    if budget.max_test_memory_bytes is not None:
        figures += ["memory", "tests"]
    if budget.min_utilization is not None:
        figures.append("utilization")
    return figures


def _unknowns_of_finding(report: Report, code: str, min_coverage: float) -> Iterator[Objection]:
    """Yields each reason why the report could have missed the finding `code`."""
    rule = RULES[code]
    # Such a rule reports nothing below MIN_KNOWN_SHARE, even if the budget accepts a lower coverage.
    if rule.argues_from_absence:
        min_coverage = max(min_coverage, MIN_KNOWN_SHARE)
    for message, uuid in shortfalls(report, rule.rests_on, min_coverage):
        yield unknown(f"{code}: {message}", uuid)
    if code in _FINDINGS_OF_FAULTS:
        yield from _undetectable_faults(report, code)
