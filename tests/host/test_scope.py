"""Whose use the host's metrics are."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.host.cgroup_usage import CgroupUsage
from ci_gpu.host.limits import Limits
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import HostScopes
from ci_gpu.model.units import GIB, MIB
from ci_gpu.system import procfs
from tests.ci.podman import write_tool
from tests.host.job import SPIN, python, samples_for, start, work
from tests.support.replay import write_tree
from tests.support.waiting import wait_for

BURN = "import time\nwhile time.process_time() < {}: pass"


def cpu_s(report):
    return report["host"]["cpu_cores"]["mean"] * report["host"]["sampled_s"]


def test_a_childs_time_counts_once_however_long_it_lived(idle):
    source = f"""
        be_seen(0.5)
        for seconds in [0.05] * 8 + [0.6]:
            subprocess.run(["sh", "-c", '"$@"; :', "sh", sys.executable, "-Sc", {BURN!r}.format(seconds)])
        be_seen(0.5)
        print(sum(os.times()[:4]), flush=True)
    """
    used_s = float(idle.run("run", "--", *python(source)).stdout)
    assert cpu_s(idle.report()) == pytest.approx(used_s, abs=0.3)


def test_children_that_nobody_reaps_hide_no_later_work(idle):
    source = f"""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        subprocess.run([sys.executable, "-Sc", {BURN!r}.format(0.8)])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        be_seen(1)
        subprocess.run([sys.executable, "-m", "ci_gpu", "mark", "later"])
        be_seen(0.3)
        for _ in range(10):
            subprocess.run([sys.executable, "-Sc", {BURN!r}.format(0.05)])
        be_seen(0.3)
    """
    idle.run("run", "--", *python(source))
    [phase] = idle.report()["phases"]
    assert phase["cpu_cores_mean"] * phase["duration_s"] > 0.42


def test_forks_do_not_count_their_parents_memory_again(idle):
    idle.env["CI_GPU_INTERVAL"] = "1"  # so that they come in the same tick as that memory
    source = """
        held = b"x" * (200 << 20)
        for number in range(3):
            if not os.fork():
                more = b"y" * (100 << 20) if number == 0 else b""
                be_seen(1)
                os._exit(0)
        for _ in range(3):
            os.wait()
    """
    idle.run("run", "--", *python(source))
    assert 300 * MIB < idle.report()["host"]["memory_peak_bytes"] < 370 * MIB


def test_a_process_that_has_ended_is_not_named_for_later_work(idle):
    (idle.bin / "earlier").symlink_to("/bin/sh")
    start(idle, f"timeout 0.7 earlier -c '{SPIN}'; sleep 1; touch later; while :; do /bin/true; done")
    wait_for((idle.cwd / "later").exists)
    assert "earlier" not in {each.process for each in samples_for(idle, 1)}


def test_the_brief_children_of_an_ancestor_in_the_jobs_cgroup_are_not_the_jobs(idle, cgroups, neighbour):
    cgroups.make("cpuacct")
    neighbour(cgroups.enter("sleep 100 & echo $! >new; mv new pid; while :; do /bin/true; done"))
    wait_for((idle.cwd / "pid").exists)
    idle.start("watch", (idle.cwd / "pid").read_text().strip())
    idle.wait_for_record(HostSample)
    assert median(each.cpu_cores for each in samples_for(idle, 1.25)) < 0.1


def test_a_daemon_is_the_jobs_if_it_has_the_jobs_id(idle, neighbour):
    idle.env["BUILDKITE_JOB_ID"] = "a"
    job, _ = start(idle, f"read _; (setsid {work(idle, 'ours')} &); sleep 100; :", stdin=subprocess.PIPE)
    idle.wait_for_record(HostSample)
    neighbour(f"(setsid {work(idle, 'theirs')} &)", BUILDKITE_JOB_ID="b")
    assert max(each.cpu_cores for each in samples_for(idle, 1)) < 0.05
    job.stdin.close()
    idle.wait_for_record(HostSample, lambda each: each.process == "ours")


def test_a_daemon_with_no_id_is_the_jobs_only_if_it_is_in_the_jobs_own_cgroup(idle, cgroups, neighbour):
    orphan_pid = subprocess.check_output("sleep 100 >/dev/null & echo $!", shell=True, env=idle.env)
    if procfs.stat(int(orphan_pid)).parent_pid != 1:
        pytest.skip("a subreaper takes this host's orphans")
    cgroups.make("cpuacct")
    ours = f"(setsid env -u CI_GPU_DIR {work(idle, 'ours')} &)"
    script = cgroups.enter(f"echo; read _; {ours}; sleep 100; :")
    job = subprocess.Popen(["sh", "-c", script], env=idle.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    idle.start("watch", job.pid)
    idle.wait_for_record(HostScopes, lambda record: "cgroup" in record.scopes["cpu"])
    neighbour(f"(setsid {work(idle, 'theirs')} &)").wait()
    assert max(each.cpu_cores for each in samples_for(idle, 1)) < 0.05
    job.stdin.close()
    idle.wait_for_record(HostSample, lambda each: each.process == "ours")
    assert "theirs" not in {each.process for each in idle.records(HostSample)}


def test_a_cgroup_is_the_jobs_only_while_no_neighbour_is_in_it(idle, cgroups, neighbour):
    cgroups.make("cpuacct")
    job = subprocess.Popen(
        ["sh", "-c", cgroups.enter("echo; sleep 100; :")], env=idle.env, stdout=subprocess.PIPE
    )
    job.stdout.readline()
    idle.start("watch", job.pid)
    idle.wait_for_record(HostScopes, lambda record: "cgroup" in record.scopes["cpu"])
    neighbour(cgroups.enter(f"exec {work(idle, 'other')}"))
    idle.wait_for_record(HostScopes, lambda record: record.scopes["cpu"] == "process_tree")
    assert max(each.cpu_cores for each in samples_for(idle, 1)) < 0.05


@pytest.mark.parametrize("has_started", [True, False])
def test_the_metrics_are_those_of_the_container(idle, cgroups, neighbour, has_started):
    """A container that was only created has no pid yet, and is known by the id in its cgroup's path."""
    if not has_started:
        cgroups.make("cpuacct")
    contained = neighbour(cgroups.enter(f"exec {work(idle, 'inside')}"))
    wait_for(lambda: procfs.stat(contained.pid).name == "inside")
    state = {"Status": "running", "Pid": contained.pid} if has_started else {"Status": "created", "Pid": 0}
    described = {
        "Id": f"ci-gpu-test-{os.getpid()}",
        "Name": "/job",
        "State": state,
        "HostConfig": {"Privileged": True},
    }
    write_tool(idle, "docker", f"echo '{json.dumps([described])}'")
    idle.env["CI_GPU_CONTAINER"] = "job"
    start(idle, work(idle, "outside", cores=0.4))
    idle.wait_for_record(HostSample)
    assert {each.process for each in samples_for(idle, 1)} == {"inside"}


