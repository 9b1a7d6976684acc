import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from ci_gpu.model.records import End
from ci_gpu.model.units import GIB
from ci_gpu.system import procfs
from tests.ci.github.runner import Runner
from tests.ci.launcher.checkout import copy_checkout
from tests.ci.podman import write_tool
from tests.ci.sidecars import exposed, follow, sidecars
from tests.pytest_plugin.suite import PYTEST, QUIET
from tests.support.program import ROOT, need_program
from tests.support.waiting import wait_for


def test_a_job_through_the_launcher_with_an_endpoint(simulated, launched, receiver):
    runner = Runner(simulated, launched)
    before = dict(runner.env)
    inputs = {"endpoint": receiver.url, "headers": "authorization=Bearer%20header-secret,x=1"}
    main = runner.main(**inputs, parent="github-receiver", github_check_run_id=777)
    assert (main.status, main.told("warning")) == (0, [])
    assert {inputs["headers"], "Bearer header-secret", "header-secret"} <= set(main.told("add-mask"))
    assert "1" not in main.told("add-mask")
    assert {name for name, _ in runner.env.items() - before.items()} == {"CI_GPU_DIR", "PATH"}
    assert os.listdir(runner.env["PATH"].removesuffix(":" + before["PATH"])) == ["ci-gpu"]
    follow(simulated, runner.env)
    assert "-secret" not in exposed(simulated)
    assert sidecars(simulated)[0].environ()["RUNNER_TRACKING_ID"] == "github_1"

    assert runner.shell("ci-gpu mark '::error::a ##[error]b'").log == ""
    simulated.wait_for_samples(2)
    post = runner.post(main)
    assert (post.status, {name for name, _ in post.commands}) == (0, {"add-mask"})
    assert "Peak memory" in post.summary
    assert "error::a" in post.log
    simulated.wait_for_no_process()
    spans = receiver.spans("ci.gpu.samples")
    assert {(s.trace_id, s.parent_span_id) for s in spans} == {
        ("5c89a9ce56397ace4b0fd1e7c1e458a5", "9065691a4a717534")
    }
    assert spans[0].resource["cicd.pipeline.task.run.id"] == "777"
    assert receiver.requests[0].headers["authorization"] == "Bearer header-secret"
    assert not list(simulated.cwd.iterdir())


def test_stop_gives_outputs_and_leaves_a_neighbouring_job_running(program, nvidia):
    nvidia.add_gpu(utilization=20, memory_used_bytes=GIB)
    nvidia.add_gpu(utilization=60, memory_used_bytes=3 * GIB)
    program.env["CUDA_VISIBLE_DEVICES"] = "0,1"  # else that memory, which was there first, may be anyone's
    runner, neighbour = Runner(program), Runner(program, RUNNER_TRACKING_ID="github_2")
    main, _ = runner.main(), neighbour.main()
    follow(program, runner.env)
    stop = runner.main(command=" Stop ")
    assert (stop.status, stop.commands) == (0, [])
    assert stop.outputs.keys() == yaml.safe_load((ROOT / "action.yml").read_text())["outputs"].keys()
    report = json.loads(Path(stop.outputs["report-path"]).read_text())
    assert int(stop.outputs["peak-memory-bytes"]) == report["memory_peak_bytes"] == 3 * GIB
    assert float(stop.outputs["mean-utilization"]) == 40
    assert "<html" in Path(stop.outputs["html-path"]).read_text()
    assert [bool(runner.post(step).summary) for step in (stop, main, main)] == [False, True, False]
    follow(program, neighbour.env)


def test_a_sidecar_that_died_is_told_of_and_its_samples_are_sent(simulated, receiver):
    runner = Runner(simulated)
    main = runner.main(endpoint=receiver.url)
    follow(simulated, runner.env)
    sidecar = sidecars(simulated)[0]
    sidecar.kill()
    wait_for(lambda: procfs.running_stat(sidecar.pid) is None, "its death")
    post = runner.post(main)
    assert (post.status, len(post.told("warning"))) == (0, 1)
    assert "died" in post.told("warning")[0]
    assert "Peak memory" in post.summary
    assert receiver.events()


@pytest.mark.parametrize(
    ("failure", "words"), [("no python", "Python"), ("no gpu", "no GPU"), ("dead", "not sent")]
)
def test_a_failure_is_one_warning_even_under_strict(simulated, launched, receiver, failure, words):
    receiver.go_down()
    variables = {
        "no python": {"CI_GPU_PYTHON": "false", "CI_GPU_CACHE_DIR": str(simulated.folder / "cold")},
        "no gpu": {"CI_GPU_SOURCE": "nvml"},
        "dead": {"CI_GPU_ENDPOINT": receiver.url},
    }
    runner = Runner(simulated, launched, CI_GPU_STRICT="1", **variables[failure])
    main = runner.main()
    if failure == "dead":
        follow(simulated, runner.env)
    if failure == "no gpu":
        wait_for(lambda: not sidecars(simulated), "the sidecar's end")
    steps = [main, runner.main(command="stop"), runner.post(main)]
    assert [step.status for step in steps] == [0, 0, 0]
    (warning,) = [text for step in steps for text in step.told("warning")]
    assert words in warning


