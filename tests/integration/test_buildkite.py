"""The hooks on the real buildkite-agent, as a plugin and as the agent's own."""

import json
import re
import subprocess

import pytest
import yaml

from ci_gpu.model.records import End, RunStart, Termination
from ci_gpu.model.units import NS_PER_S
from tests.ci.test_options_and_docs import examples
from tests.integration.buildkite import ACCESS_TOKEN, JOB_ID, PLUGIN_REPOSITORY, Job
from tests.support.nvidia import GIB
from tests.support.program import ROOT
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

PLUGIN = f"{PLUGIN_REPOSITORY}/buildkite-hooks#main"
TESTS = """
import os, pathlib, signal
from tests.support.nvidia import GIB, Nvidia
from tests.support.waiting import wait_for

def is_recorded(text):
    return any(text in path.read_text() for path in pathlib.Path(os.environ["CI_GPU_DIR"]).glob("*.jsonl"))

def test_holds_memory():
    Nvidia.attach().gpus[0].hold(2 * GIB)
    wait_for(lambda: is_recorded(str(2 * GIB)))

def test_ends():
    pathlib.Path(os.environ["TEST_FOLDER"], "started").touch()
    if os.environ.get("FATE") == "hangs":
        signal.pause()
    if os.environ.get("FATE") == "has a faulty GPU":
        Nvidia.attach().gpus[0].raise_xid(79)
        wait_for(lambda: is_recorded('"fault"'))
    assert "FATE" not in os.environ
"""


@pytest.fixture
def job(program, nvidia, network):
    nvidia.add_gpu(utilization=60)
    (program.cwd / "gpu_tests").mkdir()
    (program.cwd / "gpu_tests/test_model.py").write_text(TESTS)
    job = Job(program, network)
    yield job
    job.close()


@pytest.fixture(params=["plugin", "agent hooks"])
def step_with(request, job, program):
    """A function that makes a step with these options, in one of the two ways to use the hooks."""

    def as_agent_hooks(**options):
        [recipe] = [text for text in examples("buildkite.md", "sh") if "ln -s" in text]
        link = recipe.splitlines()[-1].replace("/opt/ci-gpu", str(ROOT))
        subprocess.run(link.replace("/etc/buildkite-agent/hooks", str(job.hooks)), shell=True, check=True)
        program.env.update({f"CI_GPU_{name.upper()}": str(value) for name, value in options.items()})
        return {"command": "pytest gpu_tests"}

    return plugin_step if request.param == "plugin" else as_agent_hooks


def plugin_step(command="pytest gpu_tests", **options):
    configuration = {name.replace("_", "-"): value for name, value in options.items()}
    return {"command": command, "plugins": [{PLUGIN: configuration}]}


def wait_for_second_test(program):
    wait_for((program.folder / "started").exists, "the job's second test")


def test_the_manuals_first_recipe_annotates_a_job_that_passes(job, program):
    [step] = yaml.safe_load(examples("buildkite.md", "yaml")[0])["steps"]
    (program.cwd / "gpu_tests").rename(program.cwd / "tests")
    assert job.run(step, BUILDKITE_TIMEOUT="30") == 0
    [annotation] = job.annotations
    assert annotation["context"] == f"ci-gpu-{JOB_ID}"
    assert "test_holds_memory" in annotation["body"]
    report = program.report()
    assert (report["job"]["id"], report["job"]["name"]) == (JOB_ID, "GPU tests")
    assert (report["exit_status"], report["verdict"], report["warnings"]) == (0, None, [])
    assert report["memory_peak_bytes"] == 2 * GIB
    assert [test["outcome"] for test in report["tests"]] == ["passed", "passed"]
    limit = program.records(RunStart)[0].time_limit
    assert (limit.duration_ns, limit.origin) == (1800 * NS_PER_S, "buildkite")
    assert limit.used_before_ns > 0  # the checkout
    program.wait_for_no_process()


