"""A run against a baseline: what is a change, and what is noise."""

import base64
import json
import random
import zlib

import pytest

from ci_gpu.baseline.comparing.figure_changes import MEMORY_NOISE, TEST_TIME_NOISE
from ci_gpu.baseline.comparing.noise import FigureHistory, noise_bands
from ci_gpu.cli.main import main
from ci_gpu.model.units import GIB
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.support.program import ROOT

GATE = ("--max-memory-growth", "10%", "--max-time-growth", "20%")


@pytest.fixture(params=["baseline", "plain"])
def gate(request, capfd, call, save, tmp_path):
    """The gate's answer in words, for the last of the earlier runs alone or for a baseline of them all."""

    def gate(earlier, *new):
        before = save(earlier[-1])
        if request.param == "baseline":
            call("baseline", "add", before := tmp_path / "kept", *map(save, earlier))
        status = main(list(map(str, ("compare", before, *map(save, new), *GATE))), {})
        return status, "".join(capfd.readouterr())

    return gate


def three(*tests, **keys):
    return [run(*tests, **keys) for _ in range(3)]


def test_growth_under_a_larger_cache_is_found(gate):
    status, words = gate(three(needs("big", 60), needs("a", 10)), run(needs("big", 60), needs("a", 13.1)))
    assert status == 1
    assert 'the memory need of test "a" grew from 10.0 GiB to 13.1 GiB' in words


def test_another_order_is_no_change(gate):
    def in_order(peaks_gib, *names):
        tests = [needs(n, 24, memory_peak_bytes=peak * GIB) for n, peak in zip(names, peaks_gib, strict=True)]
        phase = {"name": "test", "start_s": 0, "duration_s": 9, "memory_peak_bytes": peaks_gib[-1] * GIB}
        return run(*tests, devices=[device(peak_gib=peaks_gib[-1])], phases=[phase])

    assert gate([in_order((28, 28), "a", "b") for _ in range(3)], in_order((24, 52), "b", "a"))[0] == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"exit_status": 1}, "the new run failed"),
        (
            {"exit_status": None, "tests": [needs("a", 10, outcome="failed")]},
            "a test or a command that failed",
        ),
        ({"state": "killed"}, "lost its sampler"),
        ({"unfinished_tests": ["b"]}, "unfinished"),
        ({"key": "ci/other"}, '"ci/other"'),
        ({"devices": [device(name="NVIDIA L4")]}, "another kind of device"),
    ],
)
def test_what_cannot_be_compared_is_never_no_growth(gate, keys, words):
    status, said = gate(three(needs("a", 10)), run(needs("a", 10), **keys))
    assert (status, words in said) == (3, True)


@pytest.mark.parametrize(("size_gib", "status"), [(1, 0), (7, 0), (12, 1)])
def test_a_baseline_of_format_1_holds_a_need_to_its_upper_bound(capfd, save, tmp_path, size_gib, status):
    document = json.loads((ROOT / "tests/baseline/format-1.json").read_text())
    [job] = document["jobs"]
    tests = {"ids": ["a"], "tables": [[[0], [5000], [8192], ["upper_bound"], [2048], [None]]]}
    job["tests"] = base64.b64encode(zlib.compress(json.dumps(tests).encode())).decode()
    del job["shards"][1:]
    (tmp_path / "old.json").write_text(json.dumps(document))
    now = run(
        needs("a", size_gib, memory_own_bytes=GIB, memory_held_bytes=20 * GIB), devices=[device(peak_gib=70)]
    )
    assert main(["compare", str(tmp_path / "old.json"), str(save(now)), *GATE[:2]], {}) == status
    assert "less memory" not in capfd.readouterr().out


def test_a_report_that_has_only_the_least_need_raises_no_alarm(gate):
    bound = needs("a", 30, basis="upper_bound", memory_least_need_bytes=2 * GIB)
    assert gate(three(needs("big", 60), bound), run(needs("big", 60), needs("a", 9)))[0] == 0


