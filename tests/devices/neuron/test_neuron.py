import json
import os
import shutil

import pytest

from ci_gpu.devices.neuron.records import parse_record
from ci_gpu.devices.source import Absent, Deferred
from ci_gpu.model.devices import Container, Process
from ci_gpu.model.records import Sample
from tests.devices.neuron.neuron_host import (
    DEVICES,
    INSTANCE_ID,
    chip_files,
    hardware_file,
    memory_file,
    print_records,
    record,
    runtime,
)
from tests.support.sources import read_faults
from tests.support.waiting import wait_for

GIB = 1 << 30
MASK = "NEURON_RT_VISIBLE_CORES"
TWO_JOBS = [runtime(11, {0: (80, GIB)}, range(4)), runtime(12, {1: (20, 2 * GIB)}, range(4))]


def add_chips(machine, *used_gib, name="Trainium1"):
    for chip, cores in enumerate(used_gib):
        machine.tree(chip_files(chip, [size * GIB for size in cores], name))


def monitor(machine, line, **options):
    print_records(machine.tool("neuron-monitor"), line, **options)


def look(machine, case="neuron-monitor", **options):
    source, (devices, _) = machine.open(case, only_looks=True, **options)
    return [reading[1:4] for reading in source.read(devices)]


def remove_nodes(machine, *chips):
    for chip in chips:
        (machine.program.sysroot / f"dev/neuron{chip}").unlink()


def test_the_load_of_a_chip_is_the_mean_of_its_cores_whichever_process_has_them(machine):
    add_chips(machine, (1, 2), (0, 0))
    monitor(machine, "a line of its log\n" + record(TWO_JOBS, 2, padding="larger than a pipe " * 10_000))
    assert look(machine) == [(50, 3 * GIB, 32 * GIB), (0, 0, 32 * GIB)]
    assert look(machine, "neuron-sysfs") == [(None, 3 * GIB, 32 * GIB), (None, 0, 32 * GIB)]


def test_a_job_with_one_core_gets_nothing_of_its_neighbours(machine):
    add_chips(machine, (1, 2), (0, 0))
    monitor(machine, record(TWO_JOBS, 2))
    assert look(machine, **{MASK: "1-3"}) == [(20, 2 * GIB, None), (0, 0, 32 * GIB)]
    source, ((part,), _) = machine.open("neuron-monitor", only_looks=True, **{MASK: "1"})
    assert (part.uuid, part.parent_uuid) == ("neuron-7a000000000000a0-nc1", "neuron-7a000000000000a0")
    assert source.read_processes(part, 2 * GIB) == [Process(12, 2 * GIB)]


def test_a_trainium2_pairs_its_cores_unless_told_not_to(machine):
    add_chips(machine, (0,) * 8, (0, 0, 1, 2, 0, 0, 0, 0), name="Trainium2")
    monitor(machine, record([runtime(11, {5: (60, 3 * GIB)}, range(8))], 2, 4, logical_neuroncore_config=2))
    assert look(machine) == [(0, 0, 96 * GIB), (15, 3 * GIB, 96 * GIB)]
    assert look(machine, **{MASK: "5"}) == [(60, 3 * GIB, 24 * GIB)]
    assert look(machine, "neuron-sysfs", NEURON_LOGICAL_NC_CONFIG="1", **{MASK: "11"}) == [
        (None, 2 * GIB, None)
    ]


@pytest.mark.parametrize(
    ("masks", "cores", "warning"),
    [
        ({MASK: "3-5,6"}, [(1, 1), (2, 2), (3, 1)], None),
        ({MASK: "2-3", "NEURON_RT_NUM_CORES": "8"}, [(1, 2)], None),
        ({MASK: "", "NEURON_RT_NUM_CORES": "2"}, [(0, 2), (1, 2), (2, 2), (3, 2)], None),
        ({MASK: "0-1,4"}, [(0, 2), (2, 1)], "has a gap"),
        ({MASK: "6-8"}, [], "names more than the 8 cores"),
        ({MASK: "3-1"}, [], "is not a list of cores"),
        ({MASK: "all"}, [], "is not a list of cores"),
    ],
)
def test_masks(machine, masks, cores, warning):
    add_chips(machine, *[(0, 0)] * 4)
    assert [
        (d.index, d.inventory["cores"]) for d in machine.open("neuron-sysfs", **masks)[1].devices
    ] == cores
    assert [warning in text for text in machine.warnings] == ([True] if warning else [])


