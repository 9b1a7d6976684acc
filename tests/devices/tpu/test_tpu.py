"""Every test has the runtime's port set to one that it reserved, so none reaches the default port."""

import json
import os
import sys

import pytest

from ci_gpu.devices.source import Absent
from ci_gpu.devices.tpu.chips import MODELS, find_chips
from ci_gpu.devices.tpu.source import parse_ports
from ci_gpu.devices.vendors import TPU_PCI_IDS, VENDORS_BY_NAME
from ci_gpu.model.devices import Container, Process
from ci_gpu.model.records import Fault, Sample
from tests.devices.tpu.tpu_host import (
    DUTY,
    PORTS,
    SPARSE_IDS,
    TOTAL,
    USED,
    V3,
    V4,
    V6E,
    V7X,
    add_chips,
    add_function,
)
from tests.support.sources import read_inventory, read_processes
from tests.support.waiting import wait_for

GIB = 1 << 30
UNKNOWN = (None, None, None)
FOUR = [(10, GIB, 32 * GIB), (0, 0, 32 * GIB), (30, 3 * GIB, 32 * GIB), (40, 4 * GIB, 32 * GIB)]


@pytest.fixture(autouse=True)
def runtime(machine):
    return machine.tpu_runtime()


@pytest.fixture
def nodes(machine):
    return [node for (node,) in add_chips(machine.program.sysroot, 4)]


def serve(runtime, figures, ids=SPARSE_IDS, holding=()):
    return runtime.set(dict(zip(ids, figures, strict=False))).start(holding)


def reader(machine, **options):
    source, (devices, _) = machine.open("tpu-runtime", **options)
    source.host.lock_budget.is_lifted = True
    return lambda: [reading[1:4] for reading in source.read(devices)]


def test_googles_other_pci_devices_are_no_tpus(machine):
    add_chips(machine.program.sysroot, 0)
    assert not VENDORS_BY_NAME["tpu"].is_present(machine.env, str(machine.program.sysroot))
    with pytest.raises(Absent):
        machine.open("tpu-runtime")
    assert tuple(MODELS) == TPU_PCI_IDS[1]


@pytest.mark.parametrize(
    ("device_id", "name", "aliases"),
    [
        (V3, "TPU v3", ("/dev/accel1",)),
        (V4, "TPU v4", ("/dev/accel1",)),
        (V6E, "TPU v6e", ("/dev/vfio/9",)),
        (V7X, "TPU 7x", ("/dev/vfio/10", "/dev/vfio/11")),
    ],
)
def test_chips_are_listed_once_each_in_the_order_of_their_nodes(machine, device_id, name, aliases):
    add_chips(machine.program.sysroot, 3, device_id)
    source, (devices, _) = machine.open("tpu-runtime")
    assert [device.uuid for device in devices] == [f"tpu-0000:00:{slot}.0" for slot in ("1f", "1e", "1d")]
    assert (devices[1].name, devices[1].aliases) == (name, aliases)
    assert read_inventory(source, devices[1]) == {"numa_node": 1}


def test_a_chip_whose_sysfs_names_no_accel_node_is_numbered_by_its_place_among_the_tpus(tmp_path):
    add_function(tmp_path, "0000:00:03.0", "0x0042")  # a network card, which takes no number
    for slot in ("05", "04"):
        add_function(tmp_path, f"0000:00:{slot}.0", V4, group=9)
    (add_function(tmp_path, "0000:00:06.0", V4) / "accel/accel7").mkdir(parents=True)
    assert [(chip.address, chip.nodes) for chip in find_chips(str(tmp_path))] == [
        ("0000:00:04.0", ("/dev/accel0",)),
        ("0000:00:05.0", ("/dev/accel1",)),
        ("0000:00:06.0", ("/dev/accel7",)),
    ]


def test_a_chip_that_no_driver_has_is_still_listed(machine):
    add_function(machine.program.sysroot, "0000:00:04.0", V6E)
    assert reader(machine)() == [UNKNOWN]


