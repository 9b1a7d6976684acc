"""`ci-gpu plan`: from a baseline, which tests fit which size, and shards of equal time."""

import argparse

from ci_gpu.baseline.comparison import NO_NAME
from ci_gpu.baseline.file import Baseline, read_baseline
from ci_gpu.cli.arguments import COUNT, add_json_argument
from ci_gpu.cli.common import Invocation, command
from ci_gpu.cli.fleet_output import add_page_arguments, prepare_stdout, print_page
from ci_gpu.fleet.plan_view import plan_blocks, plan_json
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import NVIDIA_SIZES, Size
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.packing.plan.groups import make_plan
from ci_gpu.packing.plan.sizes import NO_GPU
from ci_gpu.report.names import listing, quoted
from ci_gpu.system.messages import say

_MOST_SHARDS = 1000
_SMALLER_SHARE = 0.9  # a card with more than this of the job's own memory is no smaller


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a baseline")
    parser.add_argument(
        "--job", default="", metavar="WORDS", help="words of the job's key or GPU, if it has several"
    )
    parser.add_argument(
        "--shards", type=COUNT, default=0, metavar="N", help="also make N shards of equal time"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="TEXT",
        help="keep the tests whose id contains this text in the group rest; may be repeated",
    )
    add_page_arguments(parser, ("text", "markdown", "json"), rows=5)
    add_json_argument(parser)


@command(
    "ci-gpu plan gpu-baseline.json --sizes L4=21.9GiB --shards 4", ("sizes", "price-per-hour"), _add_arguments
)
def main(call: Invocation) -> int:
    args = call.args
    baseline = read_baseline(call.args.file)
    if args.shards > _MOST_SHARDS:
        raise UserError(f"--shards: expected at most {_MOST_SHARDS}")
    key, devices = kind = _choose_job(baseline, args.job)
    history = baseline.shards(key, devices)
    if not any(shard.tests for shard in history):
        raise UserError(f"the baseline has no tests of {quoted(key or NO_NAME)}; run that job with --tests")
    sizes = [Size(*size) for size in call.settings.sizes]
    if not sizes and any(word in devices for word in ("NVIDIA", "Tesla")):
        most_bytes = (history[-1].memory_total_bytes or 0) * _SMALLER_SHARE
        sizes = [size for size in NVIDIA_SIZES if not size.slice_of and size.usable_bytes <= most_bytes]
    names = [name.lower() for name in (NO_GPU, REST, *(size.label for size in sizes))]
    names += map(str, range(1, args.shards + 1))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--sizes: two groups would be named {quoted(twice)}")
    keep = [text.strip() for text in args.keep if text.strip()]
    plan = make_plan(kind, history, sizes, args.shards, call.settings.prices, keep)
    for text in keep:
        if not any(text in name for name in plan.rest_reasons):
            say(f"--keep: no test's id contains {quoted(text)}")
    prepare_stdout(args.format)
    if args.format == "json":
        print(json_text(plan_json(plan)))
    else:
        print_page(args.format, plan_blocks(plan, args.top))
    return 0


def _choose_job(baseline: Baseline, words: str) -> tuple[str, str]:
    kinds = baseline.kinds()
    wanted = words.lower().split()
    matching = [kind for kind in kinds if all(word in " ".join(kind).lower() for word in wanted)]
    matching = [kind for kind in matching if set(wanted) >= set(kind[0].lower().split() or [""])] or matching
    if len(matching) == 1:
        return matching[0]
    if not kinds:
        raise UserError(f"the baseline {baseline.name} has no runs")
    named = listing(
        [f"{quoted(key or NO_NAME)} on {quoted(devices)}" for key, devices in matching or kinds], 20
    )
    raise UserError(f"choose one of the baseline's jobs with --job: {named}")
