"""`ci-gpu pick`: chooses free devices, and holds them for a command."""

import argparse

from ci_gpu.cli.arguments import COUNT, SHARE
from ci_gpu.cli.common import Invocation, add_command_argument
from ci_gpu.cli.device_view import device_json
from ci_gpu.cli.gate import gate, give_answer
from ci_gpu.cli.gate_devices import add_needs, is_simulated, open_snapshot_reader
from ci_gpu.gates.holds import DEFAULT_LOCK_DIR, Holds
from ci_gpu.gates.masks import mask_for, masked_environment
from ci_gpu.gates.pick import Choice, Order, choose
from ci_gpu.sampler.supervisor.snapshot import Snapshot


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=COUNT, required=True, metavar="N", help="how many devices")
    add_needs(parser)
    parser.add_argument(
        "--balance",
        type=SHARE,
        default=Order(1).balance,
        metavar="RATIO",
        help="the least free memory in the set, as a share of the most (default: %(default)s)",
    )
    add_command_argument(parser, required=False)


@gate("ci-gpu pick --count 2 --free 40GiB -- pytest tests/distributed", ("devices", "locks"), _add_arguments)
def main(call: Invocation) -> int:
    args = call.args
    order = Order(args.count, args.free or 0, args.max_utilization, args.balance)
    with open_snapshot_reader(call) as reader:
        snapshot = reader.look()
    devices = [state.device for state in snapshot.devices]
    with Holds(call.settings.lock_dir or DEFAULT_LOCK_DIR, call.environ) as holds:
        with holds.taking_turn(devices) as held:
            choice = choose(snapshot, order, held)
            holds.keep_only(choice.devices if args.command else ())
        status = _answer(call, choice, snapshot)
        if not (choice.devices and args.command):
            return status
        environ = masked_environment(call.environ, choice.devices, devices) | holds.share_with_children()
        status = call.job.run(args.command, environ, holds.keep_for)
    call.job.follow_interrupt()
    return status


def _answer(call: Invocation, choice: Choice, snapshot: Snapshot) -> int:
    variable, mask = mask_for(choice.devices) if choice.devices else (None, None)
    if mask and not (call.args.command or call.args.format == "json"):
        print(mask)
    chosen = [state for device in choice.devices for state in snapshot.devices if state.device is device]
    details = {"variable": variable, "mask": mask, "devices": list(map(device_json, chosen))}
    return give_answer(call, choice.answer, is_simulated(snapshot), **details)
