"""devices, doctor and demo."""

import json

from tests.support.nvidia import GIB, MIB, VERSION_MISMATCH


def doctor(program, status, **variables):
    return json.loads(program.run("doctor", "--json", status=status, **variables).stdout)


def test_devices_gives_figures_holders_and_inventory(program, nvidia):
    _, gpu = nvidia.add_gpus(2, utilization=40)
    gpu.hold(2 * GIB)
    nvidia.unsupport("nvmlDeviceGetPowerUsage")
    [device] = json.loads(program.run("devices", "--json", CUDA_VISIBLE_DEVICES="1").stdout)["devices"]
    expected = {"uuid": gpu.uuid, "index": 1, "source": "nvml", "utilization": 40, "power_w": None}
    expected |= {"memory_free_bytes": (81559 - 479 - 2048) * MIB, "driver_version": "580.65.06"}
    assert {name: device[name] for name in expected} == expected
    assert [process["memory_bytes"] for process in device["processes"]] == [2 * GIB]
    assert "40% busy, memory 2.0 GiB of 79.6 GiB" in program.run("devices").stdout


def test_with_only_an_error_the_list_is_empty_and_stderr_says_why(program, nvidia):
    nvidia.fail("nvmlInit", error=VERSION_MISMATCH)
    done = program.run("devices", "--json")
    assert json.loads(done.stdout) == {"devices": []}
    assert "mismatch" in done.stderr.lower()


def test_devices_can_be_watched(program, nvidia):
    gpu = nvidia.add_gpu(utilization=1)
    view = program.start("devices", "--watch", "--json")
    utilizations = (json.loads(line)["devices"][0]["utilization"] for line in view.stdout)
    assert next(utilizations) == 1
    gpu.set(utilization=77)
    assert 77 in utilizations
    assert nvidia.calls("nvmlInit") == 1


def test_doctor_tells_sources_masks_parent_and_endpoint_but_no_secret(program, nvidia, receiver):
    nvidia.add_gpus(2)
    nvidia.remove("libnvidia-ml.so.1")
    program.env |= {"CUDA_VISIBLE_DEVICES": "0", "TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-01"}
    program.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_HEADERS": "key=hunter2"}
    found = doctor(program, 0)
    assert [(s["source"], s["state"]) for s in found["sources"][:2]] == [
        ("nvml", "absent"),
        ("nvidia-smi", "in use"),
    ]
    assert found["narrowed_by"] == {"nvidia": "CUDA_VISIBLE_DEVICES"}
    assert (found["trace_parent"]["span_id"], found["endpoint"]["ok"]) == ("b" * 16, True)
    receiver.always = 401
    text = program.run("doctor", status=1).stdout
    assert "401" in text
    assert "hunter2" not in text + json.dumps(found)


def test_doctor_fails_on_a_sick_device_and_lists_the_others(program, nvidia):
    _, sick = nvidia.add_gpus(2)
    nvidia.crash("nvmlDeviceGetMemoryInfo", sick)
    found = doctor(program, 1)
    assert [device["health"] for device in found["devices"]] == ["ok", "sick"]
    assert sick.uuid in found["reason"]


def test_doctor_cannot_tell_without_a_device(program):
    assert doctor(program, 3)["verdict"] == "unknown"


def test_the_demo_is_labelled_everywhere(program, receiver):
    assert "SIMULATED" in program.run("demo", CI_GPU_ENDPOINT=receiver.url).stdout
    assert program.report()["simulated"]
    assert {span.attributes["gpu.scope"] for span in receiver.spans("ci.gpu.samples")} == {"simulated"}


def test_doctor_also_tries_where_metrics_go(simulated, receiver):
    receiver.always = lambda request: 404 if request.path == "/v1/metrics" else None
    found = doctor(simulated, 1, CI_GPU_ENDPOINT=receiver.url, CI_GPU_METRICS="on")
    assert (found["endpoint"]["ok"], found["metrics_endpoint"]["detail"]) == (True, "HTTP 404 Not Found")


def test_doctor_shows_settings_as_typed_and_why_an_endpoint_is_unused(simulated, receiver):
    simulated.env |= {"CI_GPU_ENDPOINT": receiver.url, "OTEL_SDK_DISABLED": "TRUE"}
    simulated.env |= {"CI_INFRA_OTEL_SPOOL_DIR": "spool", "OTEL_RESOURCE_ATTRIBUTES": "team"}
    done = simulated.run("doctor", "--devices", "0, 1", "--sizes", "L4=1KiB")
    for words in (
        "DEVICES = 0,1\n",
        "SIZES = L4=1024\n",
        "as OTEL_SDK_DISABLED is true",
        "the spool spool\n",
    ):
        assert words in done.stdout
    assert "OTEL_RESOURCE_ATTRIBUTES" in done.stderr


def test_doctor_tells_a_link_from_a_parent(simulated):
    simulated.env["TRACEPARENT"] = f"00-{'a' * 32}-{'b' * 16}-01"
    assert "under span bbbb" in simulated.run("doctor").stdout
    assert "its own, linked to span bbbb" in simulated.run("doctor", "--parent", "own").stdout
