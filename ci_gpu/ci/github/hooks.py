"""The steps of the GitHub Action. github-action/ turns their stderr into an annotation."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from ci_gpu.cli.common import Invocation, command
from ci_gpu.cli.hooks.job import add_pid, begin, has_reached, is_cached, option, own_key, reach, variable_for
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import resolve_settings
from ci_gpu.system import procfs

if TYPE_CHECKING:
    from ci_gpu.report.types import Verdict

_SHELLS = ("sh", "ash", "dash", "bash")


@command("ci-gpu github-start --pid $PPID", add_arguments=add_pid)
def start(call: Invocation) -> int:
    # The runner's worker lasts as long as the job. A shell around the step ends with the step, and
    # in a `container:` job the worker cannot be seen.
    worker_pid = next((p.pid for p in procfs.ancestry(call.args.pid) if p.name not in _SHELLS), 0)
    environ = call.environ
    if is_cached(call):
        from ci_gpu.cli.hooks.baselines import CANNOT_RESTORE, restore, restored_path

        with call.surviving(CANNOT_RESTORE):
            restore(call, own_key(call))
        environ = {**environ, variable_for("baseline"): restored_path(call, own_key(call))}
    variables = begin(call, worker_pid, environ)
    if not variables:
        return 1
    _assign(call, "GITHUB_ENV", variables)
    _assign(call, "GITHUB_OUTPUT", {"dir": variables["CI_GPU_DIR"]})
    return 0


@command("ci-gpu github-early-stop")
def early_stop(call: Invocation) -> int:
    from ci_gpu.cli.hooks.budgets import budget_status, check_budget
    from ci_gpu.cli.hooks.ending import end_job

    # The post step flushes, since the endpoint is among the first step's inputs.
    if ending := end_job(call, flush_timeout_s=0, job_status=_job_status(call)):
        with call.surviving("cannot give the outputs"):
            paths = ending.write_files()
            mean = ending.report.utilization_mean
            outputs = {
                "dir": ending.directory,
                "peak-memory-bytes": ending.report.memory_peak_bytes,
                "mean-utilization": None if mean is None else round(mean, 1),
                "report-path": paths["json"],
                "html-path": paths["html"],
            }
            _assign(call, "GITHUB_OUTPUT", outputs | _verdict_outputs(ending.report.verdict))
    budget = check_budget(call, ending)
    if ending and budget and budget.status and not budget.fails_beyond_growth:
        reach(ending.latest, "failed-by-growth")
    return budget_status(call, budget)


@command("ci-gpu github-stop")
def stop(call: Invocation) -> int:
    from ci_gpu.cli.hooks.budgets import budget_status, check_budget
    from ci_gpu.cli.hooks.ending import end_job

    ending = end_job(call, flush_timeout_s=timeouts.HOOK_FLUSH_S[0], job_status=_job_status(call))
    budget = check_budget(call, ending)
    if ending and not ending.is_published:
        with call.surviving("cannot write the job summary"):
            summary = ending.publish(budget)
            if ending.is_worth_a_summary(budget):
                _append(call, "GITHUB_STEP_SUMMARY", summary)
    # The job may have failed since a `stop` step, or by that step's own limit on growth.
    if ending and (
        _job_status(call) not in ("failure", "cancelled") or has_reached(ending.latest, "failed-by-growth")
    ):
        ending.save_baseline(budget)
    return budget_status(call, budget)


@command("ci-gpu github-overview")
def build_overview(call: Invocation) -> int:
    """For a build's last job, which has the other jobs' reports."""
    from ci_gpu.cli.hooks import baselines
    from ci_gpu.cli.hooks.budgets import budget_status, check_build
    from ci_gpu.fleet.collect import collect
    from ci_gpu.fleet.overview import MOST_ROWS, overview, overview_blocks
    from ci_gpu.fleet.page import as_markdown, as_text

    names = ("price-per-hour",) if is_cached(call) else ("price-per-hour", "baseline")
    call.settings = resolve_settings(call.environ, {}, names, call.warn)
    collected = collect(option(call, "reports").splitlines() or ["."], call.warn, whole=True)
    if not collected.reports:
        raise UserError("there is no overview: no report could be read")
    has_baseline = is_cached(call) or call.settings.baseline
    compare = partial(baselines.compare, call, is_whole_build=True) if has_baseline else None
    page = overview(collected, call.settings.prices, compare)
    blocks = list(overview_blocks(page, MOST_ROWS))
    print(as_text(blocks), flush=True)
    for _, against in page.groups:
        if against and against.problem and not against.is_missing:
            call.warn(against.problem)
    budget = check_build(call, page)  # before a shared file gains this build
    with call.surviving("cannot write the job summary"):
        answer = f"{budget.markdown()}\n" if budget else ""
        _append(call, "GITHUB_STEP_SUMMARY", f"### ci-gpu: overview\n\n{answer}{as_markdown(blocks)}\n")
    baselines.save(call, collected.reports)
    return budget_status(call, budget)


def _job_status(call: Invocation) -> str:
    return option(call, "github-job-status").lower()


def _verdict_outputs(verdict: "Verdict | None") -> dict[str, object]:
    return {
        "verdict": verdict and verdict.cause,
        "verdict-message": verdict and verdict.message,
        "retry": str(bool(verdict and verdict.retry)).lower(),
    }


def _assign(call: Invocation, file_variable: str, values: Mapping[str, object]) -> None:
    end = os.urandom(16).hex()  # so that no value can close its own block
    blocks = (f"{name}<<{end}\n{'' if value is None else value}\n{end}\n" for name, value in values.items())
    _append(call, file_variable, "".join(blocks))


def _append(call: Invocation, file_variable: str, text: str) -> None:
    with open(call.environ[file_variable], "a", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
