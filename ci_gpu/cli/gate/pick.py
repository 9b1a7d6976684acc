"""`ci-gpu pick`: chooses free devices, and holds them for a command."""

import argparse

from ci_gpu.cli.gate.live_devices import add_condition_arguments, is_simulated, open_snapshot_reader
from ci_gpu.cli.output.answers import gate, give_answer
from ci_gpu.cli.output.devices import device_json
from ci_gpu.command.arguments import COUNT, SHARE, add_command_argument
from ci_gpu.command.invocation import Invocation
from ci_gpu.gates.holds import DEFAULT_LOCK_DIR, Holds
from ci_gpu.gates.masks import mask_for, masked_environment
from ci_gpu.gates.pick import DEFAULT_BALANCE, PickRequest, PickResult, choose
from ci_gpu.sampler.supervisor.snapshot import Snapshot


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=COUNT, required=True, metavar="N", help="how many devices")
    add_condition_arguments(parser)
    parser.set_defaults(free=0)  # any amount will do, but it must be known
    parser.add_argument(
        "--balance",
        type=SHARE,
        default=DEFAULT_BALANCE,
        metavar="RATIO",
        help="the least free memory in the set, as a share of the most (default: %(default)s)",
    )
    add_command_argument(parser, required=False)


@gate("ci-gpu pick --count 2 --free 40GiB -- pytest tests/distributed", ("devices", "locks"), _add_arguments)
def main(call: Invocation) -> int:
    """Runs the command on the chosen devices. Without a command it prints their mask, and holds nothing."""
    args = call.args
    request = PickRequest(args.count, args.free, args.max_utilization, args.balance)
    with open_snapshot_reader(call) as reader:
        snapshot = reader.look()
    devices = [state.device for state in snapshot.devices]
    with Holds(call.settings.lock_dir or DEFAULT_LOCK_DIR, call.environ) as holds:
        with holds.taking_turn(devices) as held_by_others:
            picked = choose(snapshot, request, held_by_others)
            to_hold = picked.devices if call.job_argv else ()
            holds.keep_only(to_hold)
        status = _answer(call, picked, snapshot)
        if not to_hold:
            return status
        environ = masked_environment(call.environ, picked.devices, devices) | holds.share_with_children()
        status = call.job.run(call.job_argv, environ, holds.keep_for)
    call.job.follow_interrupt()
    return status


def _answer(call: Invocation, picked: PickResult, snapshot: Snapshot) -> int:
    """Prints the answer, and also the mask if stdout is not otherwise in use. Returns the exit status."""
    variable, mask = mask_for(picked.devices) if picked.devices else (None, None)
    is_stdout_free = not call.job_argv and call.args.format != "json"
    if mask and is_stdout_free:
        print(mask)
    states = {state.device.uuid: state for state in snapshot.devices}
    devices = [device_json(states[device.uuid]) for device in picked.devices]
    return give_answer(
        call, picked.answer, is_simulated(snapshot), variable=variable, mask=mask, devices=devices
    )
