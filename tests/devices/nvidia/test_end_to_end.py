"""The real program on the simulated driver."""

import subprocess
import time

import pytest

from ci_gpu.model.records import Devices, Fault, Gap, MemoryReads, Processes, Sample
from ci_gpu.recording import inbox
from tests.support.nvidia import GIB, VERSION_MISMATCH
from tests.support.waiting import wait_for


def watch_briefly(program, **variables):
    sidecar = program.watch(**variables)
    program.wait_for_samples(3)
    program.stop(sidecar)
    return program.report()


def wait_for_reading(program, condition):
    return program.wait_for_record(Sample, lambda sample: any(map(condition, sample.readings)))


def test_a_neighbours_gpu_is_neither_reported_nor_read(program, nvidia):
    neighbour, ours = nvidia.add_gpu(utilization=100), nvidia.add_gpu(utilization=40, memory_used_bytes=GIB)
    # The job has no child process, for which the neighbour's GPU would be searched.
    job = subprocess.Popen(["sleep", "600"], env=program.env)
    sidecar = program.start(job.pid, CUDA_VISIBLE_DEVICES="1")
    program.wait_for_samples(3)
    program.stop(sidecar)
    report = program.report()
    (device,) = report["devices"]
    assert (device["uuid"], device["index"], report["narrowed_by"]) == (ours.uuid, 1, "CUDA_VISIBLE_DEVICES")
    assert (device["utilization"]["max"], device["memory_peak_bytes"]) == (40, GIB)
    assert nvidia.calls("nvmlDeviceGetMemoryInfo", neighbour) == 0
    assert (nvidia.calls("nvmlInit"), nvidia.calls("cu*"), nvidia.calls("nvidia-smi")) == (1, 0, 0)


def test_under_cdi_cuda_is_asked_once_elsewhere_and_makes_no_context(program, nvidia):
    card = nvidia.add_gpu()
    sibling = card.add_slice(cuda_visible=0, memory_used_bytes=7 * GIB)
    ours = card.add_slice(memory_used_bytes=GIB, utilization=30)
    sidecar = program.watch(NVIDIA_VISIBLE_DEVICES="void")
    wait_for_reading(program, lambda reading: reading.utilization == 30)
    mapped = [region.path for process in program.processes() for region in process.memory_maps()]
    assert any("libnvidia-ml" in path for path in mapped)
    assert not any("libcuda" in path for path in mapped)
    program.stop(sidecar)
    (device,) = program.report()["devices"]
    assert (device["uuid"], device["memory_peak_bytes"], device["power_w"]) == (ours.uuid, GIB, None)
    assert (nvidia.calls("cuInit"), nvidia.calls("cu*Ctx*"), nvidia.calls("cuMem*")) == (1, 0, 0)
    assert sibling.uuid not in str(program.records())


PLATFORMS = {
    "GB10": ({}, ["*GetMemoryInfo*"], {"memory_used_bytes"}),
    "Jetson": (
        {"uuid": "0f5e0c2a-1111-5222-8333-444455556666", "name": "Orin (nvgpu)"},
        ["*GetMemoryInfo*", "*Utilization*", "*Temperature*", "*Power*", "*PciInfo*", "*MigMode", "*Event*"],
        {"memory_used_bytes", "utilization", "temperature_c", "power_w"},
    ),
    "WSL2": ({"name": b"\xf8\x95\xa0\x81"}, ["*MinorNumber", "*Event*", "*Affinity"], set()),
    "vGPU": ({"vgpu": 1}, ["*Temperature*", "*Power*", "*Energy*", "*Clock*"], {"temperature_c", "power_w"}),
}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_an_odd_platform_gives_what_it_can_and_no_zero_for_the_rest(program, nvidia, platform):
    fields, unsupported, unknown = PLATFORMS[platform]
    gpu = nvidia.add_gpu(**fields)
    for call in unsupported:
        nvidia.unsupport(call)
    report = watch_briefly(program)
    (device,) = report["devices"]
    figures = ("utilization", "memory_used_bytes", "temperature_c", "power_w")
    assert {figure for figure in figures if device[figure] is None} == unknown
    assert (device["uuid"], report["narrowed_by"], report["faults"]) == (gpu.uuid, None, [])
    assert {reading.status for sample in program.records(Sample) for reading in sample.readings} == {None}


def test_a_gpu_that_falls_off_the_bus_is_a_fault_and_never_idle(program, nvidia):
    lost, healthy = nvidia.add_gpus(2, utilization=80)
    sidecar = program.watch()
    program.wait_for_samples(2)
    lost.raise_xid(79)
    lost.lose()
    wait_for_reading(program, lambda reading: reading.status == "lost")
    program.wait_for_samples(2)
    program.stop(sidecar)
    assert {(f.uuid, f.kind) for f in program.records(Fault)} == {(lost.uuid, "xid"), (lost.uuid, "lost")}
    first, second = program.report()["devices"]
    assert (first["utilization"]["min"], first["idle_s"], second["uuid"]) == (80, 0, healthy.uuid)
    assert first["coverage"] < second["coverage"]