def test_own_memory_counts_and_the_need_does_not(gate):
    def with_own(own_gib, need_gib):
        return needs("a", need_gib, memory_own_bytes=own_gib * GIB, memory_kept_bytes=0)

    assert gate(three(with_own(2, 3)), run(with_own(2, 9)))[0] == 0
    status, words = gate(three(with_own(2, 3)), run(with_own(4, 3)))
    assert status == 1
    assert 'the own memory of test "a" grew from 2.0 GiB to 4.0 GiB' in words


def test_growth_in_a_phase_without_tests_is_found_below_the_tests_cache(gate):
    def with_training(peak_gib):
        tests = {"name": "test", "start_s": 0, "duration_s": 9, "memory_peak_bytes": 70 * GIB}
        training = {"name": "train", "start_s": 9, "duration_s": 9, "memory_peak_bytes": peak_gib * GIB}
        return run(needs("a", 2), phases=[tests, training], devices=[device(peak_gib=70)])

    status, words = gate([with_training(10) for _ in range(3)], with_training(20))
    assert status == 1
    assert 'the peak memory of phase "train" grew' in words


def test_shards_add_up_and_new_and_vanished_tests_are_listed_apart(gate):
    halves = [run(needs(name, 1), duration_s=1800) for name in ("a", "young")]
    status, words = gate(three(needs("a", 1), needs("old", 1)), *halves)
    assert status == 0
    assert (
        words.lower().index("new test")
        < words.index("young")
        < words.lower().index("vanished")
        < words.index("old")
    )


@pytest.fixture
def changes(call, save, tmp_path):
    def changes(sizes_gib, now_gib, times_s=None, now_s=5):
        history = [
            run(needs("big", 70), needs("a", *pair))
            for pair in zip(sizes_gib, times_s or [5] * 10, strict=False)
        ]
        call("baseline", "add", tmp_path / "kept", *map(save, history))
        answer = json.loads(
            call(
                "compare",
                tmp_path / "kept",
                save(run(needs("big", 70), needs("a", now_gib, now_s))),
                "--json",
            )[0]
        )
        return next(
            (test["memory_change"], test["time_change"]) for test in answer["tests"] if test["id"] == "a"
        )

    return changes


@pytest.mark.parametrize(
    ("history", "now", "change"),
    [
        ([10], 11, "grew"),
        ([10], 10.2, None),
        ([10] * 5, 8, "fell"),
        ([10] * 7 + [15] * 3, 15, None),  # main has grown
        ([10] * 9 + [15], 15, None),
        ([20] * 7 + [10] * 3, 12, "grew"),  # main has shrunk
        ([10, 14] * 5, 14, None),
        ([10] * 9 + [5], 10, None),
        ([10, 13], 13, None),
        ([10, 13], 20, "grew"),  # a step on main is no licence to grow
        ([10, 10, 13], 20, "grew"),
        ([10, 13, 10], 55, "grew"),
        ([20] * 9 + [10], 25, "grew"),
        ([20] * 3 + [25] * 3 + [10] * 4, 12, "grew"),
        ([10] * 5 + [13] + [10] * 4, 16, "grew"),
        ([10] * 5 + [13] + [10] * 4, 13, None),
    ],
)
def test_memory_against_its_history(changes, history, now, change):
    assert changes(history, now)[0] == change


@pytest.mark.parametrize(
    ("history", "now", "change"),
    [([5], 50, None), ([5, 5.1, 4.9], 7, "grew"), ([3, 7, 4, 6, 5], 8, None), ([0.01] * 9, 0.05, None)],
)
def test_time_against_its_history(changes, history, now, change):
    assert changes([1] * len(history), 1, history, now)[1] == change


