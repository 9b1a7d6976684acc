"""`ci-gpu github-start`: the Action's first step."""

from collections.abc import Mapping

from ci_gpu.ci.github.hooks import runner
from ci_gpu.ci.integration.begin import begin_job
from ci_gpu.command.arguments import add_job_pid_argument
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.system import procfs

_SHELLS = ("sh", "ash", "dash", "bash")


@command("ci-gpu github-start --pid $PPID", add_arguments=add_job_pid_argument)
def main(call: Invocation) -> int:
    """Restores the baseline, starts the sampler, and passes its variables on to the job's later steps."""
    worker_pid = _worker_pid(call.args.pid)
    environ = _with_restored_baseline(call) if runner.wants_cached_baseline(call) else call.environ
    variables = begin_job(call, worker_pid, environ, own_options=("github-matrix",))
    if not variables:
        return 1
    runner.export_variables(call, variables)
    runner.set_outputs(call, {"dir": variables["CI_GPU_DIR"]})
    return 0


def _worker_pid(parent_pid: int) -> int:
    """Returns the pid of the runner's worker process, which lives as long as the job.

    Shells that wrap the step are skipped, because they exit with the step. Returns 0 in a `container:` job,
    where the worker is not visible.
    """
    ancestors = procfs.ancestry(parent_pid)
    return next((process.pid for process in ancestors if process.name not in _SHELLS), 0)


def _with_restored_baseline(call: Invocation) -> Mapping[str, str]:
    from ci_gpu.ci.github.hooks.cached_baselines import CANNOT_RESTORE, CachedBaselines

    store = CachedBaselines(call)
    with call.warning_on_error(CANNOT_RESTORE):
        store.restore(store.own_key)
    return {**call.environ, "CI_GPU_BASELINE": store.restored_path(store.own_key)}
