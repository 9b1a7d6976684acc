"""The last export gets no more than its share of the end, and keeps to it. Nothing here is timed."""

import subprocess
import sys
from types import SimpleNamespace

from ci_gpu.export import exporter
from ci_gpu.settings import timeouts

WATCHED = """
import os
from ci_gpu.settings import timeouts
from ci_gpu.cli.main import main
from ci_gpu.export.exporter import Exporter

timeouts.EXPORT_ENDS_S = timeouts.WATCHDOG_S = 1000
Exporter.finish = lambda _, timeout_s: print(timeout_s, flush=True)
{}
main(["watch", "{}"], os.environ)
"""
SLOW_LOG_SEARCH = """
from ci_gpu.sidecar.logs import LogSearch
from ci_gpu.system.clock import Clock

def search(*_):
    later_ns = Clock().now_ns() + 2000 * 10**9
    Clock.now_ns = lambda _: later_ns
    print("searched")
    return []

LogSearch.errors = search
"""


def test_it_gets_its_own_limit_however_much_time_is_left(simulated, receiver):
    env = simulated.env | {"CI_GPU_ENDPOINT": receiver.url}
    command = [sys.executable, "-c", WATCHED.format("", 0)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as sidecar:
        simulated.wait_for_samples()
        sidecar.terminate()
        assert float(sidecar.stdout.readline()) == timeouts.LAST_EXPORT_S


def test_it_loses_no_time_to_a_search_of_the_logs(simulated, receiver):
    env = simulated.env | {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_LOGS": "job.log"}
    job = subprocess.Popen(["sleep", "600"], env=env)
    command = [sys.executable, "-c", WATCHED.format(SLOW_LOG_SEARCH, job.pid)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as sidecar:
        simulated.wait_for_samples()
        job.kill()
        job.wait()
        assert sidecar.stdout.readline() == "searched\n"
        assert float(sidecar.stdout.readline()) == timeouts.LAST_EXPORT_S


def test_it_waits_for_its_threads_no_longer_than_it_was_given(receiver, rig_for, monkeypatch):
    rig = rig_for(receiver)
    rig.sample(3)
    now_s, deadlines_s, join_by = exporter.time.monotonic(), [], exporter.join_by

    def join(threads, deadline_s):
        deadlines_s.append(deadline_s)
        join_by(threads, now_s + 60)

    monkeypatch.setattr(exporter, "time", SimpleNamespace(monotonic=lambda: now_s))
    monkeypatch.setattr(exporter, "join_by", join)
    rig.finish(timeout_s=1.5)
    assert set(deadlines_s) == {now_s + 1.5}
