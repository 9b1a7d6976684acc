"""`ci-gpu pause`: releases the driver while a command runs."""

import contextlib

from ci_gpu.command.arguments import add_command_argument
from ci_gpu.command.definition import JOB_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.sidecar.client import paused
from ci_gpu.sidecar.location import directory_to_control, jobs_samplers


@command("ci-gpu pause -- sudo nvidia-smi --gpu-reset", JOB_GROUPS, add_command_argument, inside_jobs=True)
def main(call: Invocation) -> int:
    """Runs the command while all of the job's samplers are paused, and passes its exit status on."""
    job = call.job  # from this first access on, signals are held for the job's command
    with contextlib.ExitStack() as pauses:
        with call.warning_on_error("cannot pause the sampler"):
            directory = directory_to_control(call.settings, call.environ)
            samplers = jobs_samplers(directory, call.environ) if directory else []
            for sampler in samplers:
                pauses.enter_context(paused(sampler, call.warn))
        status = job.run(call.job_argv, call.environ)
    job.follow_interrupt()
    return call.exit_status(status)
