"""`ci-gpu pytest-start`: the hidden command by which `pytest --ci-gpu` starts or joins a sampler."""

import json
import os

from ci_gpu.command.arguments import add_job_pid_argument
from ci_gpu.command.background import start_in_background
from ci_gpu.command.definition import SAMPLER_GROUPS, command
from ci_gpu.command.invocation import Invocation
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.inprocess.constants import INBOX_VARIABLE, NO_TESTS_VARIABLE
from ci_gpu.pytest_plugin.inject import plugin_environment
from ci_gpu.recording.inbox import INBOX
from ci_gpu.system.messages import say


@command(
    "ci-gpu pytest-start --pid $PPID", (*SAMPLER_GROUPS, "baseline"), add_job_pid_argument, inside_jobs=True
)
def main(call: Invocation) -> int:
    """Prints, as a last line of JSON, the session's variables and whether the sampler is its own to stop."""
    sampling = start_in_background(call, call.args.pid, joins_enclosing=True)
    if sampling.sidecar:
        tell_withheld_credentials(call.settings, say)
    if sampling.sampler:
        inbox = os.path.join(sampling.sampler.control_dir, INBOX)
        variables = {"CI_GPU_DIR": sampling.directory, INBOX_VARIABLE: inbox, NO_TESTS_VARIABLE: ""}
        with call.warning_on_error("cannot load the start-up hook into subprocesses"):
            variables |= plugin_environment(sampling.directory, call.environ, sampling.sampler.control_dir)
        print("\n" + json.dumps({"variables": variables, "is_own": sampling.sidecar is not None}), end="")
    return 0
