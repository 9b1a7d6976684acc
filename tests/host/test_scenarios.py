"""Real workloads beside an idle GPU, each with a known cause."""

import os
import shlex
import subprocess
import sys

import pytest

from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import GIB, MIB
from ci_gpu.recording import inbox
from tests.host.job import COMPILE, SPIN, python, samples_for, start, work
from tests.support.program import ROOT, need_program
from tests.support.waiting import wait_for

DOWNLOAD = """
import os, socket, subprocess, sys, time

def ip(words, *before):
    subprocess.run([*before, "ip", *words.split()], check=True)

CLIENT = '''
import socket, sys
print(flush=True)
sys.stdin.readline()
connection = socket.create_connection(("10.0.0.1", 80))
while connection.recv(1 << 16):
    pass
'''
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
job = subprocess.Popen(["unshare", "--net", sys.executable, "-c", CLIENT], **pipes)
job.stdout.readline()
ip(f"link add outer type veth peer name eth0 netns {job.pid}")
inside = ("nsenter", f"--net=/proc/{job.pid}/ns/net")
for words, before in (("10.0.0.1/24 dev outer", ()), ("10.0.0.2/24 dev eth0", inside)):
    ip(f"address add {words}", *before)
    ip(f"link set {words.split()[-1]} up", *before)
server = socket.create_server(("10.0.0.1", 80))
print(job.pid, flush=True)
job.stdin.close()
connection = server.accept()[0]
while True:
    connection.sendall(bytes(50_000))
    time.sleep(0.05)
"""
COLD_READS = """
    descriptor = os.open("data", os.O_RDONLY)
    while True:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        for place in range(16):
            os.pread(descriptor, 1 << 20, place << 20)
            time.sleep(0.02)
"""


def report_after(program, sidecar, seconds=2):
    """Lets the job get going, and ends it later. Returns the report, and the longest idle stretch between."""
    program.wait_for_record(HostSample)
    samples_for(program, 0.5)
    inbox.send(str(program.recording), "phase", name="steady")
    samples_for(program, seconds)
    program.stop(sidecar)
    program.close()
    report = program.report()
    assert sum(report["idle_causes_s"].values()) == pytest.approx(report["devices"][0]["idle_s"], abs=0.01)
    return report, next(each for each in report["idle_stretches"] if each["phase"] == "steady")


