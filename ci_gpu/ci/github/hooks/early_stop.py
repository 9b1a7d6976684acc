"""`ci-gpu github-early-stop`: the step with `command: stop`, whose outputs the job's later steps can use."""

from ci_gpu.ci.github.hooks import runner
from ci_gpu.ci.github.hooks.stop import finish_github_job, step_status
from ci_gpu.ci.integration.finish import FinishedJob, check_budget
from ci_gpu.ci.integration.milestones import reach
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.report.types import Verdict


@command("ci-gpu github-early-stop")
def main(call: Invocation) -> int:
    """Stops the sampler, writes the reports, sets the step's outputs, and returns the budget's status."""
    # Leave the flush to the post step. The endpoint is an input of the first step, which this step cannot
    # see.
    job = finish_github_job(call, flush_timeout_s=0)
    if job:
        with call.warning_on_error("cannot give the outputs"):
            runner.set_outputs(call, _outputs(job, job.write_files()))
    budget = check_budget(call, job)
    if job and budget.fails_only_by_growth:
        reach(job.latest_segment, "failed-by-growth")
    return step_status(call, job, budget)


def _outputs(job: FinishedJob, report_paths: dict[str, str]) -> dict[str, object]:
    utilization = job.report.utilization_mean
    return {
        "dir": job.directory,
        "peak-memory-bytes": job.report.memory_peak_bytes,
        "mean-utilization": None if utilization is None else round(utilization, 1),
        "report-path": report_paths["json"],
        "html-path": report_paths["html"],
        **_verdict_outputs(job.report.verdict),
    }


def _verdict_outputs(verdict: Verdict | None) -> dict[str, object]:
    if verdict is None:
        return {"verdict": None, "verdict-message": None, "retry": "false"}
    retry = "true" if verdict.retry else "false"
    return {"verdict": verdict.cause, "verdict-message": verdict.message, "retry": retry}
