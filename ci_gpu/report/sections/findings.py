"""The section of findings, without those that the verdict or another finding already covers."""

from ci_gpu.model.findings import HOST_FINDINGS
from ci_gpu.report.blocks import Notice, Notices, Room, Section, Subject, Text
from ci_gpu.report.sections.headline import has_problem
from ci_gpu.report.types import Finding, Report

# Maps a verdict's cause to the code of the finding that reports the same problem.
_FINDING_OF_CAUSE = {
    "node_fault": "hardware_fault",
    "stall": "stall",
    "out_of_memory": "near_oom",
    "host_out_of_memory": "host_near_oom",
}


def section(report: Report, _room: Room) -> Section | None:
    """The findings. The list is empty only for a job in which nothing went wrong."""
    if not report.devices:
        return None
    notices = list(map(_notice, shown(report)))
    if not notices and _has_other_trouble(report):
        return None
    return Section("", [Notices(notices)])


def shown(report: Report) -> list[Finding]:
    """The findings, except those that the verdict or another finding already covers."""
    by_code = {finding.code: finding for finding in report.findings if not is_in_verdict(finding, report)}
    _fold(by_code, "dirty_start", into="foreign_process")
    # With host metrics, mostly_idle also explains why the devices were idle, so it stays separate.
    if not report.host:
        _fold(by_code, "mostly_idle", into="unused_device")
    return list(by_code.values())


def _notice(finding: Finding) -> Notice:
    subject = Subject(finding.uuids, finding.when, finding.tests, is_host=finding.code in HOST_FINDINGS)
    return Notice(finding.level, finding.code, Text(finding.message, subject))


def _has_other_trouble(report: Report) -> bool:
    if has_problem(report):
        return True
    return report.state == "running" and report.has_failed_command  # its verdict comes at its end


def _fold(by_code: dict[str, Finding], code: str, into: str) -> None:
    """Merges the finding `code` into the finding `into`, if `into` covers all of its devices.

    The merged finding shows both codes.
    """
    if code not in by_code or into not in by_code:
        return
    if set(by_code[code].uuids) <= set(by_code[into].uuids):
        del by_code[code]
        by_code[into] = by_code[into]._replace(code=f"{into}, {code}")


def is_in_verdict(finding: Finding, report: Report) -> bool:
    """Whether the verdict reports the same problem as the finding."""
    verdict = report.verdict
    if verdict is None or _FINDING_OF_CAUSE.get(verdict.cause) != finding.code:
        return False
    return set(finding.uuids) <= set(verdict.uuids)