def test_a_process_whose_environment_hangs_stops_no_sample(idle, neighbour):
    hang = "import time, ci_gpu.system.procfs as p; p.environ = lambda pid: time.sleep(999)"
    job = subprocess.Popen(["sleep", "100"], env=idle.env)
    source = f"{hang}; import runpy; runpy.run_module('ci_gpu', run_name='__main__')"
    sidecar = subprocess.Popen([sys.executable, "-c", source, "watch", str(job.pid)], env=idle.env)
    idle.wait_for_record(HostSample)
    neighbour("(setsid sleep 100 &)")
    assert samples_for(idle, 1)
    sidecar.terminate()
    assert sidecar.wait(30) == 0


def test_they_can_be_turned_off(idle):
    sidecar = idle.watch("--no-host-metrics")
    idle.wait_for_samples(4)
    idle.stop(sidecar)
    assert (idle.records(HostSample), idle.report()["host"]) == ([], None)
    done = idle.run("check", "--fail-on", "host_near_oom", status=3)
    assert "not sampled" in done.stdout + done.stderr


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """A pod's cgroup with a container's below it. The kernel that runs the tests may have only version 1."""
    files = {
        "cgroup": b"0::/pod/job\n",
        "mountinfo": b"36 27 0:32 / /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw\n",
    }
    monkeypatch.setattr(procfs, "read", lambda _, file: files[file])
    folder = tmp_path / "sys/fs/cgroup/pod"
    stat = f"anon {GIB}\nfile {5 * GIB}\nshmem {GIB}\ninactive_file {3 * GIB}\nactive_file {GIB}\n"
    common = {"cgroup.type": "domain", "memory.current": 6 * GIB, "memory.stat": stat}
    write_tree(folder, common | {"cpu.max": "200000 100000\n", "memory.max": 7 * GIB})
    write_tree(
        folder / "job", common | {"cpu.max": "max 100000\n", "memory.max": "max\n", "cgroup.procs": "7\n"}
    )
    write_tree(tmp_path, {"sys/dev/block/253:0/slaves/sda": ""})

    def count(step):
        files = {
            "job/cpu.stat": f"usage_usec {step * 100}\n",
            "job/io.stat": "".join(
                f"{each} rbytes={step * 30} wbytes={step * 10}\n" for each in ("8:0", "253:0")
            ),
            "job/io.pressure": f"some avg10=0.00 avg60=0.00 total={step * 5}\nfull avg10=0.00 total=1\n",
            "cpu.stat": f"usage_usec 9\nnr_periods {step * 10}\nnr_throttled {step * 4}\n",
        }
        for name, text in files.items():
            (folder / name).write_text(text)

    return Cgroups(7, str(tmp_path)), count