def test_a_containers_numbers_count_only_where_they_have_one_meaning(machine):
    add_chips(machine, (0, 0), (1, 0), (0, 0))
    remove_nodes(machine, 0)

    def chips(**options):
        devices, narrowed_by = machine.open("neuron-sysfs", **options)[1]
        return [(device.index, device.mask_value) for device in devices], narrowed_by

    assert chips() == chips(**{MASK: "2-3"}) == ([(1, None), (2, None)], "container")
    assert "may count the host's cores or the container's" in machine.warnings[0]
    assert (chips(**{MASK: "0-1"})[0], chips(**{MASK: "4-5"})[0]) == ([(1, None)], [(2, None)])
    granted = Container("id", "job", {}, ("/dev/neuron2",), {})
    assert chips(container=granted) == ([(2, None)], "container")

    for listed, device_count, loads in (
        (range(4), 2, [25, 0]),
        (range(2, 6), 2, [25, 0]),
        (range(2, 4), 3, [25, 0]),
        (range(2, 4), 2, [None, None]),
    ):
        monitor(machine, record([runtime(11, {listed[0]: (50, GIB)}, listed)], device_count))
        assert [row[0] for row in look(machine)] == loads

    remove_nodes(machine, 1, 2)
    with pytest.raises(Absent, match="no /dev/neuronN"):
        machine.open("neuron-monitor")


@pytest.mark.parametrize(
    ("runtimes", "hardware", "loads"),
    [
        ([], {}, [None, 0]),  # it does not see what holds the first chip's memory
        ([], {"device_count": 0}, [None, None]),
        ([], {"error": "no device can be used"}, [None, None]),
        ([runtime(11, {0: (0, GIB)}, range(4))], {}, [0, 0]),
        ([runtime(11, {0: (0, GIB)}, range(4), period_s=0.0004)], {}, [None, None]),
        ([runtime(11, {0: (0, GIB)}, range(4), error="no counters")], {}, [None, None]),
        ([runtime(11, {0: ("N/A", GIB)}, range(4))], {}, [None, None]),
        ([runtime(11, {9: (50, GIB)}, ())], {}, [None, None]),
    ],
    ids=["unseen", "no device", "error", "idle", "first record", "group error", "no number", "no such core"],
)
def test_a_chip_is_idle_only_where_the_tool_can_tell(machine, runtimes, hardware, loads):
    add_chips(machine, (1, 0), (0, 0), name="A later model")
    monitor(machine, record(runtimes, **{"device_count": 2, "neuron_device_memory_size": 4 * GIB} | hardware))
    source, (devices, _) = machine.open("neuron-monitor")
    readings = wait_for(lambda: (found := source.read(devices))[0].memory_total_bytes and found, "a record")
    assert [reading[1:4] for reading in readings] == [(loads[0], GIB, 4 * GIB), (loads[1], 0, 4 * GIB)]
    assert ["can use no device" in warning for warning in machine.warnings] == [True] * bool(hardware)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ({"stderr": f"no access on {INSTANCE_ID}\n", "status": 1, "every_s": None}, "1: no access on (id)"),
        ({}, "printed an unknown layout"),
    ],
)
def test_a_tool_that_fails_costs_only_the_load_and_is_started_again(machine, monkeypatch, failure, cause):
    monkeypatch.setattr("ci_gpu.devices.neuron.monitor._FIRST_PAUSE_S", 0.05)
    add_chips(machine, (1, 2), (0, 0))
    monitor(machine, '{"runtimes": []}\n' * (not failure), **failure)
    source, (devices, _) = machine.open("neuron-monitor", only_looks=True)
    assert source.read(devices)[0][1:3] == (None, 3 * GIB)
    monitor(machine, record(TWO_JOBS, 2))
    wait_for(lambda: source.read(devices)[0].utilization == 50, "the load")
    assert [cause in warning for warning in machine.warnings] == [True]


def test_the_last_record_of_a_silent_tool_does_not_last(machine, monkeypatch):
    monkeypatch.setattr("ci_gpu.devices.neuron.monitor._CURRENT_FOR_PERIODS", 0.5)
    add_chips(machine, (1, 2), (0, 0))
    monitor(machine, record(TWO_JOBS, 2), every_s=600)
    source, (devices, _) = machine.open("neuron-monitor")
    wait_for(lambda: source.read(devices)[0].utilization == 50, "the load")
    wait_for(lambda: source.read(devices)[0].utilization is None, "its end", timeout_s=10)


