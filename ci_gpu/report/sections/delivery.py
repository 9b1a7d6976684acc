"""The section on the export."""

from ci_gpu.model.phrasing import count, quoted
from ci_gpu.report.blocks import Room, Section, Text
from ci_gpu.report.types import Report


def section(report: Report, _room: Room) -> Section | None:
    """What became of the export. A job that has no endpoint gets no word of it."""
    delivery = report.delivery
    if not report.devices:
        return None
    sentence = f"Export: {export_state(report)}"
    if delivery.has_unsent or delivery.rejected_spans or delivery.last_error:
        return Section("", [Text(sentence, tone="warning")])
    if delivery.sent:
        return Section("", [Text(sentence, tone="aside")], "optional")
    return None


def export_state(report: Report) -> str:
    """A sentence on how many batches were sent, how many were not, and why."""
    delivery = report.delivery
    state = f"{count(delivery.sent, 'batch', 'batches')} sent"
    if delivery.unsent:
        state += f", {delivery.unsent:,} unsent"
    if delivery.metrics_unsent not in (None, 0, delivery.unsent):
        state += f", the metrics of {delivery.metrics_unsent:,} unsent"
    if delivery.last_error:
        state += f" ({quoted(delivery.last_error)})"
    if delivery.rejected_spans:
        state += f", {count(delivery.rejected_spans, 'span')} rejected by the receiver"
    if delivery.has_unsent and report.state != "running":
        return f"{state}; 'ci-gpu flush' sends the rest."
    return f"{state}."
