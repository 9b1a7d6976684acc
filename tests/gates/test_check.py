import json

import pytest

from ci_gpu.analysis.findings import RULES
from ci_gpu.cli.main import main
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Sample
from ci_gpu.model.units import GIB
from tests.support.recordings import Recording, holder


@pytest.fixture
def check(tmp_path, capfd):
    """Checks made-up runs, each in a directory of its own. Returns the status and the line."""

    def check(flags, *recordings):
        folders = [tmp_path / f"run-{len(list(tmp_path.iterdir()))}-{n}" for n in range(len(recordings))]
        for recording, folder in zip(recordings, folders, strict=True):
            recording.write(folder)
        status = main(["check", *map(str, folders), *flags.split()], {})
        out, line = capfd.readouterr()
        assert (out, line.count("\n")) == ("", 1)
        assert "internal error" not in line
        return status, line

    return check


def steady(utilization=50, memory_gib=10, ticks=10, **figures):
    return Recording().samples([utilization] * ticks, memory_gib, **figures)


def late_device():
    run = Recording(2)
    run.add(*(Sample(run.ns(tick), (Reading("GPU-0", 50, GIB, 80 * GIB),)) for tick in range(8)))
    run.now_s = 8
    return run.samples([50] * 2, 1).end()


@pytest.mark.parametrize(
    ("flags", "recording", "status", "words"),
    [
        ("--max-memory 10GiB", steady().end(), 0, "within budget"),
        ("--max-memory 9GiB", steady().phase(0, "fit").end(), 1, 'GPU 0 reached 10.0 GiB in phase "fit"'),
        (f"--max-memory {10 * GIB - 1}", steady().end(), 1, "10,737,418,240 B"),
        ("--max-memory 11GiB", steady().reads(2.5, 12).end(), 1, "12.0 GiB"),
        ("--max-memory 0", steady(memory_gib=0).end(), 0, ""),
        ("--max-memory 9GiB", steady().gap(90).end(), 1, "over the limit"),
        ("--max-memory 11GiB", steady().gap(90).end(), 3, "GPU 0's memory is known for 10%"),
        ("--max-memory 11GiB", steady(ticks=8).gap(2).end(), 0, ""),
        ("--max-memory 11GiB --min-coverage 10%", steady().gap(90).end(), 0, ""),
        ("--max-memory 11GiB --min-coverage 0", steady(memory_gib=None).end(), 3, "memory is unknown"),
        ("--max-memory 11GiB", Recording().gap(20, "starting").samples([5] * 4, 1).end(), 3, "17%"),
        ("--max-memory 11GiB", Recording().gap(1, "starting").samples([5] * 2, 1).end(), 0, ""),
        (
            "--max-memory 11GiB",
            late_device(),
            3,
            "GPU 1's memory is known for 22%",
        ),  # 2 s of the 9 after start-up
        ("--max-memory 11GiB", steady(), 3, "killed"),
        ("--max-memory 9GiB", steady(), 1, "over the limit"),
        ("--max-memory 11GiB --min-coverage 0", steady(), 0, ""),
        ("--max-memory 11GiB", Recording(0).end(1), 3, "no GPU was sampled"),
        ("--max-memory 11GiB", steady(None, status="mig_memory_only").end(), 0, ""),
        ("--min-utilization 1", steady(None, status="mig_memory_only").end(), 3, "(mig_memory_only)"),
        ("--min-utilization 50", steady().end(), 0, ""),
        ("--min-utilization 40%", Recording(2).samples([{0: 90, 1: 0}] * 5).end(), 1, "GPU 1 averaged 0%"),
        ("--min-utilization 40", steady().gap(30).end(), 3, "utilization is known for 25%"),
        ("--max-test-memory 11GiB", steady().test("a", 1, 5).test("b", 5.1, 5.2).end(), 0, ""),
        ("--max-test-memory 9GiB", steady().test("t::a", 1, 5).end(), 1, 'test "t::a" needs 10.0 GiB'),
        ("--max-test-memory 11GiB", steady().test("a", 1, 5, framework_peak_bytes=12 * GIB).end(), 1, "12.0"),
        ("--max-test-memory 11GiB", steady().end(), 3, "no tests"),
        ("--max-test-memory 11GiB", steady().test("a", 1.1, 1.2).end(), 3, "1 of 1 tests is unknown"),
        ("--fail-on hardware_fault", steady().fault(3).end(), 1, "XID 79"),
        ("--fail-on Hardware-Fault,stall", steady().fault(3, "application").end(), 0, ""),
        ("--fail-on near_oom --fail-on stall", steady(memory_gib=79).end(), 1, "near_oom"),
        ("--fail-on near_oom", steady(total_gib=None).end(), 3, "total memory"),
        ("--fail-on throttled", steady().end(), 3, "throttling is unknown"),
        ("--fail-on throttled", steady(throttle_reasons=()).end(), 0, ""),
        ("--fail-on dirty_start", steady().end(), 3, "before the job began"),
        ("--fail-on dirty_start", steady(memory_gib=0).began(0.5).end(), 0, ""),
        ("--fail-on dirty_start", steady().began(0.5).end(), 1, "dirty_start"),
        ("--fail-on memory_left_behind", steady().end(), 3, "before and after"),
        ("--fail-on memory_left_behind", steady().test("a", 1.5, 4.5).end(), 0, ""),
        ("--fail-on foreign_process", steady().holders(0, holder(7, 10)).end(), 0, ""),
        ("--fail-on foreign_process", steady().holders(0, holder(7, 10, owner="foreign")).end(), 1, "pid 7"),
        ("--fail-on foreign_process", steady().holders(0, holder(7, 10, owner="unknown")).end(), 3, "owners"),
        ("--fail-on foreign_process", steady().holders(0).end(), 3, "owners"),
        ("--fail-on foreign_process", steady(memory_gib=0).holders(0).end(), 0, ""),
        ("--fail-on unused_device --min-coverage 0.1", steady(0, 0).gap(10).end(), 3, "less than 80%"),
        ("--fail-on low_coverage", steady().gap(10).end(), 1, "low_coverage"),
    ],
)
def test_answers(check, flags, recording, status, words):
    answer, line = check(flags, recording)
    assert (answer, words in line) == (status, True), line


