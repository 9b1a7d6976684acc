"""`ci-gpu buildkite-stop`: the post-command hook, and without --check the pre-exit hook."""

import argparse

from ci_gpu.ci.buildkite.hooks.annotation import annotate, has_upload_to_try
from ci_gpu.ci.buildkite.hooks.plugin_options import option_variables
from ci_gpu.ci.integration.baselines import named_file
from ci_gpu.ci.integration.budgets import NO_BUDGET, BudgetResult, budget_status
from ci_gpu.ci.integration.finish import FinishedJob, check_budget, finish_job, read_final_settings
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.node_fault import retry_status
from ci_gpu.model.job import STATUS_OF_ENDED_JOB
from ci_gpu.settings import timeouts

_DIED_OF_A_SIGNAL = "-1"  # the status that the agent reports for a command killed by a signal
_STATUSES_AFTER_A_SIGNAL = (_DIED_OF_A_SIGNAL, "130", "137", "143")  # SIGINT, SIGKILL and SIGTERM


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also check the budget, if there is one")
    parser.add_argument("--status-file", help="gets the status that replaces the command's, if any")


@command("ci-gpu buildkite-stop --check", add_arguments=_add_arguments, more_variables=option_variables)
def main(call: Invocation) -> int:
    """Stops the sampler, annotates the build, saves the baseline, and returns the budget's status."""
    command_status = call.environ.get("BUILDKITE_COMMAND_EXIT_STATUS", "").strip()
    job_status = _job_status(call, command_status)
    # A cancelled job gets shorter timeouts, because the command and all later hooks share a few seconds.
    may_be_cancelled = job_status in ("cancelled", "timed_out") or command_status in _STATUSES_AFTER_A_SIGNAL
    read_final_settings(call)
    job = finish_job(
        call,
        named_file(call),
        flush_timeout_s=timeouts.HOOK_FLUSH_S[may_be_cancelled],
        exit_status=int(command_status) if command_status.isdecimal() else None,
        job_status=job_status,
    )
    budget = check_budget(call, job) if call.args.check else NO_BUDGET
    if job is None:
        return budget_status(call, budget)
    if _has_more_to_say(call, job, budget):
        with call.warning_on_error("cannot annotate"):
            annotate(call, job, budget, may_be_cancelled)
    if call.args.check:
        job.save_baseline(budget)
    if call.args.status_file:
        status = None if may_be_cancelled else retry_status(call, job.report)
        if status is None and command_status == "0" and job.report.was_terminated:
            status = STATUS_OF_ENDED_JOB
        if status:
            _write_status(call, status, call.args.status_file)
    return budget_status(call, budget)


def _job_status(call: Invocation, command_status: str) -> str | None:
    """Returns the job's status where the exit status does not show it, or else None.

    Exit status 137 alone does not mean "cancelled", because the host may have run out of memory.
    """
    if call.environ.get("BUILDKITE_JOB_TIMED_OUT") == "true":
        return "timed_out"
    if call.environ.get("BUILDKITE_JOB_CANCELLED") == "true":
        return "cancelled"
    return "failure" if command_status == _DIED_OF_A_SIGNAL else None


def _has_more_to_say(call: Invocation, job: FinishedJob, budget: BudgetResult) -> bool:
    """Whether this hook should annotate.

    A later annotation replaces the earlier one, so it is made only if it adds information.
    """
    if not job.is_published:
        return True
    return budget is not NO_BUDGET or has_upload_to_try(call, job)


def _write_status(call: Invocation, status: int, path: str) -> None:
    with call.warning_on_error("cannot set the exit status"), open(path, "w") as file:
        file.write(str(status))
