"""`ci-gpu report`: writes the report of a recording in the chosen format."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from ci_gpu.analysis.build_report import build_report
from ci_gpu.cli.output.files import STDOUT, add_output_arguments, chosen_format, output_file
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.no_effect import tell_unused_finding_flags
from ci_gpu.model.errors import UserError
from ci_gpu.recording.reader import WHY_UNREADABLE, Segment
from ci_gpu.recording.runs import runs_in_order
from ci_gpu.report.formats import terminal
from ci_gpu.report.formats.csv_report import write_csv
from ci_gpu.sidecar.own_recordings import jobs_segments, recording_to_read

# The module in `report.formats` for each format. Each has `write(report, stream)`, and is imported on demand.
_RENDERERS = {"json": "json_report", "markdown": "markdown", "html": "html"}
_FORMATS = ("text", *_RENDERERS, "csv")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="*", metavar="DIR", help="recordings (default: this job's)")
    add_output_arguments(parser, _FORMATS)


@command(
    "ci-gpu report\nci-gpu report job-1/ job-2/ --format json --output gpu.json",
    ("general", "findings"),
    _add_arguments,
)
def main(call: Invocation) -> int:
    """Writes one report of all the recordings, to stdout or to a file."""
    gc.disable()  # collection would only cost time: there can be millions of records, with no cycles
    segments = _read_segments(call)
    output = call.args.output
    format_name = chosen_format(call.args, _FORMATS)
    if output != STDOUT:
        _write_file(call, format_name, segments, output)
        return 0
    if format_name != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # these formats are UTF-8 in any locale
    _write(call, format_name, segments, sys.stdout)
    return 0


def _read_segments(call: Invocation) -> list[Segment]:
    are_named = bool(call.args.recordings)
    paths = call.args.recordings if are_named else [recording_to_read(call.settings, call.environ)]
    segments = []
    for path in paths:
        found, are_own = jobs_segments(path, call.settings, call.environ)
        segments += found
        if not (are_own or are_named):
            call.warn(f"this job has recorded nothing in {path}; these are other jobs' runs")
    if not runs_in_order(segments):
        raise UserError(f"no record in {', '.join(paths)} can be read: {WHY_UNREADABLE}")
    return segments


def _write_file(call: Invocation, format_name: str, segments: Sequence[Segment], path: str) -> None:
    if os.path.exists(path) and any(os.path.samefile(path, segment.path) for segment in segments):
        raise UserError(f"cannot write {path}: it is part of the recording")
    with output_file(path) as stream:
        _write(call, format_name, segments, stream)


def _write(call: Invocation, format_name: str, segments: Sequence[Segment], stream: TextIO) -> None:
    if format_name == "text":
        terminal.print_summary(build_report(segments, call.settings), call.environ, stream, is_whole=True)
    elif format_name == "csv":
        _write_csv(call, segments, stream)
    else:
        renderer = importlib.import_module(f"ci_gpu.report.formats.{_RENDERERS[format_name]}")
        report = build_report(
            segments, call.settings, timelines=format_name == "markdown", series=format_name == "html"
        )
        renderer.write(report, stream)


def _write_csv(call: Invocation, segments: Sequence[Segment], stream: TextIO) -> None:
    """Writes the samples as CSV rows.

    Warnings about missing data go to stderr, since CSV cannot hold them.
    """
    tell_unused_finding_flags(call, "CSV has no findings")
    write_csv(segments, stream)
    if damaged_lines := sum(segment.damaged_lines for segment in segments):
        call.warn(f"damaged lines of the recording were skipped: {damaged_lines}")
    if any(segment.cut_at_limit for segment in segments):
        call.warn("only the first 1 GiB of the recording was read")
