"""`--exit-on-node-fault`: ends a failed job with the status by which its CI system retries it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ci_gpu.cli.common import Invocation
from ci_gpu.model.records import Fault, Gap, Sample
from ci_gpu.recording.locks import wait_until
from ci_gpu.recording.reader import Segment
from ci_gpu.settings import timeouts
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.report.types import Report


def retry_status(call: Invocation, report: "Report") -> int | None:
    """None unless it is asked for, and another node would likely pass."""
    status = call.settings.exit_on_node_fault
    verdict = report.verdict
    if not (status and verdict and verdict.retry and any(run.has_failed for run in report.runs)):
        return None
    say(f"ending with status {status}, since another node would likely pass ({verdict.cause})")
    return status


def retry_status_after(call: Invocation, segments: Sequence[Segment], exit_status: int | None) -> int | None:
    """For a command that has ended so. Its sampler may be the job's, and go on."""
    if not (call.settings.exit_on_node_fault and exit_status and segments):
        return None
    from ci_gpu.analysis.build_report import build_report
    from ci_gpu.analysis.verdict import find_verdict

    with call.surviving("cannot look for a fault of the node"):
        report = build_report(segments, call.settings._replace(baseline=None), timelines=False)
        runs = tuple(run._replace(exit_status=exit_status) for run in report.runs[-1:])
        report = report._replace(runs=runs)
        return retry_status(call, report._replace(verdict=find_verdict(report)))
    return None


def wait_for_faults(segment: Segment) -> None:
    """A sampler that goes on learns of a fault with its next tick, which is whole once another follows."""
    ticks_ns: set[int] = set()

    def has_ticked_twice() -> bool:
        if isinstance(record := segment.last_record(), Sample | Gap):
            ticks_ns.add(record.time_ns)
        return len(ticks_ns) > 2 or isinstance(record, Fault) or not segment.is_being_written()

    wait_until(has_ticked_twice, timeouts.NEXT_TICKS_S)
