"""`ci-gpu flush`: sends what recordings still owe."""

import argparse
import math

from ci_gpu.cli.common import Invocation, argument_type, command
from ci_gpu.export.flush import Flusher
from ci_gpu.export.transport.endpoint import why_turned_off
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import parse_duration_s
from ci_gpu.recording.checkpoint import count_batches
from ci_gpu.recording.reader import open_recording
from ci_gpu.sidecar.location import recording_to_read
from ci_gpu.system.clock import Clock


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="*", metavar="DIR", help="recordings (default: this job's)")
    parser.add_argument(
        "--timeout",
        type=argument_type(parse_duration_s),
        default=math.inf,
        metavar="DURATION",
        help="give up after this long (default: when the receiver fails)",
    )


@command(
    "ci-gpu flush --endpoint https://collector:4318 ./recording", ("general", "endpoint"), _add_arguments
)
def main(call: Invocation) -> int:
    flusher = Flusher(call.settings, call.environ, Clock(), call.warn, call.args.timeout)
    if call.warnings and not flusher.has_destination:  # the endpoint is malformed
        return 2
    paths = call.args.recordings or [recording_to_read(call.settings, call.environ)]
    emptied = [_flush(call, flusher, path) for path in paths]
    return int(not all(emptied))


def _flush(call: Invocation, flusher: Flusher, path: str) -> bool:
    """Returns whether nothing remains."""
    sent = unsent = metrics_sent = metrics_unsent = 0
    is_readable = True
    try:
        segments = open_recording(path)
    except UserError as error:
        call.warn(str(error))
        return False
    for segment in segments:
        try:
            before, after = flusher.flush(segment)
        except UserError as error:
            call.warn(str(error))
            is_readable = False
            continue
        sent = sent + after.sent - before.sent
        unsent = unsent + after.unsent
        metrics_sent += (after.metrics_sent or 0) - (before.metrics_sent or 0)
        metrics_unsent += after.metrics_unsent or 0
        if segment.cut_at_limit:
            call.warn(f"only the first 1 GiB of {segment.path} was read")
        if after.unsent and segment.is_being_written():
            call.warn(f"the sampler of {path} still runs, and its open batch is left to it")
    if unsent and not flusher.has_destination:
        why = why_turned_off("traces", call.settings, call.environ)
        call.warn(f"there is no endpoint: {why or 'set CI_GPU_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT'}")
    state = "no endpoint is set; nothing is owed"
    if unsent or flusher.has_destination:
        state = f"sent {count_batches(sent)}, {unsent} unsent"
    if metrics_sent and metrics_sent != sent:
        state += f", the metrics of {metrics_sent} sent"
    if metrics_unsent and metrics_unsent != unsent:
        state += f", the metrics of {metrics_unsent} unsent"
    print(plain(f"{path}: {state}"))
    return is_readable and not unsent and not metrics_unsent
