"""The setting `annotate` decides whether a job's page gets a summary. The log always has one."""

import pytest

from tests.ci.github.job import InProcessJob
from tests.ci.in_process import ci_gpu, record_job
from tests.ci.jobs import BUILDKITE
from tests.ci.podman import write_tool

pytestmark = pytest.mark.parametrize(
    ("annotate", "used_gib", "status", "is_shown"),
    [
        ("problems", 70, 0, False),
        ("problems", 70, 1, True),
        ("Problems", 79, 0, True),
        ("never", 79, 1, False),
    ],
)


def test_in_the_action(program, annotate, used_gib, status, is_shown):
    job = InProcessJob(program)
    job.record(used_gib, exit_status=status)
    done = job.step("github-stop", annotate=annotate)
    assert (bool(done.summary), "1 GPU for" in done.log) == (is_shown, True)


def test_in_the_buildkite_plugin(program, annotate, used_gib, status, is_shown):
    page = program.folder / "annotation"
    write_tool(program, "buildkite-agent", f"cat >{page}")
    environ = program.env | BUILDKITE | {"BUILDKITE_PLUGIN_CONFIGURATION": f'{{"annotate": "{annotate}"}}'}
    record_job(environ, used_gib, exit_status=status)
    _, log, warnings = ci_gpu("buildkite-stop --check", environ)
    assert (page.exists(), "1 GPU for" in log, warnings) == (is_shown, True, "")
