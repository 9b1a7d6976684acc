"""Faults of the hardware are never missed, and a healthy node is never accused."""

import json
import signal
import sys

import pytest

from ci_gpu.model.records import Fault, Gap, Sample
from tests.faults.deadlines import watch_with_deadlines
from tests.support.nvidia import BLOCKED, GIB, RESET_REQUIRED, UNKNOWN
from tests.support.waiting import wait_for, wait_until_asleep

pytestmark = pytest.mark.usefixtures("lean")

DIE_OF = "from tests.support.nvidia import Nvidia; gpu = Nvidia.attach().gpus[-1]; {}; raise SystemExit(1)"
UNRESPONSIVE_S = 3  # more than a call may take, as the true deadline is
each_source = pytest.mark.parametrize("source", ["nvml", "nvidia-smi"])


def watch_impatiently(program, unresponsive_s=UNRESPONSIVE_S, **variables):
    return watch_with_deadlines(
        program, {"UNRESPONSIVE_S": unresponsive_s}, CI_GPU_INTERVAL=0.25, **variables
    )


def codes(program):
    return [finding["code"] for finding in program.report()["findings"]]


@pytest.mark.parametrize(
    ("source", "fault", "kind"),
    [
        ("nvml", "gpu.raise_xid(79)", "xid"),
        ("nvml", "gpu.set(recovery_action=1)", "recovery"),
        ("nvml", "gpu.set(ecc_uncorrected=1)", "ecc"),
        ("nvml", "gpu.lose()", "lost"),
        ("nvml", "Nvidia.attach().fail('*Ecc*', gpu, 3); time.sleep(0.1); gpu.lose()", "lost"),
        ("nvidia-smi", "gpu.set(ecc_uncorrected=1)", "ecc"),
        ("nvidia-smi", "Nvidia.attach().fail('nvmlDeviceGet[TRF]*', gpu, 15)", "lost"),
    ],
)
def test_a_fault_in_the_jobs_last_moment_is_recorded(program, nvidia, source, fault, kind):
    nvidia.add_gpus(2)
    job = "import time; time.sleep(0.5); " + DIE_OF.format(fault)
    program.run("run", "--interval", "1m", "--source", source, "--", sys.executable, "-c", job, status=1)
    assert [fault.kind for fault in program.records(Fault)] == [kind]
    assert "hardware_fault" in codes(program)


@pytest.mark.parametrize(
    ("end", "call_s"),
    [(signal.SIGTERM, 0), (signal.SIGTERM, 0.025), (signal.SIGINT, 0.025), ("stop", 0.025), ("pause", 0.025)],
    ids=str,
)
def test_health_is_read_at_every_end_and_before_a_pause(program, nvidia, receiver, end, call_s):
    gpu = nvidia.add_gpus(8)[-1]
    sidecar = program.watch(CI_GPU_INTERVAL="1m", CI_GPU_ENDPOINT=receiver.url)
    program.wait_for_record(Sample)
    wait_for(lambda: nvidia.calls("nvmlDeviceRegisterEvents") >= 8)
    wait_until_asleep(sidecar.pid)  # A slow driver leaves the export no time to load its libraries.
    nvidia.delay("nvml*", call_s)
    gpu.raise_xid(48)
    if end == "pause":
        program.run("pause", "--", "true")
    program.run("stop") if end in ("stop", "pause") else sidecar.send_signal(end)
    program.finish(sidecar)
    assert [event.attributes["gpu.fault.code"] for event in receiver.events("ci.gpu.fault")] == [48]


def test_errors_counted_during_a_pause_are_the_jobs(program, nvidia):
    nvidia.add_gpu()
    sidecar = program.watch()
    program.wait_for_samples(2)
    program.run("pause", "--", sys.executable, "-c", DIE_OF.format("gpu.set(remap_pending=1)"), status=1)
    assert program.wait_for_record(Fault).blame == "hardware"
    program.stop(sidecar)


@pytest.mark.parametrize(
    ("failure", "xid", "blame"),
    [("hang", None, "unknown"), ("fail", None, "unknown"), ("fail", 119, "hardware")],
)
def test_a_gpu_that_stops_answering_is_one_fault(program, nvidia, failure, xid, blame):
    sick, _ = nvidia.add_gpus(2)
    limit_s = UNRESPONSIVE_S if failure == "hang" else 1
    sidecar = watch_impatiently(program, limit_s)
    last_ns = program.wait_for_samples(2)[-1].time_ns
    if xid:
        sick.raise_xid(xid)
    getattr(nvidia, failure)("*", sick)
    fault = program.wait_for_record(Fault, lambda fault: fault.kind == "unresponsive")
    program.wait_for_samples(4)
    program.stop(sidecar)
    assert (fault.uuid, fault.blame, fault.time_ns - last_ns >= limit_s * 1e9) == (sick.uuid, blame, True)
    assert len(program.records(Fault)) == 1 + bool(xid)
    assert ("hardware_fault" in codes(program)) == bool(xid)


