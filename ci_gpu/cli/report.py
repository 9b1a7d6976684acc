"""`ci-gpu report`: a recording in one of the formats."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from ci_gpu.analysis.build_report import build_report
from ci_gpu.cli.arguments import parse_format
from ci_gpu.cli.common import Invocation, command
from ci_gpu.cli.no_effect import tell_without_findings
from ci_gpu.model.errors import UserError
from ci_gpu.recording.reader import WHY_UNREADABLE, Segment
from ci_gpu.recording.runs import runs_in_order
from ci_gpu.report.formats import terminal
from ci_gpu.report.formats.csv_report import write_csv
from ci_gpu.sidecar.location import jobs_segments, recording_to_read

# Each module has `write(report, stream)`, and is imported only when it is asked for.
_RENDERERS = {"json": "json_report", "markdown": "markdown", "html": "html"}
_FORMATS = ("text", *_RENDERERS, "csv")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="*", metavar="DIR", help="recordings (default: this job's)")
    parser.add_argument(
        "--format", type=parse_format, choices=_FORMATS, help="default: by the ending of FILE, else text"
    )
    parser.add_argument("--output", "-o", metavar="FILE", help="write to this file, not to stdout")


@command(
    "ci-gpu report\nci-gpu report job-1/ job-2/ --format json --output gpu.json",
    ("general", "findings"),
    _add_arguments,
)
def main(call: Invocation) -> int:
    gc.disable()  # records come by the million and form no cycles
    paths = call.args.recordings or [recording_to_read(call.settings, call.environ)]
    segments = []
    for path in paths:
        found, are_own = jobs_segments(path, call.settings, call.environ)
        segments += found
        if not (are_own or call.args.recordings):
            call.warn(f"this job has recorded nothing in {path}; these are other jobs' runs")
    if not runs_in_order(segments):
        raise UserError(f"no record in {', '.join(paths)} can be read: {WHY_UNREADABLE}")
    output = None if call.args.output == "-" else call.args.output
    by_ending = parse_format(os.path.splitext(output or "")[1][1:])
    format_name = call.args.format or (by_ending if by_ending in _FORMATS else "text")
    if output is None:
        if format_name != "text" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # these formats are UTF-8 in any locale
        _write(call, format_name, segments, sys.stdout)
    else:
        _write_file(call, format_name, segments, output)
    return 0


def _write_file(call: Invocation, format_name: str, segments: Sequence[Segment], path: str) -> None:
    if os.path.exists(path) and any(os.path.samefile(path, segment.path) for segment in segments):
        raise UserError(f"cannot write {path}: it is part of the recording")
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8") as stream:
            _write(call, format_name, segments, stream)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _write(call: Invocation, format_name: str, segments: Sequence[Segment], stream: TextIO) -> None:
    if format_name == "text":
        terminal.print_summary(build_report(segments, call.settings), call.environ, stream)
    elif format_name == "csv":
        tell_without_findings(call, "CSV has no findings")
        write_csv(segments, stream)
        if damaged := sum(segment.damaged_lines for segment in segments):
            call.warn(f"damaged lines of the recording were skipped: {damaged}")
        if any(segment.cut_at_limit for segment in segments):
            call.warn("only the first 1 GiB of the recording was read")
    else:
        renderer = importlib.import_module(f"ci_gpu.report.formats.{_RENDERERS[format_name]}")
        report = build_report(
            segments, call.settings, timelines=format_name == "markdown", series=format_name == "html"
        )
        renderer.write(report, stream)
