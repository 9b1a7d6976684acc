"""`ci-gpu overview`: one page for all the jobs of a build."""

import argparse
import os
from functools import partial

from ci_gpu.baseline.summary import against_file
from ci_gpu.cli.output.files import STDOUT, add_output_arguments, chosen_format, output_file
from ci_gpu.cli.output.pages import add_top_argument, page_text, prepare_stdout
from ci_gpu.command.arguments import add_json_argument
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.collect import collect, each_report
from ci_gpu.fleet.overview import MOST_ROWS, overview, overview_blocks, overview_json
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.system.messages import say

_FORMATS = ("text", "markdown", "html", "json")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="JSON reports, recordings, or folders or archives of them"
    )
    add_output_arguments(parser, _FORMATS)
    add_top_argument(parser, MOST_ROWS)
    add_json_argument(parser)


@command("ci-gpu overview reports/ --format markdown", ("price-per-hour", "baseline"), _add_arguments)
def main(call: Invocation) -> int:
    """Writes the overview of all the reports that it finds, to stdout or to a file."""
    output = call.args.output
    if output != STDOUT:
        _refuse_to_overwrite(output, call.settings.baseline)
    collected = collect(call.args.paths, say, whole=True)
    if not collected.reports:
        raise UserError("there is nothing to show: no report or recording could be read")
    path = call.settings.baseline
    compare = partial(against_file, path=path, is_whole_build=True) if path else None
    page = overview(collected, call.settings.prices, compare)
    format_name = chosen_format(call.args, _FORMATS)
    if format_name == "json":
        text = json_text(overview_json(page))
    else:
        text = page_text(format_name, overview_blocks(page, call.args.top), "The GPU jobs of a build")
    if output == STDOUT:
        prepare_stdout(format_name)
        print(text, flush=True)
    else:
        with output_file(output) as stream:
            print(text, file=stream)
    return 0


def _refuse_to_overwrite(output: str, baseline: str | None) -> None:
    """Raises UserError if the output is the baseline, or a file that holds a report or a recording."""
    if not os.path.isfile(output):
        return
    if baseline and os.path.exists(baseline) and os.path.samefile(output, baseline):
        raise UserError(f"cannot write {output}: it is the baseline")
    if any(each_report([output], warn=lambda _: None)):
        raise UserError(f"cannot write {output}: it holds a job's report or recording")
