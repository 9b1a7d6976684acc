"""How long an interrupted process gets for its report."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.ending import grace
from ci_gpu.sidecar.ending.escalation import Escalation
from ci_gpu.system import procfs
from ci_gpu.system.signalling import is_running
from tests.support.waiting import TIMEOUT_S, wait_for

GRACE_S = 0.2
# Until someone reads the pipe, the spawn holds the process in the kernel as a slow disk does.
OPENS_THE_PIPE = "(os.POSIX_SPAWN_OPEN, 1, 'pipe', os.O_WRONLY, 0)"
WAITS_IN_THE_KERNEL = f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[{OPENS_THE_PIPE}])"
PROGRAM = """
import os, time
try:
    print(flush=True)
    while True: time.sleep(0.01)
except KeyboardInterrupt:
    {}
"""


@pytest.fixture
def interrupt(tmp_path, monkeypatch):
    """Starts a program that runs a statement at SIGINT. Returns it, and the future of its interruption."""
    monkeypatch.setattr(timeouts, "AFTER_SIGINT_S", GRACE_S)
    monkeypatch.setattr(timeouts, "AFTER_SIGINT_AT_MOST_S", 2 * TIMEOUT_S)
    os.mkfifo(tmp_path / "pipe")
    children = []

    def start(statement):
        command = [sys.executable, "-S", "-c", PROGRAM.format(statement)]
        child = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
        children.append(child)
        child.stdout.readline()
        process = procfs.stat(child.pid)
        return process, pool.submit(Escalation([process], lambda: False).interrupt)

    with ThreadPoolExecutor() as pool:
        yield start
        reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
        for child in children:
            child.kill()
            child.communicate()
        os.close(reader)


@pytest.mark.parametrize("statement", ["time.sleep(600)", "while True: pass"])
def test_a_process_that_sleeps_or_spins_uses_up_its_time(interrupt, statement):
    process, interruption = interrupt(statement)
    interruption.result(TIMEOUT_S)
    assert is_running(process)


def test_a_process_that_the_host_keeps_waiting_gets_longer(interrupt):
    process, interruption = interrupt(WAITS_IN_THE_KERNEL)
    wait_for(lambda: procfs.stat(process.pid).state == b"D")
    assert not wait([interruption], 3 * GRACE_S).done


def test_a_process_that_is_stuck_in_the_kernel_is_not_awaited_for_ever(interrupt, monkeypatch):
    monkeypatch.setattr(timeouts, "AFTER_SIGINT_AT_MOST_S", 2 * GRACE_S)
    process, interruption = interrupt(WAITS_IN_THE_KERNEL)
    interruption.result(TIMEOUT_S)
    assert is_running(process)


@pytest.mark.parametrize(
    ("states", "cpu_s", "used_s"),
    [
        ([b"S"], [0], 10),
        ([b"R"], [0.25], 0.25),
        ([b"R"], [80], 10),  # on eight cores
        ([b"S", b"R"], [0, 0.25], 0.25),  # xdist's controller waits for its worker
        ([b"R", b"D"], [10, 0], 0),
    ],
)
def test_what_counts_of_ten_seconds(monkeypatch, states, cpu_s, used_s):
    processes = [SimpleNamespace(pid=pid, state=state) for pid, state in enumerate(states)]
    host = SimpleNamespace(running_stat=processes.__getitem__, cpu_ns=lambda pid: 0, monotonic=lambda: 0)
    monkeypatch.setattr(grace, "procfs", host)
    monkeypatch.setattr(grace, "time", host)
    clock = grace.GraceClock(processes)
    host.monotonic = lambda: 10
    host.cpu_ns = lambda pid: cpu_s[pid] * NS_PER_S
    assert clock.used_s() == used_s
