"""The launcher, the hooks and the recipes leave the job and its checkout alone."""

import json
import re
import subprocess

import pytest
import yaml

from ci_gpu.model.units import GIB
from tests.ci.jobs import GITLAB, JENKINS
from tests.ci.podman import write_tool
from tests.integrations.agent import Job
from tests.integrations.conftest import index
from tests.integrations.sidecars import follow
from tests.integrations.test_launcher import NO_PYTHON, launcher
from tests.integrations.test_options_and_docs import examples

__all__ = ["index", "launcher"]


@pytest.mark.parametrize(
    "victim",
    [
        "*/lib/*/site-packages/ci_gpu/cli/main.py",
        "*/pyvenv.cfg",
        "*/base",
        "*/bin/python3.*",
        "base-*/*/METADATA",
    ],
)
def test_a_half_deleted_cache_is_built_again(launcher, victim):
    launcher.run("--version")
    before = set(launcher.cache.rglob("*"))
    next(launcher.cache.glob(victim)).unlink()
    done = launcher.run("run", "--", "echo", "ran", **NO_PYTHON)
    assert (done.stdout, "cannot install" in done.stderr) == ("ran\n", True)
    assert launcher.run("--version").stderr == ""
    assert set(launcher.cache.rglob("*")) >= before


@pytest.mark.parametrize("company", ["plugin", "plugin by name", "additional hooks", "repository hook", None])
def test_a_breach_fails_the_job_and_keeps_no_other_hook_from_running(program, nvidia, company):
    nvidia.add_gpu(memory_used_bytes=2 * GIB)
    plugins = [{"github.com/OWNER/ci-gpu#main": {"max-memory": "1GiB", "interval": 1}}]
    plugins += [{"github.com/buildkite-plugins/cache#v1": None}] if company == "plugin" else []
    plugins += ["github.com/buildkite-plugins/cache"] if company == "plugin by name" else []
    program.env["BUILDKITE_ADDITIONAL_HOOKS_PATHS"] = "/hooks" if company == "additional hooks" else ""
    if company == "repository hook":
        (program.cwd / ".buildkite/hooks").mkdir(parents=True)
        (program.cwd / ".buildkite/hooks/pre-exit").touch()
    job = Job(program, BUILDKITE_PLUGINS=json.dumps(plugins))
    job.begin(max_memory="1GiB")
    follow(program, job.env)
    program.wait_for_samples()
    job.env["BUILDKITE_COMMAND_EXIT_STATUS"] = "0"
    assert [job.hook("post-command").status, job.hook("pre-exit").status] == [0, 0 if company else 1]
    assert job.env["BUILDKITE_COMMAND_EXIT_STATUS"] == "1"


@pytest.mark.parametrize("system", ["gitlab", "jenkins"])
def test_the_recipes_run(simulated, system):
    env = {name: value for name, value in simulated.env.items() if name != "CI_GPU_DIR"}
    if system == "gitlab":
        job = yaml.safe_load(examples("other-ci.md", "yaml")[0])["tests"]
        commands = job["script"] + job["after_script"]
        directory = job["variables"]["CI_GPU_DIR"].replace("$CI_PROJECT_DIR", str(simulated.cwd))
        env |= GITLAB | {"CI_GPU_DIR": directory}
    else:
        commands = re.findall("sh '(.*)'", examples("other-ci.md", "groovy")[0])
        env |= JENKINS
    write_tool(
        simulated, "pytest", 'until grep -q \'"sample"\' "$CI_GPU_DIR"/run-*; do sleep 0.1; done; exit 5'
    )
    statuses = [
        subprocess.run(command, shell=True, env=env, cwd=simulated.cwd).returncode for command in commands
    ]
    assert statuses == [5, 0]
    assert "unit" in (simulated.cwd / "gpu.html").read_text()
    assert [path.name for path in simulated.cwd.iterdir()] == ["gpu.html"]
