"""`ci-gpu stop`: stops the job's sampler."""

import argparse
import sys

from ci_gpu.cli.common import JOB_GROUPS, Invocation, command
from ci_gpu.cli.node_fault import retry_status_after
from ci_gpu.model.errors import UserError
from ci_gpu.model.records import End
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment
from ci_gpu.sidecar.client import stop_sampler
from ci_gpu.sidecar.location import directory_to_control, jobs_samplers, jobs_segments, own_lineage


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit-status", type=int, metavar="N", help="the job's status, for the report")
    parser.add_argument("--quiet", action="store_true", help="print no summary")


@command(
    "ci-gpu stop --exit-status $?",
    (*JOB_GROUPS, "findings", "exit-on-node-fault"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    directory = directory_to_control(call.settings, call.environ)
    samplers = jobs_samplers(directory, call.environ) if directory else []
    if samplers and samplers[0].watched in own_lineage():  # those of commands beside this one go on
        samplers = [sampler for sampler in samplers if sampler.watched == samplers[0].watched]
    for sampler in samplers:
        stop_sampler(sampler, call.args.exit_status, call.warn)
    if not samplers and call.settings.disabled:
        return 0
    segments, are_own = jobs_segments(directory, call.settings, call.environ) if directory else ([], False)
    if not are_own:
        raise UserError("there is no sampler to stop")
    run_ids = {sampler.run_id for sampler in samplers}
    first = next((at for at, s in enumerate(segments) if (run := s.run()) and run.run_id in run_ids), -1)
    _tell_warnings(call, segments[first], was_running=bool(samplers))
    if not call.args.quiet:
        from ci_gpu.analysis.build_report import build_report
        from ci_gpu.report.formats.terminal import print_summary

        print_summary(build_report(segments[first:], call.settings), call.environ, sys.stderr)
    return retry_status_after(call, segments[first:], call.args.exit_status) or call.status()


def _tell_warnings(call: Invocation, segment: Segment, was_running: bool) -> None:
    """A detached sampler has no stderr, so what it had to say is in the recording."""
    if not was_running and not isinstance(segment.last_record(), End):
        call.warn("the sampler died before the job ended; what it recorded is kept")
    notes = segment.notes()
    delivery = read_delivery(segment)
    if delivery.is_owing:
        cause = f" ({delivery.last_error})" if delivery.last_error else ""
        notes.append(f"some samples are not sent{cause}; 'ci-gpu flush {segment.directory}' sends them")
    for note in notes:
        if call.args.quiet:
            call.warn(note)
        else:  # the summary shows it
            call.warnings.append(note)
