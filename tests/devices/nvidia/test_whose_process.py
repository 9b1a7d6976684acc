"""The real program on a host with two GPUs and no mask. The job uses GPU 0, and a server uses GPU 1."""

import subprocess

import pytest

from ci_gpu.model.records import Fault, Processes
from tests.support.program import need_program
from tests.support.waiting import TIMEOUT_S, wait_for

# It takes its pid from /proc, which gives the host's also in a PID namespace.
HOLD = """
import os, sys, time
from tests.support.nvidia import GIB, Nvidia

Nvidia.attach().gpus[int(sys.argv[1])].hold(int(sys.argv[2]) * GIB, int(os.readlink("/proc/self")))
open(f"holding{sys.argv[1]}", "w").close()
while not os.path.exists(sys.argv[3]):
    time.sleep(0.02)
sys.exit(1)
"""
SERVER = "python hold.py 1 78 never >/dev/null 2>&1"
WAIT = "until [ -e holding1 ]; do sleep 0.02; done"
WORK = "python hold.py 0 2 done"
RUN = "ci-gpu run --exit-on-node-fault 75 --"
JENKINS = {"BUILD_TAG": "jenkins-nightly-7", "EXECUTOR_NUMBER": "0"}

# The exit status of the job, that of a budget which only GPU 1 exceeds, and whether GPU 1 is left out.
JOBS = (75, 1, False)
NEIGHBOURS = (1, 0, True)
UNKNOWN = (1, 3, False)


class Host:
    def __init__(self, program, nvidia):
        self.program = program
        self.gpus = nvidia.add_gpus(2)
        self.job = None
        del program.env["CI_GPU_DIR"]
        (program.cwd / "hold.py").write_text(HOLD)

    def shell(self, script, **variables):
        command = ["bash", "-c", f"{script}\nexit $?"]
        env = self.program.env | variables
        return subprocess.Popen(command, env=env, cwd=self.program.cwd, stderr=subprocess.PIPE, text=True)

    def start_job(self, script, **variables):
        self.job = self.shell(script, **variables)
        wait_for(lambda: list(self.program.folder.glob("tmp/*/*/run-0001.jsonl")))
        [segment] = self.program.folder.glob("tmp/*/*/run-0001.jsonl")
        self.program.recording = segment.parent
        self._wait_for_process_on(self.gpus[0])

    def outcome(self):
        """Once GPU 1 has had a fault, and the job has failed."""
        program = self.program
        self._wait_for_process_on(self.gpus[1])
        self.gpus[1].raise_xid(79)
        program.wait_for_record(Fault)
        (program.cwd / "done").touch()
        self.summary = " ".join(self.job.communicate(timeout=TIMEOUT_S)[1].split())
        budget = ("--max-memory", "4GiB", "--fail-on", "near_oom", "--min-coverage", 0)
        check = program.run("check", program.recording, *budget, status=None)
        is_left_out = bool(program.report(program.recording)["left_out_devices"])
        return self.job.returncode, check.returncode, is_left_out

    def _wait_for_process_on(self, gpu):
        self.program.wait_for_record(Processes, lambda listed: listed.uuid == gpu.uuid and listed.processes)


@pytest.fixture
def host(program, nvidia):
    return Host(program, nvidia)


@pytest.mark.parametrize(
    ("ours", "theirs", "script", "expected"),
    [
        ({}, {}, SERVER, UNKNOWN),
        ({}, {}, f"setsid -f {SERVER}", UNKNOWN),
        ({"CI_JOB_ID": "1"}, {"CI_JOB_ID": "2"}, SERVER, NEIGHBOURS),
        (JENKINS, JENKINS | {"EXECUTOR_NUMBER": "1"}, SERVER, NEIGHBOURS),
    ],
    ids=["no id", "a daemon", "GitLab", "a parallel branch in Jenkins"],
)
def test_a_neighbour_that_starts_after_the_job_is_not_blamed_on_it(host, ours, theirs, script, expected):
    host.start_job(f"{RUN} {WORK}", **ours)
    host.shell(script, **theirs)
    assert host.outcome() == expected


@pytest.mark.parametrize(
    "script",
    [
        f"{RUN} sh -c 'setsid -f {SERVER}; {WORK}'",
        f"ci-gpu start; setsid -f {SERVER}; {WORK}; ci-gpu stop --exit-status 1 --exit-on-node-fault 75",
    ],
    ids=["run", "start"],
)
def test_the_jobs_own_daemon_counts(host, script):
    host.start_job(script)
    assert host.outcome() == JOBS


def test_a_container_counts_where_there_is_no_neighbour_and_the_summary_agrees(host):
    host.start_job(f"{RUN} {WORK}")
    host.shell(f"{need_program('unshare')} --map-root-user --pid --fork {SERVER}")
    assert host.outcome() == JOBS
    assert "The node failed" in host.summary
    assert "All of the host's count as its own" in host.summary


@pytest.mark.parametrize("ids", [{"CI_JOB_ID": "1"}, JENKINS], ids=["GitLab", "Jenkins"])
def test_a_server_from_an_earlier_step_is_the_jobs(host, ids):
    host.shell(f"setsid -f {SERVER}; {WAIT}", **ids).wait(TIMEOUT_S)
    host.start_job(f"{RUN} {WORK}", **ids)
    assert host.outcome() == JOBS


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{SERVER} & {WAIT}; {RUN} {WORK}", JOBS),
        (f"{SERVER} & {WAIT}; (timeout 100 {RUN} {WORK}; exit $?)", JOBS),
        (f"{SERVER} & {WAIT}; sh -c '{RUN} {WORK}; exit $?'", UNKNOWN),
        (f"env -u TMPDIR setsid -f {SERVER}; {WAIT}; {RUN} {WORK}", UNKNOWN),
        (f"CI_GPU_DIR=/another/job {SERVER} & {WAIT}; {RUN} {WORK}", UNKNOWN),
    ],
    ids=["same shell", "behind wrappers", "outer shell", "detached", "with another recording"],
)
def test_a_server_that_a_shell_started_before_ci_gpu_is_never_left_out(host, script, expected):
    host.start_job(script)
    assert host.outcome() == expected


def test_a_server_from_before_the_jobs_shell_is_a_neighbour(host):
    host.shell(f"setsid -f {SERVER}; {WAIT}").wait(TIMEOUT_S)
    host.start_job(f"{RUN} {WORK}")
    assert host.outcome() == NEIGHBOURS