def test_a_gpu_that_crashes_discovery_costs_only_itself(program, nvidia):
    sick, healthy = nvidia.add_gpus(2)
    rule = nvidia.crash("nvmlDeviceGetHandleByIndex", sick)
    sidecar = program.watch()
    assert [reading.uuid for reading in program.wait_for_samples()[0].readings] == [healthy.uuid]
    rule.release()
    wait_for_reading(program, lambda reading: reading.uuid == sick.uuid)
    program.stop(sidecar)
    assert {device["uuid"] for device in program.report()["devices"]} == {sick.uuid, healthy.uuid}


def test_after_mig_is_rebuilt_the_jobs_slice_is_found_again_and_no_other_is_read(program, nvidia):
    card = nvidia.add_gpu()
    ours = card.add_slice(memory_used_bytes=GIB).uuid
    sidecar = program.watch(CUDA_VISIBLE_DEVICES=ours)
    program.wait_for_samples()
    card.remove_slices()
    card.add_slice("3g.40gb", memory_used_bytes=30 * GIB)  # takes over the old handle
    wait_for_reading(program, lambda reading: reading.status == "unsupported_mig")
    card.add_slice(uuid=ours, memory_used_bytes=2 * GIB)
    wait_for_reading(program, lambda reading: reading.memory_used_bytes == 2 * GIB)
    program.stop(sidecar)
    seen = {(r.uuid, r.memory_used_bytes) for sample in program.records(Sample) for r in sample.readings}
    assert seen - {(ours, None)} == {(ours, GIB), (card.uuid, None), (ours, 2 * GIB)}


def test_without_the_library_nvidia_smi_takes_over_and_dies_with_the_sidecar(program, nvidia):
    nvidia.add_gpu(utilization=55)
    nvidia.remove("libnvidia-ml.so.1")
    sidecar = program.watch(CI_GPU_INTERVAL="0.2")
    samples = program.wait_for_samples(6)
    assert {reading.utilization for sample in samples for reading in sample.readings} == {55}
    assert program.records(Devices)[0].devices[0].source == "nvidia-smi"
    assert (
        nvidia.calls("nvidia-smi") <= 6 + (samples[-1].time_ns - samples[0].time_ns) // 10**9
    )  # not each tick
    assert not [gap for gap in program.records(Gap) if gap.uuids]
    sidecar.kill()
    sidecar.communicate()
    program.wait_for_no_process()


def test_a_drivers_error_is_named_and_outlived(program, nvidia):
    nvidia.add_gpu()
    rule = nvidia.fail("nvmlInit", error=VERSION_MISMATCH)
    sidecar = program.watch()
    wait_for(lambda: nvidia.calls("nvidia-smi") >= 2)
    rule.release()
    program.wait_for_samples()
    assert "version mismatch" in program.stop(sidecar).stderr


def test_the_driver_is_asked_no_more_often_than_it_must_be(program, nvidia):
    """Load can only make calls rarer, so the bounds hold on a busy machine too."""
    gpu = nvidia.add_gpu()
    began_s = time.monotonic()
    sidecar = program.watch(CI_GPU_INTERVAL="1")
    program.wait_for_samples(2)
    assert nvidia.calls("nvmlDeviceGetMemoryInfo") <= nvidia.calls("nvmlDeviceGetPowerUsage") + 1
    test_began_s = time.monotonic()
    inbox.send(str(program.recording), "test_start", name="test_a")
    changes = (GIB, 3 * GIB, 2 * GIB)
    for size in changes:
        gpu.hold(size)
        program.wait_for_record(
            Processes, lambda r, size=size: r.processes and r.processes[0].memory_bytes == size
        )
    wait_for(lambda: nvidia.calls("nvmlDeviceGetMemoryInfo") >= 15 + nvidia.calls("nvmlDeviceGetPowerUsage"))
    program.stop(sidecar)
    run_s, test_s = time.monotonic() - began_s, time.monotonic() - test_began_s

    assert program.records(MemoryReads)
    ticks, slow_turns = run_s + 1, run_s // 10 + 2
    at_most = {
        "nvmlDeviceGetMemoryInfo": ticks + 10 * test_s + 2 + len(changes),
        "nvmlDeviceGetUtilizationRates": ticks + 1,  # the last tells whether it is lost
        "nvmlDeviceGetSamples": ticks,
        "nvmlDeviceGetTemperature*": ticks,
        "nvmlDeviceGetPowerUsage": ticks,
        "nvmlDeviceGetTotalEnergyConsumption": ticks,
        "nvmlDeviceGet*Clock*": 2 * ticks,
        "nvmlGpmSampleGet": 1,  # this card has no counters
        "nvmlGpmSample[AF]*": 2,
        "nvmlEventSetWait": ticks + 1,
        "nvmlDeviceGetComputeRunningProcesses": len(changes),
        "nvmlDeviceGetMPSComputeRunningProcesses": 0,
        "nvmlDeviceGetGraphicsRunningProcesses": 0,
        "nvmlDeviceGetFieldValues": run_s // 30 + 2,
        "nvmlDeviceGetTotalEccErrors": 2 * slow_turns,
        "nvmlDeviceGetRemappedRows": slow_turns,
    }
    assert {call: nvidia.calls(call) for call, limit in at_most.items() if nvidia.calls(call) > limit} == {}
    others = nvidia.calls() - sum(map(nvidia.calls, at_most))
    assert others <= 26, "calls that belong to the start are being repeated"
