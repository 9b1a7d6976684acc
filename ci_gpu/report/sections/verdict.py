"""The section that says why the job failed."""

from ci_gpu.report.blocks import Room, Section, Subject, Text
from ci_gpu.report.sections.findings import is_in_verdict
from ci_gpu.report.types import Report


def section(report: Report, _room: Room) -> Section | None:
    """The verdict. Its title also has the code of any finding that it replaces."""
    verdict = report.verdict
    if verdict is None:
        return None
    title = f"verdict: {verdict.cause}"
    codes = [finding.code for finding in report.findings if is_in_verdict(finding, report)]
    if other_codes := [code for code in codes if code != verdict.cause]:
        title += f" ({', '.join(other_codes)})"
    subject = Subject(verdict.uuids, verdict.when, verdict.tests)
    return Section(title, [Text(verdict.message, subject)], "lead", is_failure=True)
