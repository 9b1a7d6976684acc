"""The docs' recipes for CI systems work, and leave the job's checkout alone."""

import re
import subprocess
from itertools import count

import pytest
import yaml

from ci_gpu.baseline.storage.file import read_baseline
from tests.ci.buildkite.agent import Job
from tests.ci.jobs import GITLAB, JENKINS
from tests.ci.launcher.checkout import copy_checkout
from tests.ci.podman import write_tool
from tests.ci.test_options_and_docs import examples
from tests.support.program import ROOT, need_program

_builds = count(1)


def example_file(name):
    return yaml.safe_load((ROOT / "integrations" / name).read_text())


def test_the_buildkite_recipe_with_a_shared_path(program, job):
    [recipe] = [text for text in examples("baseline.md", "yaml") if "plugins:" in text]
    [options] = yaml.safe_load(recipe)["steps"][0]["plugins"][0].values()
    options["baseline"] = str(path := program.folder / "shared" / "gpu.json")

    def run(branch, size_gib):
        number = str(next(_builds))
        about = {
            "BUILDKITE_BRANCH": branch,
            "BUILDKITE_PIPELINE_DEFAULT_BRANCH": "main",
            "BUILDKITE_BUILD_ID": number,
        }
        agent = Job(
            program, job_id=number, BUILDKITE_PULL_REQUEST="false" if branch == "main" else "7", **about
        )
        agent.begin(**options)
        agent.command(job(size_gib))
        return agent.end().status, agent.calls("annotate")[-1]

    assert run("main", 10)[0] == 0
    status, annotation = run("topic", 13)
    assert (status, "needs 30% more memory" in annotation) == (1, True)
    baseline = read_baseline(str(path))
    assert len(baseline.shards(*baseline.history_keys()[0])) == 1


def test_the_gitlab_recipe(program, job):
    described = example_file("gitlab/baseline.yml")["tests"]
    program.env |= GITLAB | {"CI_PROJECT_DIR": str(program.cwd), "CI_DEFAULT_BRANCH": "main"}

    def run(branch, size_gib):
        number = str(next(_builds))
        environ = program.env | {"CI_COMMIT_BRANCH": branch, "CI_JOB_ID": number, "CI_PIPELINE_ID": number}
        exports = "".join(f'export {name}="{value}"\n' for name, value in described["variables"].items())
        script = exports + "\n".join(described["script"]).replace("pytest tests/", job(size_gib))
        return subprocess.run(
            ["sh", "-ec", script], env=environ, cwd=program.cwd, capture_output=True, text=True
        )

    assert [run("topic", 10).returncode, run("main", 10).returncode, run("topic", 10).returncode] == [0, 0, 0]
    kept = (program.cwd / described["cache"]["paths"][0]).read_bytes()
    grown = run("topic", 13)
    assert (grown.returncode, "needs 30% more memory" in " ".join(grown.stderr.split())) == (1, True)
    assert (program.cwd / described["cache"]["paths"][0]).read_bytes() == kept


def test_the_recipe_for_a_buildkite_builds_last_job(program, job):
    program.run("run", "--job-name", "unit", "--", "sh", "-c", job(4) + "; exit 3", status=3)
    program.run("report", "-o", "uploaded.json")
    tool = 'case $1 in artifact) cp uploaded.json "$4" ;; annotate) cat >annotation ;; esac'
    (program.bin / "buildkite-agent").write_text(f"#!/bin/sh\n{tool}\n")
    (program.bin / "buildkite-agent").chmod(0o755)
    script = "\n".join(example_file("buildkite/shards.yml")["steps"][-1]["commands"])
    subprocess.run(["sh", "-ec", script], env=program.env, cwd=program.cwd, check=True)
    assert (program.cwd / "annotation").read_text().startswith("1 GPU job, 1 failed")


def test_actionlint_accepts_the_example_workflows(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    (checkout / ".git").mkdir()
    folder = checkout / ".github" / "workflows"
    folder.mkdir(parents=True)
    for workflow in (ROOT / "integrations/github").glob("*.yml"):
        (folder / workflow.name).write_text(workflow.read_text().replace("OWNER/ci-gpu@main", "./"))
    command = [need_program("actionlint"), "-ignore", "node24"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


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
