"""A value of the wrong type in a stored file is damage, and never an internal error."""

import json
import shutil

import pytest

from ci_gpu.cli.main import main
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, Note, Sample
from ci_gpu.recording.codec import decode, encode, seal
from tests.recording.damage import OTHER_VALUES, SAMPLE, damaged_files

STRIDE = 7  # without --long; it shares no factor with the number of values, so each of them gets its turn


@pytest.mark.parametrize("kind", ["report", "baseline", "recording"])
def test_no_swapped_value_is_an_internal_error(tmp_path, capfd, request, kind):
    stride = 1 if request.config.getoption("--long") else STRIDE
    damage_count = 0
    for where, commands in damaged_files(kind, tmp_path, OTHER_VALUES, stride):
        for command in commands:
            main(list(map(str, command)), {})
            page, complaints = capfd.readouterr()
            assert "internal error" not in page + complaints, (where, command)
            damage_count += "damaged" in page + complaints
    assert damage_count > 20


def changed(record, **members):
    fields = json.loads(encode(5, record)) | members
    del fields["crc"]
    return decode(seal(fields))


@pytest.mark.parametrize(
    ("record", "members"),
    [
        (Note(1, "a"), {"message": 7}),
        (Note(1, "a"), {"time_ns": None}),
        (Note(1, "a"), {"n": "5"}),
        (Note(1, "a"), {"type": "later", "time_ns": "1"}),
        (Sample(1, ()), {"readings": [["GPU-0", "63"]]}),
        (Sample(1, ()), {"readings": [["GPU-0", True]]}),
        (Sample(1, ()), {"readings": [[]]}),
        (HostSample(1, 1), {"values": [1, [2]]}),
    ],
)
def test_a_line_with_a_wrong_type_is_damaged(record, members):
    assert changed(record).record == record
    assert changed(record, **members) is None


def test_an_odd_figure_from_a_vendor_costs_no_line():
    assert changed(Sample(1, (Reading("a", 1, 2.4),))).record == Sample(1, (Reading("a", 1, 2),))
    device = Device("a", 0, "GPU", "nvidia", "nvml", inventory={"cores": "many", "numa_node": 1})
    assert changed(Devices(1, "nvidia", (device,))).record.devices[0].inventory == {"numa_node": 1}


def test_a_damaged_sample_is_counted_and_the_rest_is_sent(program, receiver):
    shutil.copytree(SAMPLE / "recording", program.recording)
    path = program.recording / "run-0002.jsonl"
    line = next(line for line in path.read_bytes().splitlines(True) if b'"type":"sample"' in line)
    fields = json.loads(line)
    del fields["crc"]
    fields["readings"][0][2] = "text"
    path.write_bytes(path.read_bytes().replace(line, seal(fields)))
    program.run("flush", CI_GPU_ENDPOINT=receiver.url)
    report = program.report()
    assert (report["damaged_lines"], report["delivery"]["unsent"]) == (1, 0)


def test_a_baseline_whose_start_is_no_text_is_damaged(program):
    baseline = json.loads((SAMPLE / "baseline.json").read_text())
    baseline["jobs"][0]["shards"][0]["start"] = [[]]
    path = program.cwd / "baseline.json"
    path.write_text(json.dumps(baseline))
    assert "is damaged" in program.run("baseline", "add", path, SAMPLE / "recording/run-0001.jsonl").stderr
