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
    # Warn about unknown options. By default the agent does not validate options against plugin.yml, so a
    # misspelt budget would silently check nothing.
    if unknown := unknown_options(call.environ):
        call.warn(f"ignoring options that the plugin does not have: {', '.join(unknown)}")
    variables = begin_job(call, call.args.pid, _without_the_hooks_span(call.environ))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0 if variables else 1


def _without_the_hooks_span(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Clears TRACEPARENT if the job's span in the same trace is known.

    In a hook, TRACEPARENT is the hook's own short span, and the job's span is a better parent.
    """
    without_traceparent = {**environ, "TRACEPARENT": ""}
    hook_span = trace_parent(environ, "auto", lambda _: None)
    job_span = trace_parent(without_traceparent, "auto", lambda _: None)
    if hook_span is None or job_span is None:
        return environ
    return without_traceparent if hook_span.trace_id == job_span.trace_id else environ
