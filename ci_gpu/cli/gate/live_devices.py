"""Code shared by `wait` and `pick`, the gates that read the devices directly."""

import argparse

from ci_gpu.cli.output.answers import BadUsage
from ci_gpu.command.arguments import PERCENT, SIZE_BYTES
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.sampler.supervisor.snapshot import Snapshot, SnapshotReader


def add_condition_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--free` and `--max-utilization`."""
    parser.add_argument(
        "--free", type=SIZE_BYTES, metavar="SIZE", help="the least free memory on each device"
    )
    parser.add_argument(
        "--max-utilization",
        type=PERCENT,
        metavar="N",
        help="the highest utilization of each device, in percent",
    )


def open_snapshot_reader(call: Invocation) -> SnapshotReader:
    """Opens the job's devices. Invalid settings are reported as bad usage rather than as "cannot tell"."""
    try:
        # A gate does not need sensors or inventory, so spend little time on them.
        return SnapshotReader(call.settings, call.environ, optional_s=0.5)
    except UserError as error:
        raise BadUsage(str(error)) from None


def is_simulated(snapshot: Snapshot) -> bool:
    """Whether any of the devices is simulated."""
    return any(state.device.source == "simulated" for state in snapshot.devices)
