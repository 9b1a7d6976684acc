"""`--exit-on-node-fault`: ends a failed job with an exit status that makes the CI system retry it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ci_gpu.command.invocation import Invocation
from ci_gpu.model.records import Fault, Gap, Sample
from ci_gpu.recording.locks import wait_until
from ci_gpu.recording.reader import Segment
from ci_gpu.settings import timeouts
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.report.types import Report


def retry_status(call: Invocation, report: "Report") -> int | None:
    """Returns the configured retry status if the job would likely pass on another node, or else None."""
    status = call.settings.exit_on_node_fault
    verdict = report.verdict
    if not status or verdict is None:
        return None
    has_failed = any(run.has_failed for run in report.runs)
    if not (has_failed and verdict.retry):
        return None
    say(f"ending with status {status}, since another node would likely pass ({verdict.cause})")
    return status


def retry_status_of_failed_command(
    call: Invocation, segments: Sequence[Segment], failed_status: int
) -> int | None:
    """Returns the `retry_status` for a command that has just failed with `failed_status`.

    The status is passed in because the recording may not contain it: the sampler may belong to the whole job,
    and still be running.
    """
    if not (call.settings.exit_on_node_fault and segments):
        return None
    from ci_gpu.analysis.build_report import build_report

    with call.warning_on_error("cannot look for a fault of the node"):
        report = build_report(segments, call.settings, timelines=False, exit_status=failed_status)
        return retry_status(call, report)
    return None


def wait_for_faults(segment: Segment) -> None:
    """Waits until a running sampler has had the chance to record a fault that has just happened.

    The sampler detects the fault on its next tick, and that tick is complete once the following tick has
    started. So this waits for three tick times: the current tick and two more.
    """
    tick_times_ns: set[int] = set()

    def sampler_has_caught_up() -> bool:
        records = [record for record in segment.last_records() if isinstance(record, Fault | Sample | Gap)]
        if records:
            if isinstance(records[-1], Fault):
                return True
            tick_times_ns.add(records[-1].time_ns)
        return len(tick_times_ns) > 2 or not segment.is_being_written()

    wait_until(sampler_has_caught_up, timeouts.NEXT_TICKS_S)