def test_a_failure_that_shows_only_after_the_start_is_a_warning_too(simulated):
    write_tool(simulated, "docker", "echo 'No such container' >&2; exit 1")
    write_tool(simulated, "podman", "echo 'no such container' >&2; exit 1")
    runner = Runner(simulated)
    main = runner.main(container="tests")
    (warning,) = main.told("warning") + runner.post(main).told("warning")
    assert "container tests was never found" in warning


def test_a_second_start_makes_good_one_that_failed(simulated):
    write_tool(simulated, "ci-gpu", "exit 1")
    runner = Runner(simulated)
    runner.main()
    (simulated.bin / "ci-gpu").unlink()
    runner.main()
    assert "report-path" in runner.main(command="stop").outputs


def test_the_last_flush_runs_the_token_command_in_the_checkout(simulated, receiver):
    (simulated.cwd / "token.sh").write_text("echo abc")
    (simulated.cwd / "ci_gpu.py").write_text("raise SystemExit('the job has a module of this name')")
    receiver.go_down()
    runner = Runner(simulated)
    main = runner.main(endpoint=receiver.url, token_command="sh token.sh")
    follow(simulated, runner.env)
    runner.main(command="stop")
    receiver.come_up()
    assert runner.post(main).told("warning") == []
    assert receiver.requests[0].headers["authorization"] == "Bearer abc"


def test_the_first_steps_sizes_hold_for_the_report_of_stop(program, nvidia):
    gpu = nvidia.add_gpu(utilization=90)
    runner = Runner(program)
    runner.main(sizes="tiny=8GiB")
    follow(program, runner.env)
    gpu.set(memory_used_bytes=GIB)

    def report():
        return program.run("report", "--format=json", **runner.env).stdout

    wait_for(lambda: "fits_smaller" in report(), "enough samples for advice")
    assert "tiny" in Path(runner.main(command="stop").outputs["report-path"]).read_text()


def test_an_unknown_figure_is_an_empty_output(simulated):
    runner = Runner(simulated)
    runner.main(source="nvml")
    outputs = runner.main(command="stop").outputs
    assert (outputs["peak-memory-bytes"], outputs["mean-utilization"]) == ("", "")


def test_nothing_that_ci_gpu_prints_is_a_workflow_command(program):
    write_tool(program, "ci-gpu", r"printf '::error::a\n##[error]b\n'; printf 'c\n::error::d' >&2; exit 1")
    step = Runner(program).main()
    assert (step.status, step.commands) == (0, [("warning", "c%0A::error::d")])


def test_only_a_budget_fails_the_job(program, nvidia):
    nvidia.add_gpu(memory_used_bytes=2 * GIB)
    runner = Runner(program)
    main = runner.main(max_memory="1GiB", min_coverage=0.01)
    follow(program, runner.env)
    program.wait_for_samples(3)
    assert runner.main(command="stop", max_memory="1TiB", min_coverage=0.01).status == 0
    assert "expected a size" in runner.main(command="stop", max_memory="lots").told("error")[0]
    post = runner.post(main)
    assert post.status == 1
    assert post.summary.startswith("**Budget exceeded:** GPU 0 reached 2.0 GiB")
    assert "Budget exceeded" in post.told("error")[0]


def test_a_budget_on_faults_that_could_not_be_seen_cannot_tell(simulated):
    runner = Runner(simulated)
    main = runner.main(fail_on="hardware_fault", min_coverage=0.01)
    follow(simulated, runner.env)
    simulated.wait_for_samples(3)
    post = runner.post(main)
    assert post.status == 1
    assert post.summary.startswith("**Budget not checked:**")
    assert "cannot see faults" in post.told("error")[0]


def test_a_budget_that_cannot_be_checked_fails(simulated, launched):
    for variables in (
        {"CI_GPU_DISABLED": "1"},
        {"CI_GPU_PYTHON": "false", "CI_GPU_CACHE_DIR": "/dev/null/x"},
    ):
        runner = Runner(simulated, launched, **variables)
        main = runner.main(max_memory="1TiB")
        assert (main.status, runner.post(main).status) == (0, 1)


def test_tests_lends_the_plugin(simulated):
    (simulated.cwd / "test_a.py").write_text("def test_b(): pass")
    runner = Runner(simulated, PYTHONPATH="/the/jobs/own")
    runner.main(tests="true", torch_peak="false")
    assert runner.env["CI_GPU_TORCH_PEAK"] == "0"
    follow(simulated, runner.env)
    assert "/the/jobs/own" in runner.env["PYTHONPATH"].split(":")
    assert runner.shell(shlex.join([*PYTEST, *QUIET])).status == 0
    report = json.loads(Path(runner.main(command="stop").outputs["report-path"]).read_text())
    assert [(test["id"], test["outcome"]) for test in report["tests"]] == [("test_a.py::test_b", "passed")]


