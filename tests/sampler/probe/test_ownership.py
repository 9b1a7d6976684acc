import os
import shutil
import subprocess

import pytest

from ci_gpu.model.devices import Container, Process
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.protocol import OwnershipHints
from ci_gpu.system import procfs
from tests.support.waiting import wait_for


@pytest.fixture
def sleeper(program):
    def start(**env):
        pid = subprocess.Popen(["sleep", "100"], env=program.env | env).pid
        # Popen returns during the exec, when /proc may still show no environment and the old name.
        wait_for(lambda: b"TEST_FOLDER" in procfs.environ(pid), "the exec to end")
        return pid

    return start


def describe(pid, signs, environ=None, container=None, local=True):
    return Ownership(signs, container, environ or {}, local).describe(Process(pid, 5))


def other_job(started_ticks_after, pid):
    return OwnershipHints(2**22 + 1, procfs.stat(pid).start_ticks + started_ticks_after)


def test_a_descendant_is_the_jobs(sleeper):
    own = procfs.stat(os.getpid())
    holder = describe(sleeper(), OwnershipHints(own.pid, own.start_ticks))
    assert (holder.owner, holder.name, holder.memory_bytes) == ("job", "sleep", 5)
    assert holder.lineage[1] == procfs.identity(own)


@pytest.mark.parametrize("variable", ["RUNNER_TRACKING_ID", "BUILDKITE_JOB_ID"])
@pytest.mark.parametrize(("value", "owner"), [("ours", "job"), ("theirs", "foreign")])
def test_the_jobs_id_in_the_environment_decides(sleeper, variable, value, owner):
    assert describe(sleeper(**{variable: value}), OwnershipHints(), {variable: "ours"}).owner == owner


def test_an_older_process_is_foreign_and_a_younger_one_unknown(sleeper):
    pid = sleeper()
    assert [describe(pid, other_job(ticks, pid)).owner for ticks in (1, -1)] == ["foreign", "unknown"]


def test_a_process_in_the_jobs_container_is_the_jobs(sleeper):
    pid = sleeper()
    assert describe(pid, other_job(1, pid)._replace(in_jobs_container=True)).owner == "job"
    assert describe(pid, OwnershipHints(), container=Container("f" * 64, "", {}, (), {})).owner == "unknown"


def test_a_hosts_pid_is_not_looked_up_inside_a_namespace(sleeper, monkeypatch):
    monkeypatch.setattr(procfs, "in_host_pid_namespace", lambda: False)
    pid = sleeper()
    assert describe(pid, other_job(1, pid), local=False) == Process(pid, 5)


@pytest.mark.parametrize(("value", "is_kept"), [("12:3456", True), ("a secret", False)])
def test_a_process_names_the_test_process_that_started_it(sleeper, value, is_kept):
    assert (describe(sleeper(CI_GPU_TEST_PROCESS=value), OwnershipHints()).lineage[-1] == value) == is_kept


def test_a_process_without_variables_has_the_test_process_of_its_parent():
    script = "env -i sh -c 'echo $$; read _'; true"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = {"PATH": os.defpath, "CI_GPU_TEST_PROCESS": "12:3456"}
    with subprocess.Popen(["sh", "-c", script], env=variables, **pipes) as parent:
        assert describe(int(parent.stdout.readline()), OwnershipHints()).lineage[-1] == "12:3456"


# The other process's program, first argument and job id, whether it is older than the job, and the answer.
OTHERS = {
    "another job's shell": ("bash", "x", "theirs", True, True),
    "the job's own shell": ("bash", "x", "ours", False, False),
    "a user's shell": ("bash", "x", "", False, False),
    "another runner's job": ("Runner.Worker", "x", "", True, True),
    "another job's client": ("docker", "run", "theirs", True, True),
    "the job's own client": ("docker", "run", "ours", False, False),
    "a stranger's client": ("podman", "run", "", False, True),
    "a service's client": ("docker", "run", "", True, False),
    "a client that starts nothing": ("docker", "ps", "", False, False),
}


@pytest.mark.parametrize(("name", "word", "job_id", "is_older", "is_contested"), OTHERS.values(), ids=OTHERS)
def test_a_container_is_contested_only_beside_another_job(
    tmp_path, sleeper, monkeypatch, name, word, job_id, is_older, is_contested
):
    program = shutil.copy(shutil.which("bash"), tmp_path / name)
    contained_pid = sleeper()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "-c", "echo; read", word], env={"CI_JOB_ID": job_id}, **pipes) as other:
        other.stdout.readline()
        stat = procfs.stat(other.pid)
        monkeypatch.setattr(procfs, "running_processes", lambda: [stat])  # and not this machine's others
        monkeypatch.setattr(procfs, "identity", lambda process: f"1:{process.start_ticks}")
        hints = OwnershipHints(2**22 + 1, stat.start_ticks + is_older)
        owner = Ownership(hints, None, {"CI_JOB_ID": "ours"}, True)
        monkeypatch.setattr(owner._family, "owner", lambda _: "unknown")
        assert owner.describe(Process(contained_pid, 5)).is_contested == is_contested
