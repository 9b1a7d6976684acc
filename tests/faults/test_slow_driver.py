"""Eight GPUs on a driver whose calls are slow, and some of which lock every GPU of the host.

tests/sampler/probe/test_poller.py has how the time is shared over a longer run.
"""

import subprocess
import sys
import threading
import time

import pytest

from ci_gpu.model.records import Devices, Fault, Gap, Sample
from tests.devices.stand_ins.layouts import CARDS, npu_smi
from tests.devices.stand_ins.libraries import LIBRARY
from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests
from tests.support.nvidia import GIB, LOCKING_CALLS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("lean", "warm_pytest")

BY_TURNS = """
    import time
    import pytest
    from tests.support.nvidia import GIB, Nvidia

    gpus = Nvidia.attach().gpus

    @pytest.mark.parametrize("number", range({count}))
    def test_it(number):
        gpus[{gpu}].hold((1 if number % 2 else 30) * GIB)
        time.sleep({seconds})
        gpus[{gpu}].hold(0)
"""
CHURN = """
    import time
    from tests.support.nvidia import GIB, Nvidia

    gpus = Nvidia.attach().gpus

    def test_it():
        for step in range(100):
            for gpu in gpus:
                gpu.hold(GIB + step)
            time.sleep(0.025)
"""


def run_tests(program, *options):
    program.run("run", "--tests", "--", *PYTEST, *QUIET, *options, CI_GPU_INTERVAL=1)
    return program.report()


def reasons_for_gaps(program):
    """Without the one that a busy machine causes."""
    return {gap.reason for gap in program.records(Gap)} - {"suspended"}


def readings_of(samples, gpu):
    """Each with its time, if it has utilization and memory."""
    pairs = (
        (r.read_start_ns or sample.time_ns, r)
        for sample in samples
        for r in sample.readings
        if r.uuid == gpu.uuid
    )
    return [(time_ns, r) for time_ns, r in pairs if None not in (r.utilization, r.memory_used_bytes)]


@pytest.mark.parametrize(("source", "ticks"), [("nvml", 3), ("nvidia-smi", 6)])
def test_at_25_ms_every_gpu_is_in_nine_ticks_of_ten(program, nvidia, source, ticks):
    gpus = nvidia.add_gpus(8, utilization=40, memory_used_bytes=GIB)
    nvidia.delay("nvml*", 0.025)
    sidecar = program.watch(CI_GPU_INTERVAL=1, CI_GPU_SOURCE=source)
    samples = program.wait_for_samples(ticks)
    if source == "nvidia-smi":  # a tool has no virtual clock on which to check that nothing starves
        wait_for(
            lambda: all(d.inventory.get("fan_percent") == 30 for d in program.records(Devices)[-1].devices)
        )
        wait_for(
            lambda: all(any(r.power_w for _, r in readings_of(program.records(Sample), g)) for g in gpus)
        )
    assert program.stop(sidecar).stderr == ""
    due_ticks = round((samples[-1].time_ns - samples[0].time_ns) / 1e9) + 1
    assert min(len(readings_of(samples, gpu)) for gpu in gpus) >= 0.9 * due_ticks - 1
    report = program.report()
    assert (report["faults"], report["utilization_mean"], report["memory_peak_bytes"]) == ([], 40, GIB)


def test_at_120_ms_the_gpus_take_turns_and_the_rest_is_a_gap(program, nvidia):
    gpus = nvidia.add_gpus(8, utilization=40)
    for gpu in gpus:
        gpu.hold(GIB)
    nvidia.delay("nvmlInit*", 1)  # a slow start
    sidecar = program.watch(CI_GPU_INTERVAL=1)
    program.wait_for_samples()
    nvidia.delay("nvml*", 0.12)
    samples = program.wait_for_samples(4)
    assert program.stop(sidecar).stderr == ""
    turns = [len(readings_of(samples, gpu)) for gpu in gpus]
    assert 2 <= min(turns) >= max(turns) - 1
    assert reasons_for_gaps(program) == {"starting", "slow_driver"}
    report = program.report()
    assert report["faults"] == []
    for device in report["devices"]:
        gaps_s = sum(gap["duration_s"] for gap in report["gaps"] if gap["uuid"] in (None, device["uuid"]))
        assert gaps_s == pytest.approx(device["unknown_s"], abs=1)


def test_a_reading_is_sent_with_the_time_at_which_it_was_read(program, nvidia, receiver):
    last = nvidia.add_gpus(8)[-1]
    nvidia.delay("nvml*", 0.025)
    sidecar = program.watch(CI_GPU_INTERVAL=1, CI_GPU_ENDPOINT=receiver.url)
    program.wait_for_samples()
    calls = nvidia.calls("nvmlDeviceGetUtilizationRates")
    wait_for(lambda: nvidia.calls("nvmlDeviceGetUtilizationRates") > calls + 1)  # a tick has begun
    changed_ns = time.time_ns()
    last.set(utilization=77)
    program.wait_for_record(Sample, lambda sample: sample.readings[-1].utilization == 77)
    program.stop(sidecar)
    assert (
        min(e.time_ns for e in receiver.events("ci.gpu.sample") if e.attributes["gpu.utilization"])
        > changed_ns
    )