def test_a_7x_chip_has_the_memory_and_the_mean_load_of_its_two_devices(machine, runtime):
    add_chips(machine.program.sysroot, 2, V7X)
    serve(runtime, FOUR)
    assert reader(machine)() == [(5, GIB, 64 * GIB), (35, 7 * GIB, 64 * GIB)]
    assert reader(machine, TPU_VISIBLE_CHIPS="1")() == [(35, 7 * GIB, 64 * GIB)]


def test_a_v3_chip_has_one_duty_cycle_for_its_two_devices(machine, runtime):
    add_chips(machine.program.sysroot, 2, V3)
    serve(runtime, FOUR, ids=range(4)).metrics[DUTY] = {0: 60.0, 1: 20.0}
    assert reader(machine)() == [(60, GIB, 64 * GIB), (20, 7 * GIB, 64 * GIB)]


def test_a_figure_that_is_unset_missing_or_impossible_costs_only_itself(machine, runtime, nodes):
    serve(runtime, FOUR, ids=range(4))
    runtime.metrics[DUTY] = {0: None, 1: 0.0, 2: float("nan"), 3: 250.0}
    del runtime.metrics[USED][0]
    runtime.metrics[USED][2] = -1
    read = reader(machine)
    assert [row[:2] for row in read()] == [(None, None), (0, 0), (None, None), (None, 4 * GIB)]
    del runtime.metrics[DUTY], runtime.metrics[TOTAL]
    runtime.metrics[USED][0] = GIB
    assert (read()[0], machine.warnings) == ((None, GIB, None), [])


def test_a_runtime_is_read_at_the_first_tick_after_it_starts(machine, runtime, nodes):
    read = reader(machine)
    assert read() == [UNKNOWN] * 4
    serve(runtime, FOUR)
    assert (read(), machine.warnings) == (FOUR, [])


def test_a_runtime_that_hangs_or_talks_nonsense_gives_no_figures_and_is_asked_again(machine, runtime, nodes):
    serve(runtime, FOUR).answering.clear()
    read = reader(machine)
    assert read() == [UNKNOWN] * 4
    runtime.metrics = dict.fromkeys(runtime.metrics, b"\xff\xff\xff")
    runtime.answering.set()
    assert read() == [UNKNOWN] * 4
    assert [warning.split()[-1] for warning in machine.warnings] == ["DEADLINE_EXCEEDED", "INTERNAL"]
    serve(runtime, FOUR)
    assert read() == FOUR


def test_processes_that_each_answer_for_the_host_are_merged_and_not_added(machine, runtime, nodes):
    serve(runtime, FOUR)
    second = serve(machine.tpu_runtime(), FOUR)
    assert reader(machine)() == FOUR
    serve(runtime, FOUR[:2])
    serve(second, FOUR[2:], ids=SPARSE_IDS[2:])
    assert reader(machine)() == FOUR


def test_a_neighbours_runtime_is_not_taken_for_the_jobs(machine, runtime, nodes):
    serve(runtime, FOUR[:2], ids=(0, 1), holding=nodes[:2])
    read = reader(machine, TPU_VISIBLE_CHIPS="2,3")
    assert read() == [UNKNOWN] * 2
    runtime.stop()  # the job's own takes over the port, with the same ids
    serve(runtime, FOUR[2:], ids=(0, 1), holding=nodes[2:])
    wait_for(lambda: read() == FOUR[2:], "the job's figures")


def test_an_answer_for_some_chips_needs_evidence_of_which(machine, runtime, nodes):
    serve(runtime, FOUR[:2])
    assert reader(machine, TPU_VISIBLE_CHIPS="3,2")() == [FOUR[1], FOUR[0]]  # the job has named the port
    assert machine.warnings == []
    assert reader(machine)() == [UNKNOWN] * 4
    assert "answers for only some chips" in machine.warnings[0]
    # Seen from the host, a container's port may be anyone's.
    container = Container("id", "job", {}, ("/dev/vfio/10", "/dev/vfio/11"), {})
    assert reader(machine, container=container)() == [UNKNOWN] * 2


def test_a_container_has_only_the_chips_whose_nodes_it_was_given(machine, runtime, nodes):
    serve(runtime, FOUR)
    for node in nodes[:2]:
        node.unlink()
    devices, narrowed_by = machine.open("tpu-runtime")[1]
    assert ([(d.index, d.mask_value) for d in devices], narrowed_by) == ([(2, "0"), (3, "1")], "container")
    assert reader(machine)() == FOUR[2:]


