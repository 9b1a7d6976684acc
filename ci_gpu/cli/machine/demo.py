"""`ci-gpu demo`: runs the whole pipeline on simulated devices."""

import os
import sys
import time

from ci_gpu.analysis.build_report import build_report
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.report.formats.terminal import print_summary
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import paused, start_sampler, stop_sampler
from ci_gpu.sidecar.location import default_root
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.messages import say

_INTERVAL_S = 0.1
# Each phase's name and duration, timed to match the simulated load. The pause comes after the phases, because
# resuming starts a new probe, which restarts the simulated load.
_PHASES_S = (("set up", 0.9), ("load model", 0.9), ("train", 2.7), ("evaluate", 0.8))
_PAUSE_S = 0.4


@command("ci-gpu demo --endpoint http://localhost:4318", ("general", "endpoint", "spans", "findings"))
def main(call: Invocation) -> int:
    """Records a simulated job with four phases and a pause, and prints its summary."""
    directory = _directory(call)
    settings = call.settings._replace(sources=("simulated",), interval_s=_INTERVAL_S)
    plan = plan_session(directory, settings, call.environ, WatchedProcess.find(os.getpid()))
    sampling = start_sampler(
        plan, call.warn, first_sample_s=timeouts.FIRST_SAMPLE_IF_STRICT_S, marks_beginning=False
    )
    if not (sampling.sidecar and sampling.sampler):
        raise UserError(f"cannot start a sampler in {directory}")
    say("sampling two simulated GPUs for six seconds")
    for name, seconds in _PHASES_S:
        sampling.send("phase", name)
        time.sleep(seconds)
    sampling.send("phase", "reset")
    with paused(sampling.sampler, call.warn):
        time.sleep(_PAUSE_S)
    time.sleep(_PAUSE_S)
    stop_sampler(sampling.sampler, 0, call.warn)
    print_summary(build_report(sampling.segments(), settings), call.environ, sys.stdout, is_whole=True)
    say(f"for other formats: ci-gpu report {directory} --format html --output report.html")
    return 0


def _directory(call: Invocation) -> str:
    """Returns the directory for the demo's recording.

    A directory that is already in use is accepted only from the `--dir` flag, so that simulated samples do
    not end up in a real job's recording by accident.
    """
    directory = call.settings.directory
    if directory:
        is_in_use = os.path.isdir(directory) and bool(os.listdir(directory))
        if call.args.directory or not is_in_use:
            return directory
    return os.path.join(default_root(call.environ), f"demo-{os.getpid()}-{int(time.time())}")
