"""`ci-gpu watch`: samples in this process until another ends."""

import argparse
import os

from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, command, parse_pid
from ci_gpu.model.errors import UserError
from ci_gpu.sidecar.location import directory_for
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.sidecar.watched import find_running
from ci_gpu.system.clock import Clock


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=parse_pid, metavar="PID", help="the job's process; 0 for none")


@command(
    "ci-gpu watch $$ &\npytest tests/\nkill $! && wait $!",
    (*SAMPLER_GROUPS, "baseline"),
    _add_arguments,
    inside_jobs=True,
    samples=True,
)
def main(call: Invocation) -> int:
    if call.settings.disabled:
        return 0
    signals = StopSignals(call.status)  # before the slow imports, so that an early signal ends it cleanly

    from ci_gpu.sidecar.directory import Busy
    from ci_gpu.sidecar.session import Session

    watched = find_running(call.args.pid)
    directory = directory_for(call.args.pid or os.getppid(), call.settings, call.environ)
    plan = plan_session(directory, call.settings, call.environ, watched)._replace(wait_for_predecessor=True)
    try:
        Session(plan, Clock(), call.warn).run(signals)
    except Busy:
        raise UserError(f"{directory} has a live sampler already; give another --dir for a second") from None
    return call.status()
