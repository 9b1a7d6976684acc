"""What `wait` and `pick` share."""

import argparse

from ci_gpu.cli.arguments import PERCENT
from ci_gpu.cli.common import Invocation, argument_type
from ci_gpu.cli.gate import BadUsage
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_size_bytes
from ci_gpu.sampler.supervisor.snapshot import Snapshot, SnapshotReader


def add_needs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--free",
        type=argument_type(parse_size_bytes),
        metavar="SIZE",
        help="the least free memory on each device",
    )
    parser.add_argument(
        "--max-utilization",
        type=PERCENT,
        metavar="N",
        help="the highest utilization of each device, in percent",
    )


def open_snapshot_reader(call: Invocation) -> SnapshotReader:
    try:
        return SnapshotReader(call.settings, call.environ, optional_s=0.5)
    except UserError as error:
        raise BadUsage(str(error)) from None


def is_simulated(snapshot: Snapshot) -> bool:
    return any(state.device.source == "simulated" for state in snapshot.devices)
