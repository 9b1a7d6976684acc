import json
import os
import signal
import subprocess
import sys

import pytest

from ci_gpu.model.records import Devices, End, Gap, Mark, MemoryReads, Sample
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.recording import inbox
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.clock import steady_ns
from tests.support.waiting import wait_for


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_it_cleanly_and_silently(simulated, number):
    sidecar = simulated.watch()
    simulated.wait_for_samples(2)
    sidecar.send_signal(number)
    done = simulated.finish(sidecar)
    assert (done.stdout, done.stderr, simulated.records()[-1].reason) == ("", "", "signal")
    assert simulated.processes() == []


@pytest.mark.usefixtures("cold")
def test_the_first_sample_does_not_wait_for_the_interval(simulated):
    sidecar = simulated.watch(CI_GPU_INTERVAL="1h")
    simulated.wait_for_record(Sample)
    simulated.stop(sidecar)
    assert len(simulated.records(Sample)) == 1


def test_it_ends_when_the_process_is_a_zombie(simulated):
    job = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    sidecar = simulated.start("watch", job.pid)
    simulated.wait_for_samples()
    job.stdin.close()
    simulated.finish(sidecar)
    assert simulated.records(End)[0].reason == "process_ended"
    job.wait()


def test_a_reused_pid_counts_as_ended():
    watched = WatchedProcess.find(os.getpid())
    assert not watched.has_ended()
    assert watched._replace(start_ticks=watched.start_ticks - 1).has_ended()


@pytest.mark.parametrize(
    ("pid", "variables", "cause"),
    [
        (os.getpid(), {}, "no accelerator driver"),
        (2**22 + 1, {"CI_GPU_SOURCE": "simulated"}, "is not running"),
    ],
    ids=["no GPU", "no process"],
)
def test_a_failure_is_one_line_and_fails_only_when_strict(program, pid, variables, cause):
    [line] = program.run(pid, **variables).stderr.splitlines()
    assert cause in line
    program.run(pid, "--strict", status=1, **variables)
    assert program.records(Sample) == []


def test_a_bad_setting_is_one_line_and_sampling_goes_on(simulated):
    sidecar = simulated.watch(CI_GPU_BATCH_INTERVAL="soon")
    simulated.wait_for_samples()
    [line] = simulated.stop(sidecar).stderr.splitlines()
    assert "CI_GPU_BATCH_INTERVAL: expected a duration" in line


def test_disabled_it_does_nothing(simulated):
    assert simulated.run(os.getpid(), CI_GPU_DISABLED="1").stderr == ""
    assert not simulated.recording.exists()


@pytest.mark.usefixtures("cold")
def test_with_no_endpoint_it_loads_nothing_heavy_and_opens_no_socket(program, nvidia):
    nvidia.add_gpu()
    sidecar = program.watch()
    program.wait_for_samples(3)
    for process in program.processes():
        assert process.net_connections("all") == []
        assert [m.path for m in process.memory_maps() if "_ssl" in m.path or "upb" in m.path] == []
    program.stop(sidecar)


def test_a_probe_has_neither_the_jobs_pipes_nor_its_tokens_nor_its_modules(simulated):
    (simulated.folder / "pynvml.py").write_text("raise SystemExit")
    reader, writer = os.pipe()
    variables = {"ACTIONS_RUNTIME_TOKEN": "secret", "VENDOR_OPTION": "kept"}
    sidecar = simulated.watch(pass_fds=[writer], PYTHONPATH=simulated.folder, **variables)
    simulated.wait_for_samples()
    [probe] = simulated.probes()
    held = {os.stat(entry.path).st_ino for entry in os.scandir(f"/proc/{probe.pid}/fd")}
    jobs_pipes = {os.fstat(fd).st_ino for fd in (reader, sidecar.stdout.fileno(), sidecar.stderr.fileno())}
    assert not held & jobs_pipes
    assert [probe.environ().get(name) for name in variables] == [None, "kept"]
    path = probe.cmdline()
    assert path.index(str(simulated.folder)) > max(path.index(p) for p in sys.path if "site-packages" in p)