@pytest.mark.parametrize(
    ("rule", "runs", "noise", "growth"),
    [
        (MEMORY_NOISE, 1, 0.01, 1.1),
        (MEMORY_NOISE, 10, 0.01, 1.1),
        (TEST_TIME_NOISE, 10, 0.03, 1.3),
        (TEST_TIME_NOISE, 10, 0.2, None),
    ],
)
def test_5000_noisy_tests(rule, runs, noise, growth):
    """`benchmarks.noise` does this many times, through the whole comparison."""
    chance = random.Random(runs)
    usual = [chance.uniform(15, 600) * rule.least_change for _ in range(5000)]
    grown = [growth if growth and place < 200 else 1 for place in range(5000)]
    all_series = [
        FigureHistory(
            [each * chance.gauss(1, noise) for _ in range(runs)], each * factor * chance.gauss(1, noise)
        )
        for each, factor in zip(usual, grown, strict=True)
    ]
    alarms = [
        not -band.below <= series.new - band.usual <= band.above
        for series, band in zip(all_series, noise_bands(all_series, rule), strict=True)
    ]
    assert not any(alarms[200:])
    assert sum(alarms[:200]) >= 190 if growth else not any(alarms)


@pytest.mark.parametrize(("tests", "runs"), [(1, 3), (2, 5), (5, 3), (5, 10)])
def test_a_small_suite_with_noisy_times_stays_quiet(tests, runs):
    chance, alarms = random.Random(runs), 0
    for _ in range(1000):
        all_series = [
            FigureHistory([60 * chance.gauss(1, 0.2) for _ in range(runs)], 60 * chance.gauss(1, 0.2))
            for _ in range(tests)
        ]
        found = zip(all_series, noise_bands(all_series, TEST_TIME_NOISE), strict=True)
        alarms += any(not -band.below <= series.new - band.usual <= band.above for series, band in found)
    assert alarms <= 10


def test_a_new_heavy_test_fails_nothing(gate):
    phases = [{"name": "test", "start_s": 0, "duration_s": 9}]
    status, words = gate(
        three(needs("a", 10), phases=phases), run(needs("a", 10), needs("young", 50), phases=phases)
    )
    assert (status, "young" in words) == (0, True)


def shard(build, number, *tests, **keys):
    return run(*tests, job={"build_id": build, "shard": f"unit {number}"}, **keys)


@pytest.fixture
def against_kept(capfd, call, save, tmp_path):
    def against_kept(earlier, new):
        call("baseline", "add", tmp_path / "kept", *map(save, earlier))
        status = main(list(map(str, ("compare", tmp_path / "kept", save(new), *GATE[:2]))), {})
        return status, "".join(capfd.readouterr())

    return against_kept


@pytest.mark.parametrize("unfinished", ["own", "another"])
def test_a_build_that_is_half_saved_is_no_whole_run(against_kept, unfinished):
    whole = [shard("first", 0, needs("small", 1)), shard("first", 1, needs("big", 40))]
    status, words = against_kept(
        [*whole, shard(unfinished, 0, needs("small", 1))], shard("own", 1, needs("big", 40))
    )
    assert (status, "No change" in words, "in 1 of 2 shards" in words) == (0, True, True)


@pytest.mark.parametrize(("peak_gib", "status"), [(10, 0), (20, 1)])
def test_a_shard_without_tests_is_held_to_its_own_past(against_kept, peak_gib, status):
    whole = [shard("first", n, devices=[device(peak_gib=size)]) for n, size in enumerate((10, 40))]
    assert against_kept(whole, shard("second", 0, devices=[device(peak_gib=peak_gib)]))[0] == status


def test_growth_that_cannot_be_shown_is_not_called_no_change(against_kept):
    before = needs("a", 3, 0.2, "sampled")
    now = needs("a", 30, 0.2, "sampled")
    words = " ".join(against_kept([run(needs("big", 60), before)], run(needs("big", 60), now))[1].split())
    assert "No change" not in words
    assert '(1 run, too few to compare times): the memory of "a" may have grown' in words