def test_a_job_that_passes_uploads_its_reports_and_no_token(job, program, step_with):
    assert job.run(step_with(artifact=True, max_memory="3GiB")) == 0
    linked = re.findall(r'artifact://(.*?)"', job.annotations[-1]["body"])
    assert sorted(linked) == sorted(job.artifacts) == [f"ci-gpu-{JOB_ID}.html", f"ci-gpu-{JOB_ID}.json"]
    assert json.loads(job.artifacts[f"ci-gpu-{JOB_ID}.json"])["memory_peak_bytes"] == 2 * GIB
    assert ACCESS_TOKEN not in str([job.annotations, job.artifacts, program.records()])


def test_a_job_that_fails_keeps_its_status(job, program, step_with):
    assert job.run(step_with(tests=True, exit_on_node_fault=75), FATE="fails") == 1
    [annotation] = job.annotations
    assert annotation["style"] == "error"
    assert program.report()["verdict"]["tests"] == ["gpu_tests/test_model.py::test_ends"]


def test_a_breached_budget_fails_the_job(job, step_with):
    assert job.run(step_with(max_memory="1GiB")) == 1
    assert "2 passed" in job.log
    assert job.annotations[-1]["style"] == "error"
    assert "Budget exceeded" in job.annotations[-1]["body"]


def test_a_faulty_gpu_gives_the_retry_status(job, program, step_with):
    assert job.run(step_with(exit_on_node_fault=75), FATE="has a faulty GPU") == 75
    assert program.report()["verdict"]["cause"] == "node_fault"


def test_a_cancelled_job_is_annotated_as_cancelled(job, program, step_with):
    job.start(step_with(tests=True, exit_on_node_fault=75), FATE="hangs")
    wait_for_second_test(program)
    job.state = "canceling"
    assert job.finish() not in (0, 75)
    assert program.records(End)[0].job_status == "cancelled"
    assert "was cancelled" in job.annotations[-1]["body"]
    assert program.report()["unfinished_tests"] == ["gpu_tests/test_model.py::test_ends"]


def test_a_job_that_buildkite_times_out_gets_the_verdict_timeout(job, program):
    job.start(plugin_step(tests=True), FATE="hangs")
    wait_for_second_test(program)
    job.state = "timing_out"
    assert job.finish() != 0
    verdict = program.report()["verdict"]
    assert (verdict["cause"], verdict["kind"]) == ("timeout", "job_timeout")
    assert "1 of 2 tests" in job.annotations[-1]["body"]


@pytest.mark.parametrize("timestamps", [[], ["--no-ansi-timestamps", "--timestamp-lines"]], ids=str)
def test_the_agents_log_file_names_the_cause(job, program, timestamps):
    (program.cwd / "train.py").write_text("raise RuntimeError('CUDA error: device-side assert triggered')")
    step = plugin_step("python train.py", interval=0.1)
    assert job.run(step, "--enable-job-log-tmpfile", *timestamps) == 1
    verdict = program.report()["verdict"]
    assert (verdict["cause"], verdict["kind"]) == ("crash", "device_assert")


def test_a_job_that_hangs_is_ended_and_the_agent_goes_on(job, program, nvidia):
    nvidia.gpus[0].set(utilization=0)
    assert job.run(plugin_step(tests=True, kill_on_stall=True, stall_after=2), FATE="hangs") != 0
    report = program.report()
    assert report["verdict"]["cause"] == "stall"
    assert [record.reason for record in program.records(Termination)] == ["stall"]
    assert job.annotations[-1]["style"] == "error"


def test_spans_are_sent_with_the_jobs_oidc_token(job, network):
    with network.entered():
        receiver = Receiver()
    with receiver:
        assert job.run(plugin_step(endpoint=receiver.url, oidc_audience="traces")) == 0
        tokens = {request.headers["authorization"] for request in receiver.requests}
    assert tokens == {"Bearer oidc-token-for-traces"}
