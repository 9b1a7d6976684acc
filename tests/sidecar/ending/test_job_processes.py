"""Which processes may be ended. These tests only list processes, and end none but by their own handles."""

import json
import os
import signal
import subprocess
import sys

import pytest

from ci_gpu.system import procfs
from ci_gpu.system.signalling import is_running, send_signal
from tests.support.waiting import wait_for

# The watched process. It starts a stand-in for the sidecar, and sleepers before and after that.
WATCHED = """
import json, os, subprocess, sys

def sleeper(prefix="", orphan=False):
    command = f"{prefix} sleep 600"
    if not orphan:
        return subprocess.Popen(["sh", "-c", f"exec env {command}"], stdout=subprocess.DEVNULL).pid
    return int(subprocess.check_output(f"setsid env {command} >/dev/null & echo $!", shell=True))

def started(pids):
    for pid in pids.values():
        while open(f"/proc/{pid}/comm").read() != "sleep\\n":
            os.sched_yield()
    return pids

pids = started({"earlier": sleeper(), "earlier_holder": sleeper(orphan=True)})
subprocess.run(["sleep", "0.03"])  # start times are counted in ticks of 10 ms
sidecar = subprocess.Popen([sys.executable, "-c", *sys.argv[1:]], stdin=subprocess.PIPE, text=True)
pids |= started({
    "child": sleeper(),
    "tagged_child": sleeper("CI_GPU_RUN_ID=$TEST_FOLDER"),
    "tagged_orphan": sleeper("CI_GPU_RUN_ID=$TEST_FOLDER", orphan=True),
    "orphan": sleeper(orphan=True),
    "other_runs_orphan": sleeper("CI_GPU_RUN_ID=other", orphan=True),
    "other_jobs_child": sleeper("CI_JOB_ID=other"),
    "holder": sleeper(orphan=True),
    "other_jobs_holder": sleeper("CI_JOB_ID=other", orphan=True),
    "remembered_holder": sleeper("-u CI_JOB_ID", orphan=True),
    "unknown_holder": sleeper("-u CI_JOB_ID", orphan=True),
})
sidecar.communicate(json.dumps(pids))
"""
SIDECAR = """
import json, os, subprocess, sys
from ci_gpu.model.devices import Process
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.ending.job_processes import JobProcesses
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system import procfs

pids = json.load(sys.stdin)
probe = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
names = {pid: name for name, pid in pids.items()}
holders = {name: procfs.identity(procfs.stat(pid)) for name, pid in pids.items() if "holder" in name}
plan = plan_session("", Settings(), os.environ, WatchedProcess.find(os.getppid()))
plan = plan._replace(sampler=plan.sampler._replace(run_id=os.environ["TEST_FOLDER"]))
found = {}
for starter in ("run", "ci_hook", "caller"):
    job = JobProcesses(plan._replace(started_by=starter), None)
    job.remember([Process(0, lineage=(holders["remembered_holder"], plan.sampler.watched))])
    found[starter] = sorted(str(names.get(each.pid, each)) for each in job.find(set(holders.values())))
print(json.dumps(found))
"""


def test_only_what_is_known_to_be_the_jobs_may_be_ended(program):
    env = program.env | {"CI_JOB_ID": str(program.folder)}
    output = subprocess.check_output([sys.executable, "-c", WATCHED, SIDECAR], env=env)
    assert json.loads(output) == {
        "run": ["child", "other_jobs_child", "remembered_holder", "tagged_child", "tagged_orphan"],
        "ci_hook": ["earlier_holder", "holder", "tagged_child", "tagged_orphan"],
        "caller": ["child", "holder", "remembered_holder", "tagged_child", "tagged_orphan"],
    }


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_a_later_user_of_a_pid_gets_no_signal(program, monkeypatch, has_pidfds):
    if not has_pidfds:
        monkeypatch.delattr(os, "pidfd_open")
    child = subprocess.Popen(["sleep", "600"], env=program.env)
    process = procfs.stat(child.pid)
    earlier_user = process._replace(start_ticks=process.start_ticks - 1)
    assert not send_signal(earlier_user, signal.SIGKILL)
    assert send_signal(process, signal.SIGTERM)
    wait_for(lambda: not is_running(process))
    assert child.wait() == -signal.SIGTERM