@pytest.mark.parametrize(
    ("masks", "indices", "narrowed_by"),
    [
        ({"TPU_VISIBLE_DEVICES": "1,2"}, [1, 2], "TPU_VISIBLE_DEVICES"),
        ({"TPU_VISIBLE_DEVICES": "1,2", "TPU_VISIBLE_CHIPS": "3"}, [3], "TPU_VISIBLE_CHIPS"),
        ({"TPU_VISIBLE_CHIPS": "", "TPU_PROCESS_BOUNDS": "1,1,1"}, [0, 1, 2, 3], None),
    ],
)
def test_masks(machine, nodes, masks, indices, narrowed_by):
    selection = machine.open("tpu-runtime", **masks)[1]
    assert ([device.index for device in selection.devices], selection.narrowed_by) == (indices, narrowed_by)


def test_the_process_that_has_a_node_open_is_listed(machine, runtime, nodes):
    runtime.start(nodes[1:2])
    source, (devices, _) = machine.open("tpu-runtime")
    assert read_processes(source, devices[1]) == [Process(os.getpid())]
    assert not read_processes(source, devices[0])


def test_ports():
    assert (parse_ports(""), parse_ports("9001, 9002,9001,")) == ([8431], [9001, 9002])
    for text in ("0", "65536", "a-host:9001", "9001;9002", ",".join(map(str, range(1, 18)))):
        assert parse_ports(text) is None


def test_bad_ports_or_a_missing_library_leave_the_inventory(machine, runtime, nodes, monkeypatch):
    serve(runtime, FOUR)
    assert reader(machine, **{PORTS: f"{runtime.port},x"})() == [UNKNOWN] * 4
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "ci_gpu.devices.tpu.service", raising=False)
    assert reader(machine)() == [UNKNOWN] * 4
    bad_ports, no_library = machine.warnings
    assert f"{PORTS} is not a list" in bad_ports
    assert "grpcio and protobuf cannot be loaded" in no_library


def test_a_job_has_figures_only_while_its_runtime_lives(machine, runtime, nodes):
    program = machine.program
    for node in nodes:  # opening one would hang the probe
        node.unlink()
        os.mkfifo(node)

    def wait_for_figures(wanted):
        since_ns = program.wait_for_samples()[-1].time_ns
        program.wait_for_record(
            Sample, lambda s: s.time_ns >= since_ns and [r[1:4] for r in s.readings] == wanted
        )

    sidecar = program.watch()
    wait_for_figures([UNKNOWN] * 4)
    for _ in range(2):
        serve(runtime, FOUR)
        wait_for_figures(FOUR)
        runtime.stop()
        wait_for_figures([UNKNOWN] * 4)
    program.stop(sidecar)
    assert program.records(Fault) == []
    first = program.report()["devices"][0]
    assert (first["vendor"], first["utilization"]["mean"], first["memory_peak_bytes"]) == ("tpu", 10, GIB)
    assert "GPU 3 reached 4" in program.run("check", "--max-memory", "3.5GiB", status=1).stderr


def test_doctor_and_the_gates_with_and_without_a_workload(machine, runtime, nodes):
    program, look = machine.program, ("wait", "--timeout", "0", "--max-utilization", "50")
    doctor = json.loads(program.run("doctor", "--json", status=3).stdout)
    assert "only while a workload's runtime answers" in doctor["reason"]
    assert program.run(*look, status=3).stderr.count("only while a workload's runtime answers") == 1
    serve(runtime, FOUR, holding=nodes)
    program.run("doctor")
    program.run(*look)
    refusal = program.run("pick", "--count", "1", status=1, TPU_VISIBLE_CHIPS="1").stderr
    assert "GPU 1 is taken and cannot be shared, in use by" in refusal


def test_an_idle_runtime_whose_process_is_hidden_still_owns_its_chips(machine, runtime, nodes):
    runtime.set(dict.fromkeys(SPARSE_IDS, (0, 0, 32 << 30))).start()
    for gate in (("pick", "--count", "1"), ("wait", "--timeout", "0")):
        assert "GPU 0 is taken and cannot be shared" in machine.program.run(*gate, status=1).stderr