@pytest.mark.parametrize(("gpu", "options"), [(0, ()), (7, ()), (3, ("-p", "xdist", "-n", "2"))])
def test_no_test_gets_anothers_memory(program, nvidia, gpu, options):
    nvidia.add_gpus(8)
    nvidia.delay("nvml*", 0.01)
    write_tests(program, BY_TURNS.format(count=10, gpu=gpu, seconds=0.35))
    report = run_tests(program, *options)
    peaks = {int(test["id"][:-1].partition("[")[2]): test["memory_peak_bytes"] for test in report["tests"]}
    assert {peaks[number] for number in range(1, 10, 2)} <= {None, GIB}
    large = [peaks[number] for number in range(0, 10, 2)]
    assert set(large) <= {None, 30 * GIB}
    assert "holding 29.0 GiB" not in str(report["findings"])
    assert options or 30 * GIB in large


def test_pick_gets_free_memory_from_a_slow_tool(program, nvidia):
    nvidia.add_gpus(8)
    nvidia.delay("nvml*", 0.025)
    locks = program.folder / "locks"
    assert program.run("pick", "--count", 1, "--source", "nvidia-smi", "--lock-dir", locks).stdout


def test_a_tools_reading_that_may_be_another_tests_belongs_to_none(program, nvidia):
    nvidia.add_gpu()
    program.env["CI_GPU_SOURCE"] = "nvidia-smi"
    write_tests(program, BY_TURNS.format(count=4, gpu=0, seconds=0.8))
    peaks = [test["memory_peak_bytes"] for test in run_tests(program)["tests"]]
    assert set(peaks[1::2]) <= {None, GIB}
    assert set(peaks[::2]) <= {None, 30 * GIB}


@pytest.mark.parametrize("case", ["amdsmi", "dcmi", "ixml", "mtml"])
def test_other_vendors_libraries_get_a_deadline_for_each_call_too(program, machine, case):
    """A whole tick would take over 2 s."""
    machine.install(case)
    sidecar = program.watch(CI_GPU_SOURCE=case, CI_GPU_INTERVAL=1)
    program.wait_for_samples()
    machine.driver.set(LIBRARY, delay_us=200_000)
    samples = program.wait_for_samples(5)[-4:]
    assert (program.stop(sidecar).stderr, program.records(Fault)) == ("", [])
    assert len({r.uuid for sample in samples for r in sample.readings if r.memory_total_bytes}) == len(CARDS)
    assert reasons_for_gaps(program) - {"starting"} == {"slow_driver"}


def test_a_slow_tools_readings_span_its_run(program, machine):
    machine.tool("npu-smi").answer("info", npu_smi(CARDS), before="sleep 2.2")
    sidecar = program.watch(CI_GPU_SOURCE="npu-smi", CI_GPU_INTERVAL=1)
    samples = program.wait_for_samples(2)
    assert (program.stop(sidecar).stderr, program.records(Fault)) == ("", [])
    assert min(r.read_end_ns - r.read_start_ns for sample in samples for r in sample.readings) > 2.2e9
    assert reasons_for_gaps(program) == {"starting", "slow_driver"}


class LockCounter(threading.Thread):
    """Notes the driver's count of locking calls, with a time before it and a time after it."""

    def __init__(self, nvidia):
        super().__init__(daemon=True)
        self.counts, self._nvidia, self.is_done = [], nvidia, False
        self.start()

    def run(self):
        while not self.is_done:
            self.counts.append((time.time_ns(), self._nvidia.locking_calls(), time.time_ns()))
            time.sleep(0.05)

    def most_in_a_second(self, start_ns=0, end_ns=1 << 63):
        self.is_done = True
        counts = [count for count in self.counts if start_ns <= count[0] <= end_ns]
        return max(b[1] - a[1] for a in counts for b in counts if b[2] - a[0] < 1e9)


@pytest.mark.parametrize("is_churning", [False, True], ids=["at rest", "allocating"])
def test_outside_tests_the_lock_is_taken_four_times_a_second_at_most(program, nvidia, is_churning):
    gpus, counter = nvidia.add_gpus(8, utilization=50, memory_used_bytes=1 << 20), LockCounter(nvidia)
    sidecar = program.watch(CI_GPU_INTERVAL=0.25, CI_GPU_PEAK_INTERVAL=0.1)
    while len(program.records(Sample)) < 10:
        for gpu in gpus if is_churning else ():
            gpu.hold(GIB + time.time_ns() % GIB)
        time.sleep(0.05)
    program.stop(sidecar)
    assert 0 < counter.most_in_a_second() <= 4


def test_during_tests_the_lock_is_taken_twenty_times_a_second_at_most(program, nvidia):
    nvidia.add_gpus(8)
    write_tests(program, CHURN)
    counter = LockCounter(nvidia)
    [test] = run_tests(program)["tests"]
    assert 4 < counter.most_in_a_second() <= 20
    assert test["memory_peak_bytes"] // GIB == 1


@pytest.mark.parametrize("call_s", [0.0045, 0.03])
def test_a_slow_lock_is_held_for_two_percent_of_the_time_at_most(program, nvidia, call_s):
    nvidia.add_gpus(8)
    for call in LOCKING_CALLS:
        nvidia.delay(call, call_s)
    write_tests(program, CHURN)
    report = run_tests(program)
    assert 0 < (nvidia.locking_calls() - 1) * call_s <= 0.02 * report["duration_s"] + 0.02


def test_under_mps_finding_the_devices_starts_no_server(program, nvidia):
    own = nvidia.add_gpu().add_slice()
    (program.folder / "control").touch()
    program.env["CUDA_MPS_PIPE_DIRECTORY"] = str(program.folder)
    assert own.uuid in program.run("devices").stdout
    assert (nvidia.calls("cuInit"), nvidia.state.mps_servers, nvidia.calls("cu*Ctx*")) == (1, 0, 0)
    subprocess.run(
        [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"], env=program.env
    )
    assert nvidia.state.mps_servers == 1  # as it does for the job