@pytest.mark.parametrize("code", RULES)
def test_no_finding_passes_on_a_device_that_gave_nothing(check, code):
    blind = steady(None, None, total_gib=None, status="error").began(0.5).end()
    assert check(f"--fail-on {code}", blind)[0] == (1 if code == "low_coverage" else 3)


def test_each_recording_must_meet_the_budget(check):
    assert check("--min-utilization 40", steady(100, ticks=99).end(), steady(5).end())[0] == 1
    assert check("--min-utilization 40", steady(100, ticks=99).end(), steady(None).end())[0] == 3


def test_a_missing_or_empty_recording_cannot_tell(program):
    assert "no recording" in program.run("check", "--max-memory", "1GiB", status=3).stderr
    program.recording.mkdir()
    (program.recording / "run-0001.jsonl").touch()
    answer = json.loads(program.run("check", "--max-memory", "1GiB", "--json", status=3).stdout)
    assert (answer["result"], answer["reason"]) == ("unknown", "the recording is empty")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--fail-on stal",
        "--fail-on ,",
        "--max-memory lots",
        "--max-memory 20",
        "--min-utilization 101",
        "--min-coverage 80",
    ],
)
def test_bad_usage(program, flags):
    assert program.run("check", *flags.split(), status=2).stderr


def test_an_internal_error_cannot_tell(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("ci_gpu.cli.gate.check.jobs_segments", lambda *_: 1 / 0)
    assert main(["check", str(tmp_path), "--max-memory", "1GiB", "--json"], {}) == 3
    assert "ZeroDivisionError" in json.loads(capfd.readouterr().out)["reason"]


def test_after_a_real_run(simulated):
    simulated.run("run", "--", "sleep", "0.3")
    done = simulated.run("check", "--min-utilization", "99", "--json", status=1)
    answer = json.loads(done.stdout)
    assert (answer["result"], answer["simulated"], len(answer["objections"])) == ("no", True, 2)
    assert "SIMULATED" in done.stderr
