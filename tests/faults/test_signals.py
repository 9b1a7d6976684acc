"""Under `run`, the command and its script meet each signal as they would without it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ci_gpu.model.records import End, Sample
from ci_gpu.system import procfs
from tests.faults.scene import has_ended
from tests.support.program import need_program
from tests.support.waiting import wait_for

# It counts a signal until SIGUSR2, which is sent to `run` alone, and so is passed on after any other.
COUNTER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {number, signal.SIGUSR2})
print(os.getpid(), flush=True)
while signal.sigwaitinfo({number, signal.SIGUSR2}).si_signo == number:
    print("got", flush=True)
"""
WRAPPERS = {"run": ("run",), "pause": ("pause",), "pick": ("pick", "--count", "1")}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(autouse=True)
def locks(program):
    program.env["CI_GPU_LOCK_DIR"] = str(program.folder / "locks")


def start_counter(program, number, wrapper=("run",), before=""):
    script = f"number = {number:d}; {before}\n{COUNTER}"
    job = program.start(*wrapper, "--", sys.executable, "-c", script, start_new_session=True)
    pid = int(job.stdout.readline())
    wait_for(lambda: any("-ISBc" in child.cmdline() for child in psutil.Process(job.pid).children()))
    return job, psutil.Process(pid)


@each_wrapper
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda n: n.name)
def test_the_command_gets_each_signal_once(simulated, wrapper, number):
    job, _ = start_counter(simulated, number, wrapper)
    for send in (os.killpg, os.kill, os.killpg):
        send(job.pid, number)
        assert job.stdout.readline() == "got\n"
        time.sleep(0.2)  # else the kernel may merge two
    job.send_signal(signal.SIGUSR2)
    assert job.stdout.read() == ""
    simulated.finish(job)


def test_a_command_that_has_left_the_group_is_passed_the_groups_signal(simulated):
    job, _ = start_counter(simulated, signal.SIGTERM, before="import os; os.setsid()")
    os.killpg(job.pid, signal.SIGTERM)
    assert job.stdout.readline() == "got\n"


def test_sigkill_to_the_group_ends_the_command_and_all_else(simulated):
    job, command = start_counter(simulated, signal.SIGTERM)
    os.killpg(job.pid, signal.SIGKILL)
    wait_for(lambda: has_ended(command) and not simulated.processes())


@each_wrapper
@pytest.mark.parametrize(
    ("command", "goes_on"), [("exec sleep 60", False), ("trap 'exit 2' INT; sleep 60", True)]
)
def test_ctrl_c_stops_a_script_as_it_would_without_ci_gpu(simulated, wrapper, command, goes_on):
    script = f'ci-gpu {" ".join(wrapper)} -- sh -c "echo up; {command}"; echo went on'
    shell = subprocess.Popen(
        [need_program("bash"), "-c", script],
        env=simulated.env,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    wait_for(lambda: any(procfs.read(p.pid, "comm") == b"sleep\n" for p in simulated.processes()))
    os.killpg(shell.pid, signal.SIGINT)
    assert ("went on" in shell.communicate()[0]) == goes_on


@pytest.mark.parametrize("joins", [False, True], ids=["own sampler", "joined sampler"])
def test_the_open_batch_is_sent_at_sigterm_and_sampling_goes_on(simulated, receiver, joins):
    simulated.env["CI_GPU_ENDPOINT"] = receiver.url
    if joins:
        simulated.run("start", "--pid", os.getpid())
    job, _ = start_counter(simulated, signal.SIGTERM)
    samples = simulated.wait_for_samples(2)
    job.terminate()
    wait_for(lambda: len(receiver.events("ci.gpu.sample")) >= 2 * len(samples), timeout_s=20)
    assert len(simulated.wait_for_samples(3)) > len(samples)
    assert job.poll() is None
    assert simulated.records(Sample)[0].time_ns == receiver.events("ci.gpu.sample")[0].time_ns


def test_as_pid_1_it_reaps_orphans(simulated):
    script = "(sleep 0.1 &); (sleep 0.1 &); while grep -qs '(sleep)' /proc/[0-9]*/stat; do :; done; exit 5"
    unshare = [need_program("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc"]
    command = [*unshare, sys.executable, "-m", "ci_gpu", "run", "--", "sh", "-c", script]
    done = subprocess.run(command, env=simulated.env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "2 GPUs" in done.stderr) == (5, True)


def test_ctrl_c_after_the_command_has_ended_still_stops_the_script(simulated, receiver):
    receiver.always = "silent"
    job = simulated.start(
        "run",
        "--endpoint",
        receiver.url,
        "--",
        "true",
    )
    simulated.wait_for_record(End)
    job.send_signal(signal.SIGINT)
    simulated.finish(job, -signal.SIGINT)


LATE_WRAPPER = """
import os, signal, sys
from ci_gpu.sidecar.job_command import JobCommand

def be_late(pid):
    os.kill(os.getpid(), signal.SIGINT)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

job = JobCommand()
status = job.run(["sh", "-c", "exit 2"], os.environ, on_start=be_late)
job.follow_interrupt()
sys.exit(status)
"""


def test_an_interrupt_that_the_command_has_answered_before_ci_gpu_looks_is_not_passed_on():
    assert subprocess.run([sys.executable, "-c", LATE_WRAPPER]).returncode == 2