def test_version_2_gives_the_jobs_use(version_2, tmp_path):
    cgroups, count = version_2
    usage = CgroupUsage(cgroups, str(tmp_path))
    usage.review(lambda: {8}, set())
    for step in (1, 2):
        count(step)
        figures = (
            usage.take_cpu_ns(),
            usage.memory_bytes(),
            usage.take_disk_bytes(),
            usage.take_disk_wait_ns(),
        )
    assert figures == (100_000, GIB, (30, 10), 5000)
    Path(cgroups.find("").folder, "cgroup.procs").write_text("7\n8\n")
    usage.review(lambda: {8}, set())
    assert (usage.take_cpu_ns(), usage.memory_bytes(), usage.take_disk_bytes()) == (None, None, None)


@pytest.mark.parametrize(("has_ended", "reviews"), [(True, 1), (False, 6)])
def test_a_cgroup_is_the_jobs_again_once_its_neighbour_has_left(version_2, tmp_path, has_ended, reviews):
    cgroups, _ = version_2
    processes = Path(cgroups.find("").folder, "cgroup.procs")
    usage = CgroupUsage(cgroups, str(tmp_path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        processes.write_text(f"7\n{other.pid}\n")
        usage.review(lambda: {other.pid}, set())
        processes.write_text("7\n")
        if has_ended:
            other.communicate()
        for _ in range(reviews):
            assert usage.memory_bytes() is None
            usage.review(lambda: {other.pid}, set())
    assert usage.memory_bytes() == GIB


@pytest.mark.parametrize(
    "layout",
    [
        "8:0 8:16 rbytes={read} wbytes={written} rios=9 wios=0 dbytes=0 dios=0\n",
        "7:1 8:0 8:16 rbytes={read} wbytes={written} rios=9\n",
        "253:0 8:0 rbytes={read} wbytes={written}\n",  # the counts are not those of the stacked device
        "8:16 253:0 rbytes={read} wbytes={written}\n8:0 rbytes={read} wbytes={written}\n",
        "8:16 rbytes={read} wbytes=0 8:0 rbytes=0 wbytes={written}\n",
        "8:16 \n\n8:0 rbytes={read} wbytes={written} cost.vrate=100.00 cost.usage=7\n7:1 7:2",
        "253:0 rbytes={read} wbytes={written}\n(unknown) rbytes={read} wbytes={written}\n",
        pytest.param("7:1 rbytes=1 wbytes=0\n" * 900 + "8:0 rbytes={read} wbytes={written}\n", id="long"),
    ],
)
def test_disk_traffic_belongs_to_the_last_device_named_before_it(version_2, tmp_path, layout):
    cgroups, _ = version_2
    usage = CgroupUsage(cgroups, str(tmp_path))
    usage.review(lambda: {8}, set())
    for step in (1, 2):
        Path(cgroups.find("").folder, "io.stat").write_text(layout.format(read=step * 30, written=step * 10))
        traffic_bytes = usage.take_disk_bytes()
    assert traffic_bytes == (30, 10)


def test_an_ancestors_quota_and_limit_bind_the_job(version_2):
    cgroups, count = version_2
    limits = Limits(cgroups)
    limits.review()
    percents = []
    for step in (1, 2):
        count(step)
        percents.append(limits.take_throttled_percent())
    assert (limits.quota_cores, percents) == (2, [None, 40])
    assert (limits.memory_bytes, limits.free_memory_bytes()) == (7 * GIB, 5 * GIB)
