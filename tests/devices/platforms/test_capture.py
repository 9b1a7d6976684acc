import json

from tests.devices.platforms.jetson_host import SERIAL
from tests.devices.platforms.neuron_host import INSTANCE_ID
from tests.support.program import Program
from tests.support.replay import replay

KEYS = ("vendor", "name", "memory_used_bytes", "temperature_c", "power_w")


def test_a_capture_replays_as_the_same_machine_without_its_serials_or_instance_id(machine, tmp_path):
    for case in ("tpu-runtime", "jetson-sysfs", "neuron-monitor"):
        machine.install(case)
    path, other = tmp_path / "capture.json", Program(tmp_path / "elsewhere")
    machine.program.run("doctor", "--capture", path)
    assert [text for text in (SERIAL, "7a000000000000a", INSTANCE_ID) if text in path.read_text()] == []

    def listed(program):
        devices = json.loads(program.run("devices", "--json").stdout)["devices"]
        return [[device[key] for key in KEYS] for device in devices]

    replay(path, other)  # with the masks comes the port of this test's runtime
    assert other.env["TPU_RUNTIME_METRICS_PORTS"] == machine.env["TPU_RUNTIME_METRICS_PORTS"]
    try:
        assert listed(other) == listed(machine.program)
    finally:
        other.close()
