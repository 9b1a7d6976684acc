"""The Buildkite hooks."""

import argparse
import json
import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ci_gpu.ci.buildkite.oidc import LIFETIME_S
from ci_gpu.ci.identity import identify_job, trace_parent
from ci_gpu.cli.common import Invocation, command
from ci_gpu.cli.hooks.job import add_pid, begin, has_reached, is_on, reach, variable_for
from ci_gpu.cli.node_fault import retry_status
from ci_gpu.gates.budget import BUDGET_OPTIONS
from ci_gpu.model.plain_text import plain
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import SETTINGS

if TYPE_CHECKING:
    from ci_gpu.cli.hooks.budgets import Checked
    from ci_gpu.cli.hooks.ending import Ending


_SIGNALLED = ("-1", "130", "137", "143")


def option_variables(environ: Mapping[str, str]) -> dict[str, str]:
    texts = {name: _as_text(value) for name, value in _options(environ).items() if value is not None}
    variables = {variable_for(name): text for name, text in texts.items() if text and _is_option(name)}
    if audience := (variables.get("CI_GPU_OIDC_AUDIENCE") or environ.get("CI_GPU_OIDC_AUDIENCE", "")).strip():
        request = f"buildkite-agent oidc request-token --audience {shlex.quote(audience)}"
        variables.setdefault("CI_GPU_TOKEN_COMMAND", f"{request} --lifetime {LIFETIME_S}")
    return variables


def _options(environ: Mapping[str, str]) -> dict[str, object]:
    """From the JSON, since the names of the agent's own variables for them depend on the plugin's address."""
    try:
        options = json.loads(environ.get("BUILDKITE_PLUGIN_CONFIGURATION", ""))
    except ValueError:  # the agent's own hooks have none
        return {}
    return options if isinstance(options, dict) else {}


def _is_option(name: str) -> bool:
    known = (
        *(setting.name for setting in (*SETTINGS, *BUDGET_OPTIONS)),
        "artifact",
        "oidc-audience",
        "save-baseline",
    )
    return variable_for(name) in map(variable_for, known)


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


@command('eval "$(ci-gpu buildkite-start --pid $PPID)"', add_arguments=add_pid)
def start(call: Invocation) -> int:
    """Prints the exports for the hook to evaluate."""
    # By default the agent does not hold them against plugin.yml, and a misspelt budget would check nothing.
    if strange := [name for name in _options(call.environ) if not _is_option(name)]:
        call.warn(f"ignoring options that the plugin does not have: {', '.join(strange)}")
    variables = begin(call, call.args.pid, _with_the_jobs_parent(call.environ))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0 if variables else 1


def _with_the_jobs_parent(environ: Mapping[str, str]) -> Mapping[str, str]:
    """In a hook, TRACEPARENT is the hook's own short span. The job's is better, if it is in that trace."""
    without = {**environ, "TRACEPARENT": ""}
    hooks, jobs = (trace_parent(candidate, "auto", lambda _: None) for candidate in (environ, without))
    return without if hooks and jobs and hooks.trace_id == jobs.trace_id else environ


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also check the budget, if there is one")
    parser.add_argument("--status-file", help="gets the status that exit-on-node-fault gives the job, if any")


@command("ci-gpu buildkite-stop --check", add_arguments=_add_check)
def stop(call: Invocation) -> int:
    from ci_gpu.cli.hooks.budgets import budget_status, check_budget
    from ci_gpu.cli.hooks.ending import end_job

    status = call.environ.get("BUILDKITE_COMMAND_EXIT_STATUS", "").strip()
    is_cancelled = status in _SIGNALLED or call.environ.get("BUILDKITE_JOB_CANCELLED") == "true"
    exit_status = int(status) if status.isdecimal() else None
    # A status of 137 may as well be the host's lack of memory.
    job_status = "cancelled" if call.environ.get("BUILDKITE_JOB_CANCELLED") == "true" else None
    job_status = job_status or ("failure" if status == "-1" else None)  # the command died of a signal
    ending = end_job(
        call,
        flush_timeout_s=timeouts.HOOK_FLUSH_S[is_cancelled],
        exit_status=exit_status,
        job_status=job_status,
    )
    budget = check_budget(call, ending) if call.args.check else None
    # A later hook's annotation replaces the first, so it is made only if it has more to say.
    if ending and (not ending.is_published or budget or _owes_upload(call, ending)):
        with call.surviving("cannot annotate"):
            _annotate(call, ending, budget, is_cancelled)
    if ending and call.args.check:
        ending.save_baseline(budget)
    if ending and call.args.status_file and not is_cancelled and (retry := retry_status(call, ending.report)):
        with call.surviving("cannot set the exit status"), open(call.args.status_file, "w") as file:
            file.write(str(retry))
    return budget_status(call, budget)


def _owes_upload(call: Invocation, ending: "Ending") -> bool:
    return is_on(call, "artifact") and not has_reached(ending.latest, "upload-tried")


def _annotate(call: Invocation, ending: "Ending", budget: "Checked | None", is_cancelled: bool) -> None:
    from ci_gpu.report.formats.markdown_text import code

    def agent(args: list[str], timeout_s: float, stdin: str = "") -> bool:
        try:
            done = subprocess.run(
                ["buildkite-agent", *args],
                env=call.environ,
                cwd=ending.directory,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
            )
            failure = done.returncode and (
                plain(done.stdout + done.stderr).strip() or f"status {done.returncode}"
            )
        except subprocess.TimeoutExpired:
            failure = f"not done after {timeout_s:g} s"
        except OSError as error:
            failure = f"cannot run it: {error.strerror}"
        if failure:
            call.warn(f"'buildkite-agent {args[0]}' failed: {failure}")
        return not failure

    job = identify_job(call.environ, name=call.settings.job_name)
    body = f"[{code(job.name or 'Job')}](#{job.id})\n\n{ending.publish(budget)}"
    if is_on(call, "artifact"):
        reach(ending.latest, "upload-tried")
        with call.surviving("cannot upload the reports"):
            # An `artifact://` link looks among the artifacts of the whole build.
            names = {
                kind: os.path.basename(path) for kind, path in ending.write_files(f"ci-gpu-{job.id}").items()
            }
            if agent(["artifact", "upload", ";".join(names.values())], timeouts.HOOK_UPLOAD_S[is_cancelled]):
                links = (
                    f'<a href="artifact://{name}">{kind.upper()} report</a>' for kind, name in names.items()
                )
                body += f"\n{', '.join(links)}\n"
    if not ending.is_worth_a_summary(budget):
        return
    levels = {finding.level for finding in ending.report.findings}
    is_error = ending.report.verdict or "error" in levels or (budget and budget.status)
    style = "error" if is_error else "warning" if "warning" in levels else "info"
    agent(
        ["annotate", "--context", f"ci-gpu-{job.id}"[:100], "--style", style],
        timeouts.HOOK_ANNOTATE_S[is_cancelled],
        body,
    )
