import json
import os
import pty

import pytest

from ci_gpu.model.job import Job
from tests.support.recordings import Recording


@pytest.fixture
def recorded(program):
    Recording().samples([0, 50, 100], [0, 4, 8]).end().write(program.recording)
    return program


def test_each_format_goes_to_stdout_or_a_file_in_any_locale(recorded):
    assert recorded.run("report", LANG="C").stdout.isascii()
    assert "▁" in recorded.run("report", "--format", " MD", PYTHONIOENCODING="ascii").stdout
    assert recorded.run("report", "--output", "new/gpu.csv").stdout == ""
    assert len((recorded.cwd / "new" / "gpu.csv").read_text().splitlines()) == 4


def test_a_terminal_gets_colour(recorded):
    screen, terminal = pty.openpty()
    recorded.run("report", stdout=terminal)
    assert b"\x1b[1mci-gpu: 1 GPU" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_several_recordings_make_one_report_and_a_repeated_one_counts_once(recorded, tmp_path):
    Recording(job=Job("node-2"), start_s=1).samples([9] * 3).end().write(tmp_path / "other")
    report = recorded.report(tmp_path / "other", recorded.recording, recorded.recording)
    assert [(d["host"], d["samples"]) for d in report["devices"]] == [("node-1", 3), ("node-2", 3)]
    assert (report["duration_s"], len(report["runs"])) == (4, 2)


def test_a_damaged_line_costs_only_itself_and_is_counted(recorded):
    path = recorded.recording / "run-0001.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"GPU-0",50,', b'"GPU-0",59,') + b'{"n":9,"ty')
    report = recorded.report()
    assert (report["damaged_lines"], report["devices"][0]["samples"]) == (1, 2)
    assert report["devices"][0]["unknown_s"] == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "no recording at"), ("junk\n", "can be read"), ('{"format":9}\n', "format 9")],
)
def test_a_bad_recording_is_named(program, content, words):
    if content:
        program.recording.mkdir()
        (program.recording / "run-0001.jsonl").write_text(content)
    result = program.run("report", program.recording, "-o", "gpu.json", status=1)
    assert words in result.stderr
    assert not (program.cwd / "gpu.json").exists()


def test_the_recording_is_never_written_over(recorded):
    path = recorded.recording / "run-0001.jsonl"
    before = path.read_bytes()
    assert "part of the recording" in recorded.run("report", "-o", path, status=1).stderr
    assert path.read_bytes() == before


def test_a_live_recording_is_running_also_by_its_segments_bare_name_and_then_killed(simulated):
    sidecar = simulated.watch()
    simulated.wait_for_samples(3)
    report = simulated.report()
    assert (report["state"], report["simulated"]) == ("running", True)
    assert simulated.report("run-0001.jsonl", cwd=simulated.recording)["state"] == "running"
    sidecar.kill()
    sidecar.communicate()
    report = json.loads(simulated.run("report", "--format=json").stdout)
    assert report["state"] == "killed"
    for device in report["devices"]:
        assert device["samples"] >= 3
        assert device["busy_s"] + device["idle_s"] + device["unknown_s"] == pytest.approx(
            report["duration_s"]
        )


def test_a_recording_that_a_tool_has_reformatted_is_refused_with_the_cause(recorded):
    path = recorded.recording / "run-0001.jsonl"
    path.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in path.read_text().splitlines()))
    assert "its lines were changed" in recorded.run("report", status=1).stderr