def need_namespaces(*flags):
    if subprocess.run([need_program("unshare"), "--map-root-user", *flags, "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    return ["unshare", "--map-root-user", *flags]


def favoured(command):
    """Ahead of the other tests' processes, where this user may ask for that.

    With autogroups, `nice` counts only within a session, and each sidecar and probe has one of its own.
    """
    favour_session = "{ echo -15 >/proc/self/autogroup; } 2>/dev/null"
    return ["setsid", "nice", "-n", "-15", "sh", "-c", f"{favour_session}; {command}"]


def watch_for_a_stall(program, gpu, command, utilization):
    """Returns the job and its sidecar. The command burns no CPU before it is sampled."""
    program.env |= {"CI_GPU_STALL_AFTER": "1.5s", "CI_GPU_ON_STALL": "touch stalled"}
    job, sidecar = start(program, favoured(f"read _; {command}"), stdin=subprocess.PIPE)
    program.wait_for_record(HostSample)
    job.stdin.close()
    gpu.set(utilization=utilization, memory_used_bytes=8 * GIB)
    return job, sidecar


def test_short_lived_compilers_are_work_on_the_cpu_and_no_stall(idle, nvidia):
    need_program("gcc")
    _, sidecar = watch_for_a_stall(idle, nvidia.gpus[0], COMPILE, utilization=0)
    compilers = ("cc1", "gcc", "as", "ld", "collect2")
    idle.wait_for_record(HostSample, lambda sample: sample.process in compilers)
    report, longest = report_after(idle, sidecar)
    assert longest["cause"] == "cpu"
    assert longest["process"] in (*compilers, "sh")  # a tick that catches no compiler names their parent
    assert 0.25 < report["phases"][0]["cpu_cores_mean"] < 1.2
    assert report["host"]["scopes"]["cpu"] == "process_tree"
    assert "stall" not in [finding["code"] for finding in report["findings"]]
    assert not (idle.cwd / "stalled").exists()


def test_a_slow_download_into_the_jobs_own_namespace_is_the_network(idle):
    idle.env["PATH"] += f":{os.path.dirname(need_program('ip'))}"
    outside = [*need_namespaces("--net"), sys.executable, "-c", DOWNLOAD]
    server = subprocess.Popen(outside, env=idle.env, stdout=subprocess.PIPE)
    report, longest = report_after(idle, idle.start("watch", int(server.stdout.readline())))
    assert (longest["cause"], report["host"]["scopes"]["network"]) == ("network", "namespace")
    assert 100_000 < longest["bytes_per_s"] < 1_200_000
    assert report["host"]["network_received_bytes"] > 10 * report["host"]["network_sent_bytes"]


def test_cold_reads_are_the_disk_and_warm_ones_are_not(idle):
    with open(idle.cwd / "data", "wb") as file:
        file.write(os.urandom(16 * MIB))
        file.flush()
        os.fsync(file.fileno())
    if subprocess.check_output(["stat", "-fc", "%T", idle.cwd], text=True).strip() in ("tmpfs", "overlayfs"):
        pytest.skip("the temporary directory is on no disk of its own")
    own_network = need_namespaces("--net")
    _, sidecar = start(idle, [*own_network, *python(COLD_READS)])
    report, longest = report_after(idle, sidecar)
    assert (longest["cause"], report["host"]["disk_read_bytes"] > 16 * MIB) == ("disk", True)
    (idle.cwd / "data").read_bytes()
    start(idle, python(COLD_READS.replace("DONTNEED", "NORMAL")))
    samples_for(idle, 1)
    assert {each.disk_read_bytes_per_s for each in samples_for(idle, 1)} == {0}


@pytest.mark.parametrize(
    "start_job", ["ci-gpu run --tests -- cat", 'eval "$(ci-gpu start --env --tests)"; cat; ci-gpu stop']
)
def test_the_copy_of_the_plugin_is_not_the_jobs_use_of_the_disk(idle, start_job):
    job = subprocess.Popen(["sh", "-c", start_job], env=idle.env, cwd=idle.cwd, stdin=subprocess.PIPE)
    wait_for((idle.recording / "plugin/__pycache__").exists)
    samples_for(idle, 0.5)
    job.communicate()
    assert idle.report()["host"]["disk_written_bytes"] < MIB / 2


def test_a_sleep_beside_neighbours_that_work_is_waiting(idle, neighbour):
    neighbour(work(idle, "older"))
    _, sidecar = start(idle, "sleep 100; :")
    neighbour(work(idle, "younger"))
    report, longest = report_after(idle, sidecar, seconds=1)
    assert (longest["cause"], report["host"]["cpu_cores"]["max"] < 0.05) == ("waiting", True)
    assert report["host"]["memory_peak_bytes"] < 10 * MIB


def test_a_wait_for_docker_is_of_unknown_cause(idle):
    (idle.bin / "docker").symlink_to(need_program("sleep"))
    report, longest = report_after(idle, start(idle, "docker 100; :")[1], seconds=1)
    assert (longest["cause"], report["host"]["misses_work"]) == ("unknown", True)


@pytest.mark.parametrize(("command", "findings"), [(SPIN, ["cpu_throttled"]), ("sleep 100; :", [])])
def test_a_cpu_quota(idle, cgroups, command, findings):
    cgroups.make("cpu", {"cpu.cfs_quota_us": 10_000}, {"cpu.max": "10000 100000"})
    cgroups.make("cpuacct")
    job = subprocess.Popen(favoured(cgroups.enter(f"echo; {command}")), env=idle.env, stdout=subprocess.PIPE)
    job.stdout.readline()
    report, longest = report_after(idle, idle.start("watch", job.pid), seconds=7)
    assert [f["code"] for f in report["findings"] if f["level"] != "advice"] == findings
    assert longest["cause"] == ("cpu" if findings else "waiting")
    assert report["host"]["cpu_quota_cores"] == 0.1
    assert "cgroup" in report["host"]["scopes"]["cpu"]


@pytest.mark.parametrize(
    ("source", "status", "findings", "cause"),
    [
        ("held = b'x' * ((305 << 20) - used()); be_seen()", 0, ["host_near_oom"], None),
        ("open('big', 'wb').writelines(bytes(1 << 20) for _ in range(400)); be_seen()", 0, [], None),
        ("be_seen(); held = b'x' * (400 << 20)", 137, None, "host_out_of_memory"),
    ],
    ids=["held", "page cache", "killed"],
)
def test_a_limit_on_memory(idle, cgroups, source, status, findings, cause):
    cgroups.make(
        "memory", {"memory.limit_in_bytes": 320 * MIB}, {"memory.max": 320 * MIB, "memory.swap.max": 0}
    )
    used = "from ci_gpu.host.cgroup import Cgroups as C\nfrom ci_gpu.host.cgroup_usage import *\n"
    used += "used = lambda: memory_without_cache_bytes(C(os.getpid(), '/').find('memory'))\n"
    command = shlex.join([sys.executable, "-m", "ci_gpu", "run", "--", *python(used + source)])
    done = subprocess.run(["sh", "-c", cgroups.enter(f"exec {command}")], env=idle.env, cwd=idle.cwd)
    report = idle.report()
    assert (done.returncode, (report["verdict"] or {}).get("cause")) == (status, cause)
    assert (report["host"]["memory_limit_bytes"], report["host"]["oom_kills"]) == (320 * MIB, bool(status))
    assert findings in (None, [f["code"] for f in report["findings"] if f["level"] != "advice"])


def test_a_sleeping_wait_is_a_stall(idle, nvidia):
    job, sidecar = watch_for_a_stall(idle, nvidia.gpus[0], "sleep 100; :", utilization=0)
    wait_for((idle.cwd / "stalled").exists, "the stall command")
    idle.stop(sidecar)
    job.kill()
    assert "stall" in [finding["code"] for finding in idle.report()["findings"]]


def test_the_false_zeros_of_gvisor_are_unknown(simulated):
    sandbox = [need_program("runsc"), "--rootless", "--network=none", "do"]
    if subprocess.run([*sandbox, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("gVisor cannot run here")
    ci_gpu = f"{sys.executable} -m ci_gpu"
    script = (
        f"cd {ROOT}; {ci_gpu} run -- {shlex.join(python('be_seen()'))} 2>&1; "
        f"{ci_gpu} report; {ci_gpu} report --format csv"
    )
    environ = simulated.env | {"CI_GPU_SYSROOT": "/", "CI_GPU_INTERVAL": "0.5"}
    output = subprocess.check_output([*sandbox, "sh", "-c", script], env=environ, text=True, timeout=90)
    assert "Disk: unknown" in output
    assert "CPU: mean" in output
    assert "while the job waited" not in output
