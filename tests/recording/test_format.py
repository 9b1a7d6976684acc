import os
import random
from pathlib import Path

import pytest

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.errors import UserError
from ci_gpu.model.job import Job, TraceParent
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import (
    Devices,
    End,
    Fault,
    Gap,
    Mark,
    MemoryReads,
    Note,
    Processes,
    RunStart,
    Sample,
)
from ci_gpu.recording import codec, reader, writer
from ci_gpu.recording.reader import open_recording
from ci_gpu.recording.writer import LiveSegment

T = 1_790_000_000_000_000_000
DEVICE = Device("GPU-a", 0, 'Ünï\n"', "nvidia", "nvml", aliases=("1:0",), inventory={"cores": 5})
RECORDS = [
    RunStart(T, "ab" * 16, 10**9, Job("host"), TraceParent("1" * 32, "2" * 16, "TRACEPARENT")),
    Devices(T, "nvidia", (DEVICE,), "CUDA_VISIBLE_DEVICES"),
    Processes(T + 1, "GPU-a", (Process(7, 5, "python", "ci", "job", ("7:1", "1:1")),)),
    Sample(T + 1, (Reading("GPU-a", 0, None, 80, throttle_reasons=("power",)), Reading("GPU-b"))),
    Mark(T + 2, "test_start", "test_a[\u2028]", "7:1"),
    MemoryReads(T + 3, {"GPU-a": 0}, (T + 4,)),
    Gap(T + 10**9, 10**9, "timeout", ("GPU-a",)),
    Fault(T + 10**9, "GPU-a", "xid", "hardware", "XID 79", 79),
    Note(T + 10**9, "a note"),
    End(T + 2 * 10**9, "stop", 3),
]


def write(directory, records=RECORDS, warn=pytest.fail):
    segment = LiveSegment(str(directory), warn)
    for record in records:
        segment.append(record)
    return segment


def read(directory):
    return [entry.record for segment in open_recording(str(directory)) for entry in segment.entries()]


def samples(count):
    return [Sample(T + number, (Reading("GPU-a", number % 100),)) for number in range(count)]


def test_a_recording_of_format_1_opens_whole():
    start, devices, *rest = RECORDS
    completed = DEVICE._replace(inventory={"cores": 5, "reports_faults": True})
    assert read(Path(__file__).parent / "format-1") == [start, devices._replace(devices=(completed,)), *rest]


def test_records_come_back_as_written_and_only_to_their_owner(tmp_path):
    segment = write(tmp_path / "new")
    assert read(tmp_path / "new") == RECORDS
    assert (segment.last_record(), segment.notes()) == (RECORDS[-1], ["a note"])
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "new", Path(segment.path))] == [0, 0]


def test_a_later_run_is_a_new_segment(tmp_path):
    write(tmp_path)
    write(tmp_path, RECORDS[:2])
    assert read(tmp_path) == RECORDS + RECORDS[:2]


def test_a_cut_at_any_byte_keeps_every_whole_line(tmp_path):
    path = Path(write(tmp_path).path)
    whole = path.read_bytes()
    for length in reversed(range(len(whole))):
        os.truncate(path, length)
        whole_lines = set(whole[: length + 1].split(b"\n")[:-1])
        assert read(tmp_path) == RECORDS[: len(whole_lines)]


def test_a_damaged_byte_costs_only_its_line_and_never_changes_a_figure(tmp_path):
    path = Path(write(tmp_path).path)
    whole, rng = path.read_bytes(), random.Random(1)
    for position in (p for p in range(len(whole)) if whole[p] != ord("\n")):
        damaged = bytearray(whole)
        damaged[position] = rng.choice([b for b in b"01x\0\xff{" if b != whole[position]])
        with path.open("r+b") as file:  # truncating it would wait for the disk
            file.write(damaged)
        line = whole[:position].count(b"\n")  # the first two records are there twice
        assert read(tmp_path) == [
            record for number, record in enumerate(RECORDS) if line < 4 or number != line - 2
        ]


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(tmp_path):
    path = Path(write(tmp_path).path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    [segment] = open_recording(str(tmp_path))
    assert ([entry.record for entry in segment.entries()], segment.damaged_lines) == (RECORDS, 0)


@pytest.mark.parametrize("command", ["report", "flush"])
def test_a_newer_format_is_refused_by_name(program, receiver, command):
    path = Path(write(program.recording).path)
    path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":2'))
    done = program.run(command, status=None, CI_GPU_ENDPOINT=receiver.url)
    assert done.returncode != 0
    assert "format 2 is newer" in done.stderr


def test_any_range_of_records_can_be_found(tmp_path):
    records = samples(3000)
    segment = write(tmp_path, records)
    for first, last in ((0, 0), (1, 5), (1500, 1600), (2999, 4000), (3000, 3001)):
        assert [entry.record for entry in segment.entries(first, last)] == records[first : last + 1]


def test_a_line_over_the_limit_is_neither_written_nor_read(tmp_path):
    warnings = []
    segment = write(tmp_path, [Note(T, "x" * (1 << 20)), *RECORDS], warnings.append)
    path = Path(segment.path)
    path.write_bytes(b"x" * (3 << 20) + b"\n" + path.read_bytes())
    assert ([entry.record for entry in segment.entries()], segment.damaged_lines) == (RECORDS, 1)
    assert warnings == ["a Note record was over the limit of 1 MiB and is left out"]


def test_past_the_size_limit_records_stay_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_RECORDING_BYTES", 5000)
    warnings, records = [], RECORDS[:2] + samples(100)
    segment = write(tmp_path, records, warnings.append)
    assert Path(segment.path).stat().st_size <= 5000
    assert [entry.record for entry in segment.entries()] == records
    assert ["limit of 1 GiB" in warning for warning in warnings] == [True]


def test_without_a_disk_memory_is_bounded_and_is_written_once_the_disk_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_HELD_BYTES", 5000)
    (tmp_path / "blocked").touch()
    warnings, records = [], RECORDS[:2] + samples(1000)
    segment = write(tmp_path / "blocked" / "recording", records, warnings.append)
    held = [entry.record for entry in segment.entries()]
    assert 20 < len(held) < 60
    assert held == RECORDS[:2] + records[2 - len(held) :]
    assert len(warnings) == 2
    (tmp_path / "blocked").unlink()
    segment.append(RECORDS[-1])
    assert read(tmp_path / "blocked" / "recording") == [*held, RECORDS[-1]]


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such directory"), (".", "holds no run-")])
def test_what_is_no_recording_is_named(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        open_recording(str(tmp_path / name))


def test_a_mark_is_written_without_its_defaults_and_keeps_its_zeros():
    mark = Mark(T, "test_start", "a", rank=0, framework_peak_bytes=0)
    line = codec.encode(3, mark)
    assert b"outcome" not in line
    assert codec.decode(line) == (3, mark)
