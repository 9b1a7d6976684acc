"""`ci-gpu wait`: waits until the job's devices are free."""

import argparse

from ci_gpu.cli.common import Invocation, argument_type
from ci_gpu.cli.device_view import device_json
from ci_gpu.cli.gate import gate, give_answer
from ci_gpu.cli.gate_devices import add_needs, is_simulated, open_snapshot_reader
from ci_gpu.gates.needs import Needs
from ci_gpu.gates.wait import wait
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_duration_s, parse_percent, parse_size_bytes
from ci_gpu.system.messages import say


def _parse_used_below(text: str) -> Needs:
    if text.strip().endswith("%"):
        needs = Needs(used_below_percent=parse_percent(text))
    else:
        needs = Needs(used_below_bytes=parse_size_bytes(text))
    if not (needs.used_below_percent or needs.used_below_bytes):
        raise UserError("nothing is below 0; with no condition, wait waits for empty devices")
    return needs


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_needs(parser)
    parser.add_argument(
        "--used-below",
        type=argument_type(_parse_used_below),
        default=Needs(),
        metavar="SIZE|PERCENT",
        help="wait for less memory than this in use on each device; with no condition, for empty devices",
    )
    parser.add_argument(
        "--timeout",
        type=argument_type(parse_duration_s),
        default="5m",
        metavar="DURATION",
        help="give up after this long; 0 looks once (default: %(default)s)",
    )


@gate("ci-gpu wait --used-below 5% --timeout 2m", ("devices",), _add_arguments)
def main(call: Invocation) -> int:
    args = call.args
    needs = args.used_below._replace(free_bytes=args.free, max_utilization=args.max_utilization)
    with open_snapshot_reader(call) as reader:
        decided, snapshot = wait(reader, Needs(empty=True) if needs == Needs() else needs, args.timeout, say)
    return give_answer(
        call, decided, is_simulated(snapshot), devices=list(map(device_json, snapshot.devices))
    )
