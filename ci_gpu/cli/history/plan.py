"""`ci-gpu plan`: divides a baseline's tests by the GPU size that they need, or into shards of equal time."""

import argparse

from ci_gpu.baseline.comparing.comparison import NO_NAME
from ci_gpu.baseline.storage.file import Baseline, read_baseline
from ci_gpu.cli.output.pages import add_page_arguments, prepare_stdout, print_page
from ci_gpu.command.arguments import COUNT, add_json_argument
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.plan_view import plan_blocks, plan_json
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import NVIDIA_SIZES, Size
from ci_gpu.model.errors import UserError
from ci_gpu.model.phrasing import listing, quoted
from ci_gpu.model.plain_text import json_text
from ci_gpu.packing.plan.groups import make_plan
from ci_gpu.packing.plan.sizes import NO_GPU
from ci_gpu.system.messages import say

_MAX_SHARDS = 1000
_SMALLER_SHARE = 0.9  # a card counts as smaller if it has at most this fraction of the current card's memory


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
    """Prints the plan for one of the baseline's jobs."""
    args = call.args
    baseline = read_baseline(args.file)
    if args.shards > _MAX_SHARDS:
        raise UserError(f"--shards: expected at most {_MAX_SHARDS}")
    job = _choose_job(baseline, args.job)
    key, devices = job
    history = baseline.shards(key, devices)
    if not any(shard.tests for shard in history):
        raise UserError(f"the baseline has no tests of {_quoted_key(key)}; run that job with --tests")
    sizes = [Size(*size) for size in call.settings.sizes]
    if not sizes:
        sizes = _smaller_cards(devices, history[-1].memory_total_bytes)
    _refuse_clashing_names(sizes, args.shards)
    keep = [text.strip() for text in args.keep if text.strip()]
    plan = make_plan(job, history, sizes, args.shards, call.settings.prices, keep)
    for text in keep:
        if not any(text in name for name in plan.rest_reasons):
            say(f"--keep: no test's id contains {quoted(text)}")
    prepare_stdout(args.format)
    if args.format == "json":
        print(json_text(plan_json(plan)))
    else:
        print_page(args.format, plan_blocks(plan, args.top))
    return 0


def _smaller_cards(devices: str, own_total_bytes: int | None) -> list[Size]:
    """Returns the default sizes to plan for: NVIDIA cards smaller than the job's. Empty for other vendors."""
    is_nvidia = any(word in devices for word in ("NVIDIA", "Tesla"))
    if not is_nvidia or own_total_bytes is None:
        return []
    whole_cards = [size for size in NVIDIA_SIZES if not size.slice_of]
    return [size for size in whole_cards if size.usable_bytes <= own_total_bytes * _SMALLER_SHARE]


def _refuse_clashing_names(sizes: list[Size], shard_count: int) -> None:
    shard_names = map(str, range(1, shard_count + 1))
    names = [name.lower() for name in (NO_GPU, REST, *(size.label for size in sizes), *shard_names)]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"--sizes: two groups would be named {quoted(name)}")


def _choose_job(baseline: Baseline, words: str) -> tuple[str, str]:
    """Returns the key and devices of the baseline's only job that matches all of `words`."""
    jobs = baseline.history_keys()
    if not jobs:
        raise UserError(f"the baseline {baseline.name} has no runs")
    wanted = set(words.lower().split())
    matching = [job for job in jobs if all(word in " ".join(job).lower() for word in wanted)]
    # Prefer exact names: "unit" selects the job "unit" even if there is also a "unit-slow".
    if named_in_full := [job for job in matching if _is_named_in_full(job[0], wanted)]:
        matching = named_in_full
    if len(matching) == 1:
        return matching[0]
    choices = [f"{_quoted_key(key)} on {quoted(devices)}" for key, devices in matching or jobs]
    raise UserError(f"choose one of the baseline's jobs with --job: {listing(choices, 20)}")


def _is_named_in_full(key: str, words: set[str]) -> bool:
    key_words = key.lower().split()
    return bool(key_words) and words.issuperset(key_words)


def _quoted_key(key: str) -> str:
    return quoted(key or NO_NAME)