def test_a_peak_between_samples_is_caught(program, nvidia):
    gpu = nvidia.add_gpu(memory_used_bytes=1 << 20)
    program.watch(CI_GPU_INTERVAL="2", CI_GPU_PEAK_INTERVAL="20ms")
    program.wait_for_samples()
    gpu.set(memory_used_bytes=9 << 20)
    program.wait_for_record(MemoryReads, lambda reads: reads.used_bytes[gpu.uuid] == 9 << 20)
    gpu.set(memory_used_bytes=1 << 20)
    program.wait_for_record(Sample, lambda sample: sample.readings[0].memory_peak_bytes == 9 << 20)


def test_memory_is_read_between_samples_only_while_a_test_runs(simulated):
    simulated.watch(CI_GPU_INTERVAL="0.3")
    simulated.wait_for_samples(2)
    assert simulated.records(MemoryReads) == []
    inbox.send(str(simulated.recording), "test_start", name="t", process="1:0")
    simulated.wait_for_record(MemoryReads)
    inbox.send(str(simulated.recording), "test_end", name="t", process="1:0")
    assert simulated.wait_for_samples(3)[-1].readings[0].memory_peak_bytes is None


def test_a_device_that_hangs_is_set_aside_and_comes_back(program, nvidia):
    sick, well = nvidia.add_gpus(2)
    program.watch()
    program.wait_for_samples()
    hang = nvidia.hang("nvmlDeviceGetMemoryInfo", sick)
    program.wait_for_record(Sample, lambda sample: [r.uuid for r in sample.readings] == [well.uuid])
    assert program.wait_for_record(Gap, lambda gap: gap.uuids == (sick.uuid,)).reason == "timeout"
    hang.release()
    wait_for(lambda: len(program.records(Sample)[-1].readings) == 2 and len(program.probes()) == 1)


def test_a_source_that_keeps_crashing_gives_way_and_comes_back(program, nvidia):
    nvidia.add_gpu()
    crash = nvidia.crash("nvmlDeviceGetSamples")  # which nvidia-smi does not call
    program.watch()
    program.wait_for_record(Devices, lambda record: record.devices[0].source == "nvidia-smi")
    program.wait_for_samples()
    crash.release()
    wait_for(lambda: program.records(Devices)[-1].devices[0].source == "nvml")
    program.wait_for_samples()


def test_a_hung_probe_dies_with_its_sidecar(program, nvidia):
    nvidia.add_gpu()
    hang = nvidia.hang("nvmlInit")
    sidecar = program.watch()
    wait_for(lambda: hang.hits)
    sidecar.kill()
    program.wait_for_no_process()
    assert program.report()["state"] == "killed"


def test_what_an_earlier_run_left_in_the_inbox_is_not_obeyed(simulated):
    (simulated.recording / "private/inbox").mkdir(parents=True)
    long_ago_ns, just_now_ns = steady_ns() - 60 * NS_PER_S, steady_ns()
    left = [("phase", long_ago_ns), ("test_start", long_ago_ns), ("stop", just_now_ns), ("stop", 1 << 62)]
    lines = [json.dumps({"steady_ns": time_ns, "kind": kind, "name": "old"}) for kind, time_ns in left]
    (simulated.recording / "private/inbox/messages").write_text("\n".join([*lines, ""]))
    sidecar = simulated.watch()
    simulated.wait_for_samples(3)
    simulated.stop(sidecar)
    assert (simulated.records(Mark), simulated.records()[-1].reason) == ([], "signal")


def test_sampling_goes_on_after_a_malformed_stall_command(program, nvidia):
    flag = program.folder / "stalled"
    job = subprocess.Popen(["sleep", "600"], env=program.env)
    nvidia.add_gpu().hold(4 * GIB, job.pid)
    sidecar = program.start(job.pid, CI_GPU_ON_STALL=f"touch {flag}\n'", CI_GPU_STALL_AFTER="0.3")
    wait_for(flag.exists, "the stall")
    program.wait_for_samples(3)
    program.stop(sidecar)
    assert program.report()["state"] == "ended"
