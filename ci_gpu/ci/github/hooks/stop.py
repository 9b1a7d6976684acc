"""`ci-gpu github-stop`: the Action's post step, which runs even if the job failed or was cancelled."""

from ci_gpu.ci.github.hooks import runner
from ci_gpu.ci.integration.baselines import BaselineStore, named_file
from ci_gpu.ci.integration.budgets import BudgetResult, budget_status
from ci_gpu.ci.integration.finish import FinishedJob, check_budget, finish_job, read_final_settings
from ci_gpu.ci.integration.milestones import has_reached
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.settings import timeouts

_ENDED_JOB_STATUS = 70  # github-action/program.js fails the step on this status, even without a budget


@command("ci-gpu github-stop")
def main(call: Invocation) -> int:
    """Stops the sampler, writes the job's summary, saves the baseline, and returns the budget's status."""
    job = finish_github_job(call, flush_timeout_s=timeouts.HOOK_FLUSH_S[0])
    budget = check_budget(call, job)
    if job:
        if not job.is_published:
            _write_summary(call, job, budget)
        if not _has_failed_by_itself(call, job):
            job.save_baseline(budget)
    return step_status(call, job, budget)


def step_status(call: Invocation, job: FinishedJob | None, budget: BudgetResult) -> int:
    """Returns the budget's status, or fails a job that has passed although ci-gpu had to end a step."""
    status = budget_status(call, budget)
    if job and job.report.was_terminated and runner.job_status(call) not in ("failure", "cancelled"):
        call.warn("the job hung, and kill-on-stall ended it")
        return _ENDED_JOB_STATUS
    return status


def finish_github_job(call: Invocation, flush_timeout_s: float) -> FinishedJob | None:
    """Calls `finish_job` with the job's status, and with the cache if the baseline is kept there."""
    read_final_settings(call)
    store: BaselineStore | None = named_file(call)
    if runner.wants_cached_baseline(call):
        from ci_gpu.ci.github.hooks.cached_baselines import CachedBaselines

        store = CachedBaselines(call)
        call.settings = call.settings._replace(baseline=store.restored_path(store.own_key))
    return finish_job(call, store, flush_timeout_s=flush_timeout_s, job_status=runner.job_status(call))


def _write_summary(call: Invocation, job: FinishedJob, budget: BudgetResult) -> None:
    with call.warning_on_error("cannot write the job summary"):
        summary = job.publish(budget)
        if job.is_worth_a_summary(budget):
            runner.add_to_summary(call, summary)


def _has_failed_by_itself(call: Invocation, job: FinishedJob) -> bool:
    """Whether the job failed for a reason other than a `stop` step's limit on growth.

    The recording does not show this, because a `stop` step may have ended the recording before the job
    failed.
    """
    has_failed = runner.job_status(call) in ("failure", "cancelled")
    return has_failed and not has_reached(job.latest_segment, "failed-by-growth")
