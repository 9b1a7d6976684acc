"""The verdict `timeout`, on made-up recordings."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.storage.file import edit_baseline
from ci_gpu.export.encode.results import job_result
from ci_gpu.model import records
from ci_gpu.model.job import TimeLimit
from ci_gpu.model.records import Collected, End, Termination
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, on


def limit(origin="buildkite", duration_s=100):
    return TimeLimit(duration_s * NS_PER_S, 0, origin)


def working(duration_s, time_limit=None, **figures):
    load = [40 + tick % 7 for tick in range(duration_s)]
    return Recording(time_limit=time_limit).samples(load, 8, **figures)


def ended(run, reason="stop", exit_status=None, job_status=None):
    return run.add(End(run.ns(run.now_s), reason, exit_status, job_status))


def suite(run, times_s, test_count=10, start_s=0, pid=100, session=None, prefix="t"):
    """Tests in a row. One that outlasts the samples dies with the job."""
    run.add(Collected(run.ns(start_s), f"{pid}:1", test_count, session or f"{pid}:1"))
    for number, time_s in enumerate(times_s):
        end_s = start_s + time_s
        if end_s > run.now_s:
            return run.test(f"{prefix}{number}", start_s, run.now_s, "died", pid)
        run.test(f"{prefix}{number}", start_s, end_s, pid=pid)
        start_s = end_s
    return run


def timer(run, at_s, has_expired):
    return run.add(records.TestTimer(run.ns(at_s), "100:1", 6 * NS_PER_S, has_expired))


@pytest.fixture
def load(tmp_path):
    return lambda run, **settings: build_report(run.write(tmp_path / "run"), Settings(**settings))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (working(50).end(exit_status=124), "ran out of time, after 50.0s"),
        (ended(working(50), job_status="timed_out"), "after 50.0s"),
        (ended(working(99, limit()), job_status="cancelled"), "at its time limit of 1m40s in Buildkite"),
        (working(104, limit("gitlab")).mark(101, "cancelled").end(exit_status=2), "1m40s in GitLab"),
        (working(100, limit("setting")).end(exit_status=137), "at its time limit of 1m40s."),
        (working(100, limit("gitlab")), "in GitLab"),  # the sampler was killed with the job
        (ended(working(110, limit("slurm")), "signal"), "in Slurm"),
        (working(50).phase(1, "build").end(exit_status=124), 'as far as phase "build"'),
    ],
)
def test_a_timeout_is_known(load, run, words):
    report = load(run)
    assert (report.verdict.cause, report.verdict.kind, report.verdict.retry) == (
        "timeout",
        "job_timeout",
        False,
    )
    assert words in report.verdict.message


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (ended(working(90, limit()), job_status="cancelled"), "other"),
        (working(100, limit()).mark(60, "cancelled").end(exit_status=143), "other"),  # slow to end
        (ended(working(320, limit(duration_s=10)), job_status="cancelled"), "other"),  # not the real limit
        (working(100, limit()).end(exit_status=1), "other"),
        (working(100, limit()).end(), None),
        (ended(working(110, limit("setting")), "signal"), None),  # `kill $!` after `ci-gpu watch`
        (ended(working(90, limit("slurm")), "signal"), None),
    ],
)
def test_other_ends_are_no_timeout(load, run, cause):
    verdict = load(run).verdict
    assert (verdict and verdict.cause) == cause


def test_a_job_that_hung_until_its_limit_is_a_stall(load):
    run = Recording(stall_after_ns=20 * NS_PER_S).samples([0] * 50, 8, host={}).end(exit_status=124)
    assert load(run).verdict.cause == "stall"


def test_a_shorter_standstill_gets_no_estimate(load):
    run = working(20, host=on("python", 1)).samples([0] * 70, 8, host={})
    message = load(suite(run, [5, 5, 5, 5, 999]).end(exit_status=124)).verdict.message
    assert "For the last 1m10s neither its GPUs nor its CPU worked" in message
    assert "more" not in message


def test_a_flat_load_until_the_end_may_be_a_hang(load):
    run = Recording(stall_after_ns=20 * NS_PER_S).samples([100] * 50, 8, host=on("python", 1))
    assert "so it may have hung. --python-hook would tell." in load(run.end(exit_status=124)).verdict.message


def test_the_reader_of_a_recording_can_give_the_limit(load):
    report = load(working(90).end(), time_limit_s=100)
    assert "near_timeout" in [finding.code for finding in report.findings]


def test_it_says_how_far_the_job_got_and_blames_no_interrupted_test(load):
    report = load(suite(working(42), [10] * 10).end(exit_status=124))
    assert report.verdict.message == (
        'The job ran out of time in test "t4", after 42.0s. It had finished 4 of 10 tests. '
        "At that pace it needed about 1m03s more. Raise the limit, or split the job."
    )
    assert report.unfinished_tests == report.verdict.tests == ("t4",)
    assert not any(test.has_failed for test in report.tests)
    assert job_result(report)["cicd.pipeline.task.run.result"] == "timeout"


def test_a_cancel_interrupts_a_test_but_an_earlier_crash_has_failed(load):
    run = working(30).test("crashed", 1, 25, "died", pid=1).test("cut", 2, 29.5, "died", pid=2)
    report = load(run.mark(29.6, "cancelled").end(exit_status=143))
    assert [test.id for test in report.tests if test.has_failed] == ["crashed"]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"session": "xdist"}, {"session": "xdist", "prefix": "u"}, "It had finished 8 of 10 tests"),
        ({}, {}, "It had finished 4 of 10 tests"),  # two ranks
        ({"times_s": [2] * 10}, {"start_s": 21}, "Its last test session had finished 2 of 10 tests"),
    ],
)
def test_workers_share_a_session_and_ranks_do_not(load, first, second, words):
    run = working(42)
    suite(run, **{"times_s": [10] * 10, **first})
    suite(run, [10] * 10, pid=101, **second)
    assert words in load(run.end(exit_status=124)).verdict.message


def after_build(build_s, times_s, duration_s=100, **figures):
    run = working(duration_s, **figures).phase(0, "build").phase(build_s, "test")
    return suite(run, times_s, len(times_s), start_s=build_s)


HOT = {"throttle_reasons": ("hw_thermal_slowdown",)}


@pytest.mark.parametrize(
    ("run", "more", "words", "retry"),
    [
        (after_build(54, [8] * 10), "34.0s", 'went to phase "build" (54.0s instead of 10.0s).', False),
        (
            after_build(10, [8, 50, *[8] * 8], 98),
            "34.0s",
            'went to test "t1" (50.0s instead of 8.0s).',
            False,
        ),
        (after_build(15, [12] * 10), "34.5s", "alike took about 1.5 times as long as on main. Raise", False),
        (after_build(15, [12] * 10, **HOT), "34.5s", "while GPU 0 was throttled", True),
        (after_build(15, [12] * 10, **HOT).test("bad", 14, 14.1, "failed"), "34.5s", "was throttled", False),
        (after_build(10, [8] * 10, 70), "20.0s", "where the job takes 1m30s", False),
        (after_build(10, [8] * 15, 110), "25.0s", "went to 3 new tests (20.0s).", False),
    ],
)
def test_it_says_where_the_time_went_against_main(load, tmp_path, run, more, words, retry):
    path = str(tmp_path / "main.json")
    main = build_report(after_build(10, [8] * 10, 90).end().write(tmp_path / "main"), Settings())
    with edit_baseline(path) as baseline:
        assert add(baseline, [Candidate.of("main", main)], print) == 1
    other_build = run.records[0]._replace(run_id="f" * 32)
    run._records[0] = other_build
    verdict = load(run.end(exit_status=124), baseline=path).verdict
    assert f"about {more} more" in verdict.message
    assert words in verdict.message
    assert verdict.retry == retry


def one_test(end_s, outcome, utilization=0):
    run = suite(Recording().samples([utilization] * 12, 8), [], 1)
    return run.test("slow", 1, end_s, outcome)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (timer(one_test(7.1, "failed"), 7, True), "hit its timeout of 6.0s while the GPU stood still."),
        (timer(one_test(7.1, "failed", 80), 7, True), "6.0s at 80% GPU utilization."),
        (timer(one_test(7.1, "died"), 0.9, False), "and pytest-timeout ended its process."),
        (timer(one_test(None, None), 0.9, False), "ended its process"),  # in a container
        (timer(one_test(4, "died"), 0.9, False), None),  # a crash
        (timer(one_test(7.1, "failed"), 0.9, False), None),
        (timer(one_test(7.1, "rerun"), 7, True).test("slow", 8, 9, "failed"), None),
    ],
)
def test_pytest_timeout(load, run, words):
    verdict = load(run.end(exit_status=1)).verdict
    assert (verdict.kind == "test_timeout") == bool(words)
    if words:
        assert words in verdict.message
        assert verdict.tests == ("slow",)


def test_a_job_that_ci_gpu_ended_has_failed_and_not_timed_out(load):
    run = working(100, limit())
    report = load(run.add(Termination(run.ns(99), "stall")).end(exit_status=143))
    assert report.runs[0].terminated_ns == 99 * NS_PER_S
    assert report.verdict.cause != "timeout"
