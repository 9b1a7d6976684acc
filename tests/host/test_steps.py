"""GitHub's steps become phases. The test's own process plays the runner's worker."""

import contextlib
import subprocess
import sys
import uuid

import psutil
import pytest

from ci_gpu.model.records import Mark
from tests.ci.jobs import GITHUB
from tests.host.test_scenarios import need_namespaces
from tests.support.waiting import wait_for


class Worker:
    def __init__(self, program):
        self._program, self._folder = program, program.folder / "_runner_file_commands"
        self._folder.mkdir()
        program.env |= GITHUB

    def environ(self, step_id, *, has_file=True):
        file = self._folder / f"set_env_{uuid.uuid4()}"
        if has_file:
            file.write_text("TOKEN=hunter2\n")
        return {"GITHUB_ENV": str(file), "SECRET": "hunter2"} | (
            {"GITHUB_ACTION": step_id} if step_id else {}
        )

    def start_sidecar(self, **options):
        self.sidecar = self._program.watch(**self.environ("__ci_gpu", **options))
        self._program.wait_for_samples(12)

    @contextlib.contextmanager
    def running(self, step_id, until, script="", **options):
        """A step that lasts as long as the block, which begins once the sampler has noticed `until`."""
        environ = self._program.env | self.environ(step_id, **options)
        with subprocess.Popen(["sh", "-c", f"{script}read _; :"], env=environ, stdin=subprocess.PIPE) as step:
            if until:
                self.wait_for_steps(until)
            yield step

    def wait_for_steps(self, name):
        self._program.wait_for_record(Mark, lambda mark: (mark.kind, mark.name) == ("step", name))

    def step(self, step_id, until, script="", **options):
        """It lasts until the sampler has noticed it."""
        with self.running(step_id, until, script, **options):
            self._program.wait_for_samples(3 if until else 15)

    def phases(self):
        self._program.stop(self.sidecar)
        assert "hunter2" not in "".join(path.read_text() for path in self._program.recording.glob("*.jsonl"))
        return [phase["name"] for phase in self._program.report()["phases"]]


@pytest.fixture
def worker(simulated):
    return Worker(simulated)


@pytest.mark.parametrize("has_file", [True, False])
def test_each_step_is_a_phase_named_by_its_id(worker, has_file):
    worker.start_sidecar(has_file=has_file)
    for step_id in ("build", "__run_2"):
        worker.step(step_id, step_id, has_file=has_file)
    worker.step("__ci_gpu", None, has_file=has_file)  # the Action's own last step
    assert worker.phases() == ["build", "__run_2"]


@pytest.mark.parametrize("step_id", [None, "curl -H 'Authorization: hunter2' example.com"])
def test_a_step_without_a_usable_id_gets_its_number(worker, step_id):
    worker.start_sidecar()
    worker.step(step_id, "step 2")
    worker.step("test", "test")
    assert worker.phases() == ["step 2", "test"]


def test_steps_that_run_at_the_same_time_make_one_phase(worker, simulated):
    worker.start_sidecar()
    with worker.running("train", "train") as train, worker.running("lint", "lint + train"):
        worker.environ("too-brief-to-see")
        simulated.wait_for_samples(12)
        train.communicate()
        worker.wait_for_steps("lint")
    worker.step("test", "test")
    assert worker.phases() == ["train", "lint + train", "lint", "test"]


def test_without_either_sign_there_are_no_phases(worker):
    worker.start_sidecar(has_file=False)
    worker.step(None, None, has_file=False)
    assert worker.phases() == []


def test_another_runners_step_is_not_this_jobs(worker, simulated):
    worker.start_sidecar()
    subprocess.Popen(["sh", "-c", "GITHUB_ACTION=theirs sleep 100; :"], env=simulated.env)
    worker.step("ours", "ours")
    assert worker.phases() == ["ours"]


def test_a_mark_wins_and_a_step_goes_on_after_a_run(worker, simulated):
    worker.start_sidecar()
    ci_gpu, noticed = (
        f"{sys.executable} -m ci_gpu",
        "until grep -q first $CI_GPU_DIR/*.jsonl; do sleep 0.1; done",
    )
    # A step's end is known only to half a second, and must be dated after the mark.
    script = f"{noticed}; {ci_gpu} run --name inner -- true; {ci_gpu} mark mine; sleep 0.6; "
    worker.step("first", "first", script)
    worker.step("second", "second")
    assert worker.phases() == ["first", "inner", "first", "mine"]


def test_in_a_container_each_step_comes_from_outside(worker, simulated):
    unshare = [*need_namespaces("--pid", "--fork", "--mount-proc"), "--kill-child", "tail", "-f", "/dev/null"]
    container = subprocess.Popen(unshare, env=simulated.env)
    init_pid = wait_for(
        lambda: [str(p.pid) for p in psutil.Process(container.pid).children() if p.name() == "tail"]
    )[0]
    enter = ["nsenter", "--target", init_pid, "--user", "--pid", "--mount", "--preserve-credentials"]

    def step(step_id, *command, **options):
        return subprocess.Popen([*enter, *command], env=simulated.env | worker.environ(step_id), **options)

    assert step("__ci_gpu", sys.executable, "-m", "ci_gpu", "start", "--pid", "0").wait() == 0
    simulated.wait_for_samples(12)
    with step("build", "sh", "-c", "while [ ! -e $TEST_FOLDER/enough ]; do :; done"):
        simulated.wait_for_record(Mark, lambda mark: mark.name == "build")
        simulated.wait_for_samples(10)
        (simulated.folder / "enough").touch()
    assert step("__ci_gpu", sys.executable, "-m", "ci_gpu", "stop").wait() == 0
    phase = simulated.report()["phases"][0]
    assert (phase["name"], phase["cpu_cores_mean"] > 0.05) == ("build", True)
