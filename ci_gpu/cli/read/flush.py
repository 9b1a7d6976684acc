"""`ci-gpu flush`: sends the batches of recordings that are still unsent."""

import argparse
import math

from ci_gpu.command.arguments import DURATION_S
from ci_gpu.command.definition import BAD_USAGE, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.export.flush import Flusher
from ci_gpu.export.transport.endpoint import why_turned_off
from ci_gpu.model.errors import UserError
from ci_gpu.model.job import Delivery
from ci_gpu.model.plain_text import plain
from ci_gpu.recording.checkpoint import count_batches
from ci_gpu.recording.reader import open_recording
from ci_gpu.sidecar.own_recordings import recording_to_read
from ci_gpu.system.clock import Clock


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="*", metavar="DIR", help="recordings (default: this job's)")
    parser.add_argument(
        "--timeout",
        type=DURATION_S,
        default=math.inf,
        metavar="DURATION",
        help="give up after this long (default: when the receiver fails)",
    )


@command(
    "ci-gpu flush --endpoint https://collector:4318 ./recording", ("general", "endpoint"), _add_arguments
)
def main(call: Invocation) -> int:
    """Flushes each recording. The status is 1 if anything remains unsent or could not be read."""
    flusher = Flusher(call.settings, call.environ, Clock(), call.warn, call.args.timeout)
    is_endpoint_malformed = call.has_warned and not flusher.has_destination
    if is_endpoint_malformed:
        return BAD_USAGE
    paths = call.args.recordings or [recording_to_read(call.settings, call.environ)]
    are_done = [_flush(call, flusher, path) for path in paths]
    return 0 if all(are_done) else 1


class _BatchCounts:
    """How many batches one flush has sent, and how many remain, for spans and for metrics."""

    def __init__(self) -> None:
        self.sent = 0
        self.unsent = 0
        self.metrics_sent = 0
        self.metrics_unsent = 0

    def add(self, before: Delivery, after: Delivery) -> None:
        """Counts one segment, from its state before and after the flush."""
        self.sent += after.sent - before.sent
        self.unsent += after.unsent
        if after.metrics_sent:
            self.metrics_sent += after.metrics_sent
        if before.metrics_sent:
            self.metrics_sent -= before.metrics_sent
        if after.metrics_unsent:
            self.metrics_unsent += after.metrics_unsent

    def describe(self, has_destination: bool) -> str:
        """Returns a summary of the flush.

        Metrics are mentioned only if their counts differ from the spans'.
        """
        text = "no endpoint is set; nothing is owed"
        if self.unsent or has_destination:
            text = f"sent {count_batches(self.sent)}, {self.unsent} unsent"
        if self.metrics_sent not in (0, self.sent):
            text += f", the metrics of {self.metrics_sent} sent"
        if self.metrics_unsent not in (0, self.unsent):
            text += f", the metrics of {self.metrics_unsent} unsent"
        return text


def _flush(call: Invocation, flusher: Flusher, path: str) -> bool:
    """Flushes one recording and prints a summary line. Returns whether everything has been sent."""
    try:
        segments = open_recording(path)
    except UserError as error:
        call.warn(str(error))
        return False
    counts = _BatchCounts()
    is_readable = True
    for segment in segments:
        try:
            before, after = flusher.flush(segment)
        except UserError as error:
            call.warn(str(error))
            is_readable = False
            continue
        counts.add(before, after)
        if segment.cut_at_limit:
            call.warn(f"only the first 1 GiB of {segment.path} was read")
        if after.unsent and segment.is_being_written():
            call.warn(f"the sampler of {path} still runs, and its open batch is left to it")
    if counts.unsent and not flusher.has_destination:
        _tell_why_there_is_no_endpoint(call)
    print(plain(f"{path}: {counts.describe(flusher.has_destination)}"))
    if not is_readable:
        return False
    return counts.unsent + counts.metrics_unsent == 0


def _tell_why_there_is_no_endpoint(call: Invocation) -> None:
    why = why_turned_off("traces", call.settings, call.environ)
    call.warn(f"there is no endpoint: {why or 'set CI_GPU_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT'}")
