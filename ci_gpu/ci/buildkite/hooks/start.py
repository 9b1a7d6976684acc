"""`ci-gpu buildkite-start`: the pre-command hook."""

import shlex
from collections.abc import Mapping

from ci_gpu.ci.buildkite.hooks.plugin_options import option_variables, unknown_options
from ci_gpu.ci.identity import trace_parent
from ci_gpu.ci.integration.begin import begin_job
from ci_gpu.command.arguments import add_job_pid_argument
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation


@command(
    'eval "$(ci-gpu buildkite-start --pid $PPID)"',
    add_arguments=add_job_pid_argument,
    more_variables=option_variables,
)
def main(call: Invocation) -> int:
    """Starts the sampler, and prints the exports for the hook's shell to evaluate."""
    # By default the agent does not hold them against plugin.yml, and a misspelt budget would check nothing.
    if unknown := unknown_options(call.environ):
        call.warn(f"ignoring options that the plugin does not have: {', '.join(unknown)}")
    variables = begin_job(call, call.args.pid, _without_the_hooks_span(call.environ))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0 if variables else 1


def _without_the_hooks_span(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Drops TRACEPARENT, the hook's own short span, if the job's span in the same trace is known."""
    without = {**environ, "TRACEPARENT": ""}
    hooks_span = trace_parent(environ, "auto", lambda _: None)
    jobs_span = trace_parent(without, "auto", lambda _: None)
    if hooks_span is None or jobs_span is None:
        return environ
    return without if hooks_span.trace_id == jobs_span.trace_id else environ
