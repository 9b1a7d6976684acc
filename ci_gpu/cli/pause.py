"""`ci-gpu pause`: lets go of the driver while a command runs."""

import contextlib

from ci_gpu.cli.common import JOB_GROUPS, Invocation, add_command_argument, command
from ci_gpu.sidecar.client import paused
from ci_gpu.sidecar.location import directory_to_control, jobs_samplers


@command("ci-gpu pause -- sudo nvidia-smi --gpu-reset", JOB_GROUPS, add_command_argument, inside_jobs=True)
def main(call: Invocation) -> int:
    job = call.job
    with contextlib.ExitStack() as stack:
        with call.surviving("cannot pause the sampler"):
            directory = directory_to_control(call.settings, call.environ)
            for sampler in jobs_samplers(directory, call.environ) if directory else ():
                stack.enter_context(paused(sampler, call.warn))
        status = job.run(call.args.command, call.environ)
    job.follow_interrupt()
    return status or call.status()
