import contextlib
import ctypes
import os
import time

import psutil

from ci_gpu.model.records import Fault, Sample
from tests.faults.scene import SLICE_BYTES
from tests.support.nvidia import DRIVER_NOT_LOADED
from tests.support.waiting import wait_for

READ = "nvmlDeviceGetMemoryInfo"


def hang_at_start(scene):
    scene.nvidia.hang("nvmlInit")
    scene.begin()
    scene.wait_for_gap("starting")


def break_reads(action, reason, scene):
    scene.begin_sampling()
    rule = getattr(scene.nvidia, action)(READ)
    scene.wait_for_gap(reason)
    rule.release()
    scene.wait_for_recovery()


def hang_until_the_end(scene):
    scene.begin_sampling()
    rule = scene.nvidia.hang(READ)
    wait_for(lambda: rule.hits)
    time.sleep(scene.rng.uniform(0.3, 0.6))  # some ticks, and less than a read may take


def slow_calls(call_s, scene):
    scene.begin_sampling()
    scene.nvidia.delay("nvml*", call_s)
    scene.program.wait_for_samples(4)
    yield
    assert "gave no answer" not in scene.stderr
    assert scene.program.records(Fault) == []


def hang_at_shutdown(scene):
    scene.nvidia.hang("nvmlShutdown")
    scene.begin_sampling()


def unkillable_probes(scene):
    """A traced process stops at every signal and at its exit, like one that is stuck in the kernel."""
    seize, trace_exit, detach, ptrace = 0x4206, 0x40, 17, ctypes.CDLL(None).ptrace
    scene.begin_sampling()
    stuck = []
    for _ in range(2):
        [probe] = wait_for(lambda: [p for p in scene.program.probes() if p not in stuck])
        scene.wait_for_recovery()
        assert ptrace(seize, probe.pid, None, ctypes.c_void_p(trace_exit)) == 0
        probe.suspend()
        stuck.append(probe)
    gaps = len(scene.program.records())
    wait_for(lambda: len(scene.program.records()) > gaps + 60, "more time than the back-off")
    assert set(scene.program.probes()) == set(stuck)
    for probe in stuck:
        while os.WIFSTOPPED(os.waitpid(probe.pid, 0)[1]) and ptrace(detach, probe.pid, None, None):
            pass
    scene.wait_for_recovery()


def noise(endless, scene):
    scene.begin_sampling()
    rule = scene.nvidia.noise(READ, endless=endless)
    scene.wait_for_gap("timeout") if endless else scene.program.wait_for_samples(2)
    assert rule.hits


def endless_tool(scene):
    scene.use_the_tool()
    scene.begin_sampling()
    scene.nvidia.noise(READ, endless=True)
    records = len(scene.program.records())
    wait_for(lambda: len(scene.program.records()) > records + 20)
    assert scene.sidecar.memory_info().rss < 100 << 20
    for process in scene.program.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # probes and tools come and go
            assert process.memory_info().rss < 100 << 20


def lost_gpu(scene):
    scene.begin_sampling()
    scene.gpus[0].lose()
    assert scene.program.wait_for_record(Fault).kind == "lost"
    assert [r.status for r in scene.program.wait_for_samples()[-1].readings] == ["lost", None]


def driver_comes_back(scene):
    scene.begin_sampling()
    rule = scene.nvidia.fail("*", error=DRIVER_NOT_LOADED)
    scene.wait_for_gap("driver_error")
    rule.release()
    scene.wait_for_recovery()


def mig_rebuilt(scene):
    """The job's slice goes, and a neighbour's takes over its handle."""
    card = scene.gpus[0]
    own = card.add_slice(memory_used_bytes=SLICE_BYTES, utilization=63).uuid
    scene.program.env["CUDA_VISIBLE_DEVICES"] = f"{scene.gpus[1].uuid},{own}"
    scene.begin_sampling()
    card.remove_slices()
    scene.neighbours.append(card.add_slice("2g.20gb", memory_used_bytes=7).uuid)
    scene.program.wait_for_record(Sample, lambda sample: sample.readings[-1].status == "unsupported_mig")


def hang_as_the_job_ends(scene):
    """No signal comes, and the receiver is of no help either."""
    scene.receiver.always = "silent"
    hang_until_the_end(scene)
    scene.let_the_job_end()
