"""`ci-gpu watch`: samples in the foreground until another process exits."""

import argparse
import os

from ci_gpu.command import no_effect
from ci_gpu.command.arguments import PID
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.sampler.supervisor.launch import HeadStart
from ci_gpu.sidecar.location import directory_for
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.sidecar.watched import find_running
from ci_gpu.system.clock import Clock
from ci_gpu.system.garbage import lasting_imports


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=PID, metavar="PID", help="the job's process; 0 for none")


@command(
    "ci-gpu watch $$ &\npytest tests/\nkill $! && wait $!",
    (*SAMPLER_GROUPS, "baseline"),
    _add_arguments,
    inside_jobs=True,
)
def main(call: Invocation) -> int:
    """Runs the sidecar in this process, until the watched process exits or a signal arrives."""
    if call.settings.disabled:
        return 0
    no_effect.tell_unused_test_settings(
        call, "'watch' cannot reach the job's Python; use 'run', or 'start --env'"
    )
    no_effect.tell_unused_sampler_settings(call)
    # Install the signal handlers before the slow imports, so that an early signal causes a clean exit.
    signals = StopSignals(call.exit_status)
    watched = find_running(call.args.pid)
    head_start = HeadStart(call.settings, call.environ)
    with lasting_imports():
        from ci_gpu.sidecar.directory import Busy
        from ci_gpu.sidecar.session import Session

    directory = directory_for(call.args.pid or os.getppid(), call.settings, call.environ)
    plan = plan_session(directory, call.settings, call.environ, watched)._replace(wait_for_predecessor=True)
    try:
        Session(plan, Clock(), call.warn).run(signals, head_start)
    except Busy:
        raise UserError(f"{directory} has a live sampler already; give another --dir for a second") from None
    return call.exit_status()
