"""`ci-gpu wait`: waits until the job's devices are free."""

import argparse

from ci_gpu.cli.gate.live_devices import add_condition_arguments, is_simulated, open_snapshot_reader
from ci_gpu.cli.output.answers import gate, give_answer
from ci_gpu.cli.output.devices import device_json
from ci_gpu.command.arguments import DURATION_S, argument_type
from ci_gpu.command.invocation import Invocation
from ci_gpu.gates.conditions import Conditions
from ci_gpu.gates.wait import wait
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_percent, parse_size_bytes
from ci_gpu.system.messages import say


def _parse_used_below(text: str) -> Conditions:
    if text.strip().endswith("%"):
        conditions = Conditions(used_below_percent=parse_percent(text))
    else:
        conditions = Conditions(used_below_bytes=parse_size_bytes(text))
    if 0 in (conditions.used_below_percent, conditions.used_below_bytes):
        raise UserError("nothing is below 0; with no condition, wait waits for empty devices")
    return conditions


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_condition_arguments(parser)
    parser.add_argument(
        "--used-below",
        type=argument_type(_parse_used_below),
        default=Conditions(),
        metavar="SIZE|PERCENT",
        help="wait for less memory than this in use on each device; with no condition, for empty devices",
    )
    parser.add_argument(
        "--timeout",
        type=DURATION_S,
        default="5m",
        metavar="DURATION",
        help="give up after this long; 0 looks once (default: %(default)s)",
    )


@gate("ci-gpu wait --used-below 5% --timeout 2m", ("devices",), _add_arguments)
def main(call: Invocation) -> int:
    """Answers whether all devices have met the conditions before the timeout."""
    args = call.args
    conditions = args.used_below._replace(free_bytes=args.free, max_utilization=args.max_utilization)
    if conditions == Conditions():
        conditions = Conditions(empty=True)
    with open_snapshot_reader(call) as reader:
        answer, snapshot = wait(reader, conditions, args.timeout, say)
    return give_answer(call, answer, is_simulated(snapshot), devices=list(map(device_json, snapshot.devices)))
