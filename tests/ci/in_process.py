"""Runs a CI system's last hooks in the test's own process, on a recording that is written and not sampled."""

import contextlib
import io
from itertools import count

from ci_gpu.ci.identity import identify_job
from ci_gpu.cli.main import main
from tests.support.program import captured
from tests.support.recordings import Recording, holder

_runs = count(1)


def ci_gpu(command_line, environ):
    """The exit status, stdout and stderr."""
    with captured(2, "replace") as stderr, contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = main(command_line.split(), environ)
        stderr.seek(0)
        warnings = stderr.read()
    assert "internal error" not in warnings
    return status, stdout.getvalue(), warnings


def record_job(environ, size_gib, test="test_attention", exit_status=0):
    """Writes the job's recording, as if its one test had needed so many GiB."""
    job = identify_job(environ, name=environ.get("CI_GPU_JOB_NAME"))
    run = Recording(job=job, start_s=60 * next(_runs)).began(0.1).holders(0)
    run.samples([50] * 12, memory_gib=[0, *[size_gib] * 10, 0])
    run.test(test, 0.5, 10.5).holders(0.9, holder(100, size_gib)).holders(10.9)
    run.end(exit_status=exit_status).write(environ["CI_GPU_DIR"])
