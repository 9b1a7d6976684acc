"""Describes the outcome of the export."""

from ci_gpu.report.names import count, quoted
from ci_gpu.report.types import Report


def export_state(report: Report) -> str:
    """A sentence on how many batches were sent, how many were not, and why."""
    delivery = report.delivery
    batch_count = delivery.sent + delivery.unsent
    if not batch_count and not delivery.last_error:
        has_endpoint = any(run.exporting for run in report.runs)
        return "nothing was sent." if has_endpoint else "nothing was sent, as no endpoint is set."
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
