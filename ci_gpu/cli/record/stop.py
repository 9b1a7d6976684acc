"""`ci-gpu stop`: stops the job's sampler."""

import argparse
import sys

from ci_gpu.command.definition import JOB_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.node_fault import retry_status_of_failed_command
from ci_gpu.model.errors import UserError
from ci_gpu.model.job import STATUS_OF_ENDED_JOB
from ci_gpu.model.records import End, Termination
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.live_samplers import LiveSampler
from ci_gpu.recording.reader import Segment
from ci_gpu.sidecar.client import has_setting, stop_sampler
from ci_gpu.sidecar.location import directory_to_control, jobs_samplers, own_lineage
from ci_gpu.sidecar.own_recordings import jobs_segments
from ci_gpu.sidecar.plan import searches_logs


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit-status", type=int, metavar="N", help="the job's status, for the report")
    parser.add_argument("--quiet", action="store_true", help="print no summary")


@command(
    "ci-gpu stop --exit-status $?",
    (*JOB_GROUPS, "logs", "findings", "exit-on-node-fault"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Stops the sampler, and prints its warnings and the summary, even if it had already exited."""
    job_status = call.args.exit_status
    directory = directory_to_control(call.settings, call.environ)
    samplers = _samplers_to_stop(call, directory) if directory else []
    if call.settings.logs and job_status != 0 and samplers:
        with call.warning_on_error("cannot search the logs"):
            _search_logs(call, samplers[0], _own_segments(call, directory))
    for sampler in samplers:
        stop_sampler(sampler, job_status, call.warn)
    if not samplers and call.settings.disabled:
        return 0
    segments = _recorded_by(samplers, _own_segments(call, directory))
    _tell_warnings(call, segments[0], was_running=bool(samplers))
    if not call.args.quiet:
        from ci_gpu.analysis.build_report import build_report
        from ci_gpu.report.formats.terminal import print_summary

        print_summary(build_report(segments, call.settings), call.environ, sys.stderr)
    retry_status = retry_status_of_failed_command(call, segments, job_status) if job_status else None
    if retry_status is not None:
        return retry_status
    if not job_status and _has_ended_job(samplers, segments):
        return STATUS_OF_ENDED_JOB
    return call.exit_status()


def _has_ended_job(samplers: list[LiveSampler], segments: list[Segment]) -> bool:
    """Whether --kill-on-stall has ended the job's commands, which the job's script may not have noticed."""
    if not any(has_setting(sampler, "kill-on-stall") for sampler in samplers):
        return False
    records = (entry.record for segment in segments for entry in segment.entries())
    return any(type(record) is Termination and record.reason == "stall" for record in records)


def _search_logs(call: Invocation, sampler: LiveSampler, segments: list[Segment]) -> None:
    """Searches the logs that this command names, unless the sampler is about to search the same logs."""
    from ci_gpu.sidecar.logs import errors_in_new_logs, send_errors

    run = _recorded_by([sampler], segments)[0].run()
    if run and not searches_logs(sampler, call.settings):
        send_errors(errors_in_new_logs(call.settings.logs, run.time_ns, call.warn), sampler.control_dir)


def _samplers_to_stop(call: Invocation, directory: str) -> list[LiveSampler]:
    """Returns the job's samplers that should be stopped.

    If the first sampler watches an ancestor of this process, only the samplers that watch that same process
    are returned. Samplers of commands that run in parallel keep running.
    """
    samplers = jobs_samplers(directory, call.environ)
    if samplers and samplers[0].watched in own_lineage():
        return [sampler for sampler in samplers if sampler.watched == samplers[0].watched]
    return samplers


def _own_segments(call: Invocation, directory: str | None) -> list[Segment]:
    if directory:
        segments, are_own = jobs_segments(directory, call.settings, call.environ)
        if are_own:
            return segments
    raise UserError("there is no sampler to stop")


def _recorded_by(samplers: list[LiveSampler], segments: list[Segment]) -> list[Segment]:
    """Returns the segments since the first of `samplers` started, or else only the latest segment."""
    run_ids = {sampler.run_id for sampler in samplers}
    for index, segment in enumerate(segments):
        run = segment.run()
        if run and run.run_id in run_ids:
            return segments[index:]
    return segments[-1:]


def _tell_warnings(call: Invocation, segment: Segment, was_running: bool) -> None:
    """Shows the sampler's warnings.

    They are read from the recording, since a detached sampler has no stderr. The summary leaves them out.
    """
    if not was_running and not isinstance(segment.last_record(), End):
        call.warn("the sampler died before the job ended; what it recorded is kept")
    notes = segment.notes()
    if notes and not call.args.quiet and not segment.uuids():
        notes.pop()  # the summary of a job without devices gives the last warning as the reason
        call.has_warned = True
    for note in notes:
        call.warn(note)
    delivery = read_delivery(segment)
    if not delivery.has_unsent:
        return
    if call.args.quiet:
        cause = f" ({delivery.last_error})" if delivery.last_error else ""
        call.warn(f"some samples are not sent{cause}; 'ci-gpu flush {segment.directory}' sends them")
    else:
        call.has_warned = True  # the summary says what is unsent
