"""The beginning of a job: starts its sampler, and returns the variables that its later steps need."""

import argparse
import contextlib
from collections.abc import Mapping

from ci_gpu.ci.integration.milestones import reach
from ci_gpu.ci.integration.options import option, variable_for
from ci_gpu.command.background import start_in_background
from ci_gpu.command.definition import SAMPLER_GROUPS
from ci_gpu.command.invocation import Invocation
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.given import resolve_settings
from ci_gpu.sidecar.client import Sampling
from ci_gpu.system.messages import say

# Options that are exported to later steps. The recording does not store them, and a later step may need them
# to write a report or to start another sampler.
_OPTIONS_FOR_LATER_STEPS = ("price-per-hour", "sizes", "exit-on-node-fault", "job-name")


def begin_job(
    call: Invocation, pid: int, environ: Mapping[str, str], own_options: tuple[str, ...] = ()
) -> dict[str, str]:
    """Starts a sampler that exits when the process `pid` does, and returns the variables for later steps.

    The result is empty if the sampler cannot start. `own_options` names further options, specific to the CI
    system, that later steps need.
    """
    # Use a separate Invocation, so that its `has_warned` reflects only the sampler's warnings.
    start = Invocation(argparse.Namespace(), environ)
    groups = (*SAMPLER_GROUPS, "findings", "tests", "ending")
    settings = resolve_settings(
        environ, {}, groups, lambda problem: call.warn(f"{problem}; using the default")
    )
    start.settings = settings
    sampling = None
    with call.warning_on_error("cannot start"):
        sampling = start_in_background(start, pid, joins_enclosing=False, started_by="ci_hook")
    if sampling is None:
        return {}
    tell_withheld_credentials(settings, say)
    segment = sampling.segment() if start.has_warned else None
    if segment:
        reach(segment, "warned-at-start")
    variables = {"CI_GPU_DIR": sampling.directory, **sampling.run_id_variables()}
    for name in (*_OPTIONS_FOR_LATER_STEPS, *own_options):
        if text := option(call, name):
            variables[variable_for(name)] = text
    if settings.baseline:
        variables["CI_GPU_BASELINE"] = settings.baseline
    if settings.disabled:
        variables["CI_GPU_DISABLED"] = "1"  # so that `mark` and `run` in later steps do nothing, quietly
    return variables | hook_variables(call, sampling, settings, environ)


def hook_variables(
    call: Invocation, sampling: Sampling, settings: Settings, environ: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that load the start-up hook, or failing that, only select the plan's group."""
    if settings.expects_tests:
        with contextlib.suppress(OSError):
            sampling.send("tests_wanted")
    directory = sampling.directory
    variables: dict[str, str] = {}
    if (settings.tests or settings.python_hook) and not settings.disabled:
        with call.warning_on_error("cannot inject the pytest plugin"):
            from ci_gpu.pytest_plugin.inject import option_variables, plugin_environment

            variables = plugin_environment(directory, environ) | option_variables(settings, environ)
    if settings.plan_group and "PYTHONPATH" not in variables:
        with call.warning_on_error("cannot select the plan's group"):
            from ci_gpu.pytest_plugin.inject import selection_environment

            variables |= selection_environment(directory, environ, settings)
    return variables
