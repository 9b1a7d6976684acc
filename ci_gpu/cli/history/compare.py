"""`ci-gpu compare`: shows what changed since an earlier run or a baseline."""

import argparse
import sys

from ci_gpu.baseline.comparing.compare import compare_with_baseline, compare_with_run
from ci_gpu.baseline.storage.file import is_baseline, read_baseline
from ci_gpu.cli.output.answers import answer_json, gate, say_answer
from ci_gpu.cli.output.pages import add_page_arguments, prepare_stdout, print_page
from ci_gpu.command.arguments import argument_type
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.collect import each_report, open_report
from ci_gpu.fleet.compare_view import comparison_blocks, comparison_json
from ci_gpu.gates.answer import decide
from ci_gpu.gates.budget import BUDGET_OPTIONS
from ci_gpu.gates.growth import growth_objections
from ci_gpu.report.formats.json_writer import write_object


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BEFORE", help="a baseline, a recording or a JSON report")
    parser.add_argument("new", nargs="+", metavar="RUN", help="the later run, or its shards")
    for option in BUDGET_OPTIONS:
        if option.name.endswith("-growth"):
            text = option.help.replace("than in the baseline", "than before")
            parser.add_argument(
                option.flag, type=argument_type(option.parse), metavar=option.metavar, help=text
            )
    add_page_arguments(parser, ("text", "markdown", "json"))


@gate("ci-gpu compare gpu-baseline.json recording/ --max-memory-growth 10%", (), _add_arguments)
def main(call: Invocation) -> int:
    """Prints the changes. If a limit on growth is given, also answers as a gate."""
    args = call.args
    distinct_paths = list(dict.fromkeys(args.new))
    shards = (report for _, report in each_report(distinct_paths))
    if is_baseline(args.base):
        comparison = compare_with_baseline(shards, read_baseline(args.base))
    else:
        comparison = compare_with_run(shards, map(open_report, [args.base]))
    limits = [limit for limit in (args.max_memory_growth, args.max_time_growth) if limit]
    reason_for_yes = "growth is within the limit" if limits else "no limit is set"
    answer = decide(growth_objections(comparison, limits), reason_for_yes)
    prepare_stdout(args.format)
    if args.format == "json":
        write_object(answer_json(answer) | comparison_json(comparison), sys.stdout)
        sys.stdout.flush()
    else:
        print_page(args.format, comparison_blocks(comparison, args.top))
    return say_answer(answer, comparison.simulated) if limits else 0
