"""Puts a job's summary on the build's page, and uploads its reports, through `buildkite-agent`."""

import os
import subprocess

from ci_gpu.ci.identity import identify_job
from ci_gpu.ci.integration.budgets import BudgetResult
from ci_gpu.ci.integration.finish import FinishedJob
from ci_gpu.ci.integration.milestones import has_reached, reach
from ci_gpu.ci.integration.options import is_on
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats.markdown_text import code
from ci_gpu.report.types import Report
from ci_gpu.settings import timeouts

_MAX_CONTEXT_CHARACTERS = 100


def annotate(call: Invocation, job: FinishedJob, budget: BudgetResult, may_be_cancelled: bool) -> None:
    """Prints the summary, uploads the reports if requested, and creates the job's annotation."""
    identity = identify_job(call.environ, name=call.settings.job_name)
    # Annotations and `artifact://` links are shared by the whole build, so each job needs a unique name.
    unique_name = f"ci-gpu-{identity.id}"
    body = f"[{code(identity.name or 'Job')}](#{identity.id})\n\n{job.publish(budget)}"
    if is_on(call, "artifact"):
        reach(job.latest_segment, "upload-tried")
        with call.warning_on_error("cannot upload the reports"):
            body += _upload_reports(call, job, unique_name, timeouts.HOOK_UPLOAD_S[may_be_cancelled])
    if job.is_worth_a_summary(budget):
        context = unique_name[:_MAX_CONTEXT_CHARACTERS]
        arguments = ["annotate", "--context", context, "--style", _style(job.report, budget)]
        _run_agent(call, arguments, job.directory, timeouts.HOOK_ANNOTATE_S[may_be_cancelled], stdin=body)


def has_upload_to_try(call: Invocation, job: FinishedJob) -> bool:
    """Whether the reports are wanted as artifacts, and no earlier hook has tried to upload them."""
    return is_on(call, "artifact") and not has_reached(job.latest_segment, "upload-tried")


def _upload_reports(call: Invocation, job: FinishedJob, stem: str, timeout_s: float) -> str:
    """Uploads the JSON and HTML reports. Returns a paragraph of links to them, or nothing if that failed."""
    names = {format_name: os.path.basename(path) for format_name, path in job.write_files(stem).items()}
    if not _run_agent(call, ["artifact", "upload", ";".join(names.values())], job.directory, timeout_s):
        return ""
    links = [
        f'<a href="artifact://{name}">{format_name.upper()} report</a>' for format_name, name in names.items()
    ]
    return f"\n{', '.join(links)}\n"


def _style(report: Report, budget: BudgetResult) -> str:
    if report.verdict or budget.has_failed:
        return "error"
    levels = {finding.level for finding in report.findings}
    if "error" in levels:
        return "error"
    return "warning" if "warning" in levels else "info"


def _run_agent(
    call: Invocation, arguments: list[str], folder: str, timeout_s: float, stdin: str = ""
) -> bool:
    """Runs `buildkite-agent` in a folder, and returns whether it succeeded. A failure is a warning."""
    try:
        done = subprocess.run(
            ["buildkite-agent", *arguments],
            env=call.environ,
            cwd=folder,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        failure = f"not done after {timeout_s:g} s"
    except OSError as error:
        failure = f"cannot run it: {error.strerror}"
    else:
        if done.returncode == 0:
            return True
        failure = plain(done.stdout + done.stderr).strip() or f"status {done.returncode}"
    call.warn(f"'buildkite-agent {arguments[0]}' failed: {failure}")
    return False
