"""Selects the findings to show, without duplicates, and builds the verdict's title."""

from ci_gpu.report.types import Finding, Report

# Maps a verdict's cause to the code of the finding that reports the same problem.
_FINDING_OF_CAUSE = {
    "node_fault": "hardware_fault",
    "stall": "stall",
    "out_of_memory": "near_oom",
    "host_out_of_memory": "host_near_oom",
}


def verdict_title(report: Report) -> str:
    """The verdict's cause, plus the code of any finding that it replaces, as "out_of_memory (near_oom)"."""
    assert report.verdict
    cause = report.verdict.cause
    codes = [finding.code for finding in report.findings if _is_in_verdict(finding, report)]
    other_codes = [code for code in codes if code != cause]
    return f"{cause} ({', '.join(other_codes)})" if other_codes else cause


def shown(report: Report) -> list[Finding]:
    """The findings, except those that the verdict or another finding already covers."""
    by_code = {finding.code: finding for finding in report.findings if not _is_in_verdict(finding, report)}
    _fold(by_code, "dirty_start", into="foreign_process")
    # With host metrics, mostly_idle also explains why the devices were idle, so it stays separate.
    if not report.host:
        _fold(by_code, "mostly_idle", into="unused_device")
    return list(by_code.values())


def _fold(by_code: dict[str, Finding], code: str, into: str) -> None:
    """Merges the finding `code` into the finding `into`, if `into` covers all of its devices.

    The merged finding shows both codes.
    """
    if code not in by_code or into not in by_code:
        return
    if set(by_code[code].uuids) <= set(by_code[into].uuids):
        del by_code[code]
        by_code[into] = by_code[into]._replace(code=f"{into}, {code}")


def _is_in_verdict(finding: Finding, report: Report) -> bool:
    verdict = report.verdict
    if verdict is None or _FINDING_OF_CAUSE.get(verdict.cause) != finding.code:
        return False
    return set(finding.uuids) <= set(verdict.uuids)
