"""What the integrations share. Each of their options has become a CI_GPU_ variable by now."""

import argparse
import contextlib
import os
from collections.abc import Mapping
from typing import Literal

from ci_gpu.ci.identity import identify_job
from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, parse_pid
from ci_gpu.cli.start import start_in_background
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_switch
from ci_gpu.recording.reader import Segment
from ci_gpu.settings.declarations import resolve_settings
from ci_gpu.system.messages import say

_FOR_LATER_REPORTS = ("price-per-hour", "sizes", "exit-on-node-fault")  # the recording does not hold them
RESTORED_ENDING = "-from-cache.json"
_FOR_LATER_SAMPLERS = ("job-name", "github-matrix")


def variable_for(option: str) -> str:
    return "CI_GPU_" + option.upper().replace("-", "_")


def option(call: Invocation, name: str) -> str:
    return call.environ.get(variable_for(name), "").strip()


def is_on(call: Invocation, name: str) -> bool:
    try:
        return parse_switch(option(call, name) or "off")
    except UserError as error:
        call.warn(f"{name}: {error}; leaving it off")
        return False


def is_cached(call: Invocation) -> bool:
    """Whether the baseline is kept in GitHub's cache."""
    text = option(call, "baseline")  # later steps are given the path that it was restored to
    return "GITHUB_ACTIONS" in call.environ and (text.lower() == "true" or text.endswith(RESTORED_ENDING))


def own_key(call: Invocation) -> str:
    return identify_job(call.environ, name=option(call, "job-name") or None).key or ""


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=parse_pid, required=True, help="lasts as long as the job; 0 for none")


def begin(call: Invocation, pid: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Starts the sidecar, and returns the variables for the job's later steps."""
    starting = Invocation(argparse.Namespace(), environ)
    starting.settings = resolve_settings(
        environ,
        {},
        (*SAMPLER_GROUPS, "findings", "tests", "ending"),
        lambda message: call.warn(f"{message}; using the default"),
    )
    sampling = None
    with call.surviving("cannot start"):
        sampling = start_in_background(starting, pid, joins_enclosing=False)
    if sampling is None:
        return {}
    tell_withheld_credentials(starting.settings, say)
    directory = sampling.directory
    if starting.warnings and (segment := sampling.segment()):
        reach(segment, "warned-at-start")
    variables = {"CI_GPU_DIR": directory}
    variables |= {
        variable_for(name): option(call, name)
        for name in _FOR_LATER_REPORTS + _FOR_LATER_SAMPLERS
        if option(call, name)
    }
    if starting.settings.baseline:
        variables[variable_for("baseline")] = starting.settings.baseline
    if starting.settings.disabled:
        variables["CI_GPU_DISABLED"] = "1"  # so that `mark` and `run` in later steps do nothing, quietly
    elif starting.settings.tests:
        with call.surviving("cannot inject the pytest plugin"):
            from ci_gpu.pytest_plugin.inject import option_variables, plugin_environment

            variables |= plugin_environment(directory, environ) | option_variables(starting.settings)
    if starting.settings.plan_group and "PYTEST_ADDOPTS" not in variables:
        with call.surviving("cannot select the plan's group"):
            from ci_gpu.pytest_plugin.inject import selection_environment

            variables |= selection_environment(directory, environ, starting.settings)
    return variables


Milestone = Literal["warned-at-start", "published", "upload-tried", "failed-by-growth"]


def reach(segment: Segment, milestone: Milestone) -> None:
    """Tells the job's later hooks and steps, by an empty file beside its latest run."""
    with contextlib.suppress(OSError), open(_path(segment, milestone), "w"):
        pass


def has_reached(segment: Segment, milestone: Milestone) -> bool:
    return os.path.exists(_path(segment, milestone))


def _path(segment: Segment, milestone: Milestone) -> str:
    return f"{segment.path.removesuffix('.jsonl')}.{milestone}"
