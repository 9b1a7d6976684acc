"""`ci-gpu overview`: one page for all the jobs of a build."""

import argparse
from functools import partial

from ci_gpu.baseline.summary import against_file
from ci_gpu.cli.output.pages import add_page_arguments, prepare_stdout, print_page
from ci_gpu.command.arguments import add_json_argument
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.collect import collect
from ci_gpu.fleet.overview import MOST_ROWS, overview, overview_blocks, overview_json
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.system.messages import say


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="JSON reports, recordings, or folders or archives of them"
    )
    add_page_arguments(parser, ("text", "markdown", "html", "json"), MOST_ROWS)
    add_json_argument(parser)


@command("ci-gpu overview reports/ --format markdown", ("price-per-hour", "baseline"), _add_arguments)
def main(call: Invocation) -> int:
    """Prints the overview of all the reports that it finds."""
    collected = collect(call.args.paths, say, whole=True)
    if not collected.reports:
        raise UserError("there is nothing to show: no report or recording could be read")
    path = call.settings.baseline
    compare = partial(against_file, path=path, is_whole_build=True) if path else None
    page = overview(collected, call.settings.prices, compare)
    prepare_stdout(call.args.format)
    if call.args.format == "json":
        print(json_text(overview_json(page)))
    else:
        print_page(call.args.format, overview_blocks(page, call.args.top), "The GPU jobs of a build")
    return 0
