"""Starts a job's sampler in the background, for `ci-gpu start` and for the integrations."""

from ci_gpu.command.invocation import Invocation
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, find_sampler, start_sampler
from ci_gpu.sidecar.detached import Sidecar
from ci_gpu.sidecar.location import directory_for, named_directory
from ci_gpu.sidecar.plan import SessionPlan, Starter
from ci_gpu.sidecar.watched import calling_shell_pid, find_running


def start_in_background(
    call: Invocation, pid: int | None, *, joins_enclosing: bool, started_by: Starter = "caller"
) -> Sampling:
    """Starts a sampler that exits when a given process does, unless the job already has a sampler.

    `pid` is the process to watch: 0 for none, and None for the calling shell. If `joins_enclosing` is true,
    then outside CI a sampler that watches an ancestor of this process counts as the job's sampler.
    """
    settings = call.settings
    watched = find_running(calling_shell_pid() if pid is None else pid)
    owner_pid = pid or calling_shell_pid()  # outside CI, the recording is named after this process
    if not joins_enclosing and not named_directory(settings, call.environ):
        settings = settings._replace(directory=directory_for(owner_pid, settings, call.environ))
    sampling = find_sampler(settings, call.environ, watched, owner_pid)
    if settings.disabled or sampling.sampler:
        return sampling
    prepare_files(sampling.plan)
    timeout_s = timeouts.FIRST_SAMPLE_IF_STRICT_S if settings.strict else timeouts.FIRST_SAMPLE_IN_START_S
    sampling = start_sampler(
        sampling.plan._replace(started_by=started_by), call.warn, first_sample_s=timeout_s
    )
    if _has_failed_silently(sampling.sidecar):
        call.warn("the sampler did not start")
    return sampling


def prepare_files(plan: SessionPlan) -> None:
    """Writes ci-gpu's own files before the sampler starts, which would count them as the job's disk use."""
    if plan.has_own_devices:  # Its folder is not known yet, and the job's other sampler is counting.
        return
    settings = plan.settings
    if settings.tests or settings.python_hook or settings.plan_group:
        from ci_gpu.pytest_plugin.inject import copy_plugin_in_advance

        copy_plugin_in_advance(plan.directory, plan.environ)


def _has_failed_silently(sidecar: Sidecar | None) -> bool:
    if sidecar is None:  # another sampler started first, and this command joined it
        return False
    return "locked" not in sidecar.stages and not sidecar.has_warned