def test_processes_from_before_a_change_of_memory_are_not_given_for_it(machine):
    add_chips(machine, (1, 2), (0, 0))
    monitor(machine, record(TWO_JOBS, 2), every_s=600)
    source, (devices, _) = machine.open("neuron-monitor")
    wait_for(lambda: source.read(devices)[0].utilization == 50, "the load")
    with pytest.raises(Deferred):
        source.read_processes(devices[0], 5 * GIB)


def test_a_core_that_cannot_be_read_makes_the_sum_unknown_and_a_chip_that_goes_is_lost(machine):
    add_chips(machine, (1, 2), (0, 0))
    source, (devices, _) = machine.open("neuron-sysfs")
    machine.tree({memory_file(0, 1): None})
    shutil.rmtree(machine.program.sysroot / DEVICES / "neuron1")
    assert [(r.memory_used_bytes, r.status) for r in source.read(devices)] == [(None, None), (None, "lost")]


def test_chips_without_a_serial_of_their_own_still_differ(machine):
    add_chips(machine, *[(0, 0)] * 4)
    serials = ("\n", None, "00000000000000ff\n", "00000000000000ff\n")
    machine.tree({f"{DEVICES}/neuron{at}/info/serial_number": text for at, text in enumerate(serials)})
    uuids = [device.uuid for device in machine.open("neuron-sysfs")[1].devices]
    assert (uuids[:2], len(set(uuids))) == (["neuron-0", "neuron-1"], 4)


def test_only_new_errors_are_faults_though_a_failed_read_prints_0(machine):
    add_chips(machine, (0, 0))
    source, (devices, _) = machine.open("neuron-sysfs")

    def faults(name, text):
        machine.tree({hardware_file(0, name): f"{text}\n"})
        return [(fault.blame, fault.message) for fault in read_faults(source, devices)]

    assert [faults("mem_ecc_uncorrected", count) for count in (5, 0, 5)] == [[], [], []]
    assert faults("sram_ecc_uncorrected", 2) == [("hardware", "2 new uncorrected ECC errors")]
    assert faults("mem_ecc_corrected", 1) == faults("health_status/unhealthy_components", "") == []
    assert faults("mem_ecc_corrected", 2) == [("unknown", "1 new corrected ECC error")]
    assert faults("health_status/unhealthy_components", "hbm,sram") == [
        ("hardware", "the driver gives its health as unhealthy (hbm,sram)")
    ]


def test_a_whole_job(machine):
    program = machine.program
    add_chips(machine, (1, 2), (0, 0))
    watched = runtime(os.getpid(), {0: (80, GIB), 1: (20, 2 * GIB)}, range(4))
    monitor(machine, record([watched], 2))
    remove_nodes(machine, 0)
    os.mkfifo(program.sysroot / "dev/neuron0")  # opening it would hang the probe
    sidecar = program.watch()
    program.wait_for_record(Sample, lambda sample: sample.readings[0].utilization == 50)
    machine.tree({hardware_file(0, "mem_ecc_uncorrected"): "1\n"})
    program.stop(sidecar)
    refusal = program.run("check", "--max-memory", "2GiB", "--fail-on", "hardware_fault", status=1).stderr
    assert "reached 3.0 GiB" in refusal
    assert "1 new uncorrected ECC error" in refusal
    assert not [path for path in program.recording.rglob("*.jsonl") if INSTANCE_ID in path.read_text()]
    program.wait_for_no_process()


def test_doctor_names_the_missing_tool_and_pick_takes_free_neighbours(machine):
    program = machine.program
    add_chips(machine, (0, 0), (1, 0), (0, 0), (0, 0))
    sources = json.loads(program.run("doctor", "--json").stdout)["sources"]
    assert [(s["source"], s["state"]) for s in sources if s["vendor"] == "neuron"] == [
        ("neuron-monitor", "absent"),
        ("neuron-sysfs", "in use"),
    ]
    assert program.run("pick", "--count", "2", "--", "printenv", MASK).stdout == "4,5,6,7\n"
    assert "next to each other" in program.run("pick", "--count", "3", status=1).stderr


def test_memory_that_is_not_a_number_is_unknown_and_not_zero():
    line = record([runtime(11, {0: (50, 400)}, ())], 1)
    assert parse_record(line).runtimes[0].used_bytes == {0: 400}
    assert parse_record(line.replace('"tensors": 300', '"tensors": "N/A"')).runtimes[0].used_bytes is None
