"""The start of a sampler for `pytest --ci-gpu`."""

import json
import os

from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, command
from ci_gpu.cli.hooks.job import add_pid
from ci_gpu.cli.start import start_in_background
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.pytest_plugin import INBOX_VARIABLE
from ci_gpu.recording.inbox import INBOX
from ci_gpu.system.messages import say


@command("ci-gpu pytest-start --pid $PPID", (*SAMPLER_GROUPS, "baseline"), add_pid, inside_jobs=True)
def start(call: Invocation) -> int:
    """Prints the variables for the session, and whether the sampler is its own to stop."""
    sampling = start_in_background(call, call.args.pid, joins_enclosing=True)
    if sampling.sidecar:
        tell_withheld_credentials(call.settings, say)
    if sampling.sampler:
        inbox = os.path.join(sampling.sampler.control, INBOX)
        variables = {"CI_GPU_DIR": sampling.directory, INBOX_VARIABLE: inbox}
        print("\n" + json.dumps({"variables": variables, "is_own": sampling.sidecar is not None}), end="")
    return 0