def test_tests_warns_if_no_step_shows_a_test(simulated):
    runner = Runner(simulated)
    runner.main(tests="true")
    follow(simulated, runner.env)
    report = json.loads(Path(runner.main(command="stop").outputs["report-path"]).read_text())
    assert "no_tests_seen" in [finding["code"] for finding in report["findings"]]


def test_the_readmes_step_tells_why_a_script_failed(simulated):
    (step,) = yaml.safe_load((ROOT / "README.md").read_text().partition("```yaml")[2].partition("```")[0])
    runner = Runner(simulated)
    inputs = {name: str(value).lower() for name, value in step["with"].items()}
    main = runner.main(**inputs, github_job_status="failure")  # as the runner gives it to the post step
    follow(simulated, runner.env)
    script = "raise RuntimeError('CUDA out of memory. Tried to allocate 90.00 GiB.')"
    assert runner.shell(shlex.join([sys.executable, "-c", script])).status == 1
    assert "out_of_memory" in runner.post(main).summary.replace("\\", "")


def test_a_packed_group_of_a_plan_is_in_the_summary(simulated):
    (simulated.cwd / "test_a.py").write_text("def test_b(): pass\ndef test_c(): assert 0")
    shards = [{"name": "1", "tests": ["test_a.py::test_c"]}, {"name": "2", "tests": ["test_a.py::test_b"]}]
    plan = {"format": 1, "kind": "ci-gpu plan", "sizes": [], "shards": shards}
    (simulated.cwd / "plan.json").write_text(json.dumps(plan))
    runner = Runner(simulated)
    main = runner.main(pack="true", plan="plan.json", plan_group="2")
    assert runner.shell(shlex.join([*PYTEST, *QUIET])).status == 0
    assert "Packing ran 1 test" in runner.post(main).summary


def test_in_a_pid_namespace_whose_first_process_reaps_nothing(simulated):
    """As in a `container:` job, each step enters from outside, so its parent pid is 0."""
    user = [] if os.geteuid() == 0 else ["--user"]
    unshare = [need_program("unshare"), *(user and ["--map-root-user"]), "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this user may not make a PID namespace")
    outside = psutil.Popen([*unshare, "tail", "-f", os.devnull], env=simulated.env)
    (first,) = wait_for(lambda: [child for child in outside.children() if child.name() == "tail"], "pid 1")
    enter = [
        need_program("nsenter"),
        f"--target={first.pid}",
        *user,
        "--preserve-credentials",
        "--pid",
        "--mount",
    ]
    runner = Runner(simulated, wrapper=enter, RUNNER_TRACKING_ID="")
    main = runner.main()
    follow(simulated, runner.env)
    simulated.wait_for_samples(3)
    (sidecar,) = sidecars(simulated)
    post = runner.post(main)
    assert (main.commands, post.commands, post.status) == ([], [], 0)
    assert "Peak memory" in post.summary
    assert simulated.records(End)[0].reason == "stop"
    wait_for(lambda: sidecar.status() == psutil.STATUS_ZOMBIE, "a zombie")


def test_under_act_the_summary_is_written_after_a_failure(simulated):
    checkout = copy_checkout(simulated.cwd)
    sampled = 'until grep -q \'"sample"\' "$CI_GPU_DIR"/run-*.jsonl; do sleep 0.1; done'
    steps = [
        {"uses": "actions/checkout@v4"},  # act copies the folder in its place
        {"uses": "./", "with": {"source": "simulated", "interval": "100ms"}},
        {"run": f"ci-gpu mark work; {sampled}; exit 1"},
    ]
    workflow = {"on": "push", "jobs": {"unit": {"runs-on": "ubuntu-latest", "steps": steps}}}
    (checkout / "workflow.yml").write_text(json.dumps(workflow))
    (simulated.bin / "node").symlink_to(need_program("node"))
    options = """push --workflows workflow.yml --platform ubuntu-latest=-self-hosted --no-cache-server
        --cache-server-addr 127.0.0.1 --artifact-server-addr 127.0.0.1 --container-daemon-socket -
        --action-offline-mode --secret GITHUB_TOKEN=dummy"""
    env = {name: value for name, value in simulated.env.items() if not name.startswith("CI_GPU_")}
    env |= {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{simulated.folder}/no-docker"}
    done = subprocess.run(
        [need_program("act"), *options.split()], cwd=checkout, env=env, capture_output=True, text=True
    )
    assert done.returncode == 1
    for words in ("Failure - Main ci-gpu mark", "Summary - ### ci-gpu: verdict: other", "Success - Post ./"):
        assert words in done.stdout, done.stdout + done.stderr


def test_actionlint_accepts_the_workflow_and_the_action(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    (checkout / ".git").mkdir()  # by these two it knows a project, and so checks the use of `./`
    (checkout / ".github/workflows").mkdir(parents=True)
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    for text, status in ((workflow, 0), (workflow.replace("max-memory:", "most-memory:"), 1)):
        (checkout / ".github/workflows/ci.yml").write_text(text)
        done = subprocess.run([need_program("actionlint")], cwd=checkout, capture_output=True, text=True)
        assert done.returncode == status, done.stdout