@pytest.mark.parametrize(
    ("source", "count", "mask"), [("nvml", 1, None), ("nvml", 8, "0"), ("nvidia-smi", 4, None)]
)
def test_a_hang_that_holds_up_all_of_the_jobs_gpus_is_one_fault(program, nvidia, source, count, mask):
    sick = nvidia.add_gpus(count)[0]
    sidecar = watch_impatiently(program, CI_GPU_SOURCE=source, CUDA_VISIBLE_DEVICES=mask)
    program.wait_for_samples(2)
    nvidia.hang("*", sick)
    fault = program.wait_for_record(Fault)
    program.wait_for_record(Gap, lambda gap: gap.time_ns > fault.time_ns + 1e9)
    program.stop(sidecar)
    assert [(fault.kind, fault.blame) for fault in program.records(Fault)] == [("unresponsive", "unknown")]


def test_on_a_slow_driver_the_last_gpus_uncorrected_errors_are_read_at_the_end(program, nvidia):
    last = nvidia.add_gpus(8)[-1]
    sidecar = program.watch(CI_GPU_INTERVAL="1m")
    program.wait_for_record(Sample)
    wait_for(lambda: nvidia.calls("nvmlDeviceGetTotalEccErrors") >= 16)
    nvidia.delay("nvml*", 0.1)
    last.set(ecc_uncorrected=1)
    program.stop(sidecar)
    assert [(fault.uuid, fault.kind) for fault in program.records(Fault)] == [(last.uuid, "ecc")]


@each_source
def test_blocked_utilization_is_no_sickness(program, nvidia, source):
    nvidia.fail("nvmlDeviceGetUtilizationRates", nvidia.add_gpu(), BLOCKED)
    program.run("doctor", "--source", source)


def test_a_gpu_that_never_answered_is_no_fault(program, nvidia):
    _, never = nvidia.add_gpus(2)
    for call in ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryInfo"):
        nvidia.fail(call, never, UNKNOWN)
    sidecar = watch_impatiently(program, unresponsive_s=0.25)
    program.wait_for_samples(4)
    program.stop(sidecar)
    assert program.records(Fault) == []


@each_source
def test_a_remap_from_before_the_job_is_a_warning_to_the_nodes_owner(program, nvidia, source):
    nvidia.add_gpu(remap_pending=1)
    program.env["CI_GPU_SOURCE"] = source
    program.run("run", "--", "sleep", "0.3")
    assert {"node_maintenance", "hardware_fault"} & set(codes(program)) == {"node_maintenance"}
    cannot_see_xids = source == "nvidia-smi"
    program.run(
        "check", "--fail-on", "hardware_fault", "--min-coverage", "0", status=3 if cannot_see_xids else 0
    )
    assert "warning: a faulty memory row" in " ".join(program.run("doctor").stdout.split())
    program.run("wait", "--timeout", "0")


@each_source
@pytest.mark.parametrize("call", ["nvmlDeviceGetPowerUsage", "nvmlDeviceGetTemperature*"])
def test_a_blocked_sensor_is_one_unknown_figure(program, nvidia, source, call):
    nvidia.add_gpu(utilization=9)
    nvidia.fail(call, error=BLOCKED)
    [device] = json.loads(program.run("doctor", "--json", "--source", source).stdout)["devices"]
    assert (device["health"], device["status"], device["utilization"]) == ("ok", None, 9)
    assert [device["power_w"], device["temperature_c"]] == ([None, 35] if "Power" in call else [70, None])


@each_source
def test_power_of_several_times_the_limit_is_unknown(program, nvidia, source):
    for power_mw in (593_000, 110_000):
        nvidia.add_gpu(power_mw=power_mw, power_limit_mw=80_000, default_power_limit_mw=80_000)
    sidecar = program.watch(CI_GPU_SOURCE=source)
    samples = program.wait_for_samples(2)
    program.stop(sidecar)
    assert {r.power_w for sample in samples for r in sample.readings} == {None, 110}


@each_source
@pytest.mark.parametrize("sign", ["recovery action", "error"])
def test_pick_skips_a_gpu_that_needs_a_reset_and_wait_says_no(program, nvidia, source, sign):
    sick, well = nvidia.add_gpu(), nvidia.add_gpu(memory_used_bytes=GIB // 8)
    if sign == "error":
        for call in ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryInfo"):
            nvidia.fail(call, sick, RESET_REQUIRED)
    else:
        sick.set(recovery_action=1)
    program.env |= {"CI_GPU_SOURCE": source, "CI_GPU_LOCK_DIR": str(program.folder / "locks")}
    assert program.run("pick", "--count", 1).stdout == f"{well.uuid}\n"
    assert "GPU 0 needs a reset" in program.run("pick", "--count", 2, status=1).stderr
    assert "GPU 0 needs a reset" in program.run("wait", "--timeout", "1h", status=1).stderr


def test_a_gpu_that_hangs_in_every_call_holds_up_the_others_only_briefly(program, nvidia):
    sick, well = nvidia.add_gpus(2)
    sidecar = program.watch(CI_GPU_INTERVAL=0.25)
    program.wait_for_samples(2)
    nvidia.hang("*", sick)
    wait_for(lambda: [r.uuid for r in program.records(Sample)[-1].readings] == [well.uuid], timeout_s=30)
    program.stop(sidecar)
    assert {gap.reason for gap in program.records(Gap) if gap.uuids} == {"timeout"}
