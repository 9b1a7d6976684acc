"""A growth gate passes only on what it has compared."""

import json

import pytest

from ci_gpu.baseline.addresses import shared_id
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.cli.main import main
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.support.recordings import Recording

LIMIT = ("--max-memory-growth", "10%")
WARNING = {"code": "gpu_tests_skipped", "message": "Tests were skipped.", "level": "warning", "uuids": []}


@pytest.fixture
def ask(capfd):
    """A command's status, and all that it said."""

    def ask(*args):
        status = main(list(map(str, args)), {})
        said = " ".join("".join(capfd.readouterr()).split())
        assert "internal error" not in said
        return status, said

    return ask


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def add(ask, save, kept):
    return lambda *reports: ask("baseline", "add", kept, *map(save, reports))[1]


@pytest.fixture
def compare(ask, save, kept):
    return lambda *reports: ask("compare", kept, *map(save, reports), *LIMIT)


@pytest.fixture(params=["baseline", "plain"])
def gate(request, ask, save, add, compare):
    """One run against another, which is in a baseline or by itself."""

    def gate(before, now):
        if request.param == "plain":
            return ask("compare", save(before), save(now), *LIMIT)
        add(before)
        return compare(now)

    return gate


def suite(folder, size_gib=2, numbers=range(4)):
    return [needs(f"{folder}/test_{number}", size_gib) for number in numbers]


def on_the_cpu(number=1):
    return [needs(f"cpu_{each}", 0) for each in range(number)]


def skipped(tests):
    return [{"id": test["id"], "outcome": "skipped", "start_s": 1, "duration_s": 0} for test in tests]


def shard(build, name, *tests, job_id=None, **keys):
    return run(*tests, job={"build_id": build, "shard": name} | ({"id": job_id} if job_id else {}), **keys)


@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        (suite("old"), suite("new", 12), "only 0 of 4 earlier tests"),
        (suite("old") + on_the_cpu(20), suite("new", 12) + on_the_cpu(20), "only 0 of 4 earlier GPU tests"),
        (suite("old"), suite("old", numbers=[0]), "only 1 of 4 earlier tests"),  # pytest -k
        (suite("old"), [], "only 0 of 4 earlier tests"),
        (on_the_cpu(), on_the_cpu() + suite("new"), "no test that uses the GPU has an earlier figure"),
    ],
)
def test_too_few_compared_tests_cannot_tell(gate, before, now, words):
    status, said = gate(run(*before), run(*now))
    assert (status, words in said, "No change" in said) == (3, True, False)


def test_growth_in_the_few_that_were_compared_is_still_a_no(gate):
    assert gate(run(*suite("old")), run(*suite("old", 12, numbers=[0])))[0] == 1


def test_the_first_run_with_tests_is_held_to_the_peak(gate):
    assert gate(run(devices=[device(peak_gib=2)]), run(*suite("new", 12)))[0] == 1


def test_once_main_has_the_new_names_the_gate_can_tell(add, compare):
    add(run(*suite("old")), run(*suite("new")))
    assert compare(run(*suite("new")))[0] == 0


@pytest.mark.parametrize(
    ("tests", "status"),
    [
        (suite("t", numbers=range(4)), 0),
        (suite("t", numbers=[9]), 0),  # the tests were dealt anew
        (suite("t", numbers=range(4)) + suite("young", numbers=range(9)), 0),
        (suite("renamed", 12), 3),
        ([], 3),
    ],
)
def test_a_shard_answers_for_its_own_tests(add, compare, tests, status):
    add(*(shard("main", f"unit {n}", *suite("t", numbers=range(4 * n, 4 * n + 4))) for n in range(3)))
    assert compare(shard("pull", "unit 0", *tests))[0] == status


def test_a_job_can_begin_to_be_sharded(add, compare):
    add(shard("main", "unit", *suite("t", numbers=range(12))))
    assert compare(shard("pull", "unit 0", *suite("t")))[0] == 0


def test_a_shard_of_which_no_memory_is_known_cannot_tell(add, compare):
    quick = {"id": "quick", "outcome": "passed", "start_s": 1, "duration_s": 0.01}
    add(shard("main", "unit 0", quick), shard("main", "unit 1", *suite("t")))
    assert compare(shard("pull", "unit 0", quick))[0] == 3


def test_the_overview_of_a_build_that_lacks_most_shards_does_not_say_no_change(add, ask, save, kept):
    add(*(shard("main", f"unit {n}", needs(f"t{n}", 2)) for n in range(3)))
    said = ask("overview", save(shard("pull", "unit 0", needs("t0", 2))), "--baseline", kept)[1]
    assert ("only 1 of 3 earlier tests" in said, "No change" in said) == (True, False)


@pytest.mark.parametrize(
    ("test_id", "shared"),
    [
        ("t[<m.Config object at 0x7f3a2c1d0e50>-2]", "t[<m.Config object at 0x...>-2]"),
        ("t[<function <lambda> at 0x55d0c0de>]", "t[<function <lambda> at 0x...>]"),
        ("t[<Mock id='139887531232848'>]", "t[<Mock id='0x...'>]"),
        ("t[c_void_p(0x7f3a2c1d0e50)]", "t[c_void_p(0x...)]"),
        ("t[0xdeadbeef]", "t[0xdeadbeef]"),
        ("t[1920x1080]", "t[1920x1080]"),
        ("chapter (2 of 3)", "chapter (2 of 3)"),
    ],
)
def test_only_addresses_are_taken_from_an_id(test_id, shared):
    assert shared_id(test_id) == shared


def layers(first_address, *sizes_gib):
    ids = (f"test_layer[<Config object at {first_address + 64 * place:#x}>]" for place in range(99))
    return run(needs("heaviest", 40), *map(needs, ids, sizes_gib))


@pytest.mark.parametrize(
    ("before", "now", "status"),
    [
        ((2, 2), (8, 8), 1),
        ((2, 8), (8, 2), 0),
        ((8, 2), (8, 4), 1),
        ((8, 2), (2, 4, 8), 0),
        ((2,), (8, 8), 1),
    ],
)
def test_ids_are_matched_without_addresses_and_in_any_order(gate, before, now, status):
    assert gate(layers(0x7F0000001000, *before), layers(0x7F0000009000, *now))[0] == status


def test_ids_are_kept_as_they_are_and_none_is_new_or_vanished(add, compare, kept):
    add(layers(0x7F0000001000, 2, 8))
    [stored] = read_baseline(str(kept)).shards("ci/unit", "NVIDIA H100")
    assert sum("at 0x7f00000010" in name for name in stored.tests) == 2
    said = compare(layers(0x7F0000009000, 2, 8))[1]
    assert ("No change" in said, "new test" in said, "vanished" in said) == (True, False, False)


@pytest.mark.parametrize("has_tests", [False, True])
@pytest.mark.parametrize("is_whole_build", [False, True])
def test_two_calls_of_one_workflow_are_no_shards(add, compare, has_tests, is_whole_build):
    def call(build, size_gib):
        tests = suite("t", size_gib) if has_tests else []
        return shard(build, "ci/unit", *tests, devices=[device(peak_gib=size_gib)])

    add(call("main", 1.7), call("main", 30))
    status, said = compare(call("pull", 28.1), *([call("pull", 30)] if is_whole_build else []))
    assert (status, "job-name" in said, "No change" in said) == (3, True, False)


def test_a_call_that_runs_a_few_of_its_twins_tests_is_no_shard(add, compare):
    add(shard("main", "unit", *suite("t", 2, range(2))), shard("main", "unit", *suite("t", 30, range(9))))
    status, said = compare(shard("pull", "unit", *suite("t", 28, range(2))))
    assert (status, "job-name" in said) == (3, True)


@pytest.mark.parametrize("tests", [[], suite("t")])
@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("job_ids", [("71", "72"), ("5-1-unit", "5-1-unit")])
def test_a_twin_in_the_runs_own_build_is_named_as_that(add, compare, job_ids, has_history, tests):
    if has_history:
        add(shard("4", "unit", *tests))
    add(shard("5", "unit", *tests, job_id=job_ids[0]))
    status, said = compare(shard("5", "unit", *tests, job_id=job_ids[1]))
    assert (status, "job-name" in said) == (3, True)


def test_a_job_is_no_twin_of_itself(add, compare):
    first = shard("5", "unit", *suite("t"), job_id="71")
    add(first)
    again = run(*suite("t"), job={"build_id": "5", "shard": "unit", "id": "72", "attempt": 2})
    later_command = shard("5", "unit", *suite("t"), job_id="71")
    assert [compare(each)[0] for each in (first, again, later_command)] == [0, 0, 0]


def test_jobs_of_one_name_with_tests_of_their_own_are_shards(add, compare):
    add(*(shard("main", "unit", needs("set_up", 1), *suite(folder)) for folder in "ab"))
    assert compare(shard("pull", "unit", needs("set_up", 1), *suite("a")))[0] == 0


def healthy():
    return run(*on_the_cpu(), *suite("t"))


def skipping(number=4, **keys):
    tests = suite("t")
    peak_gib = 20 if tests[number:] else 0
    return run(
        *on_the_cpu(), *skipped(tests[:number]), *tests[number:], devices=[device(peak_gib=peak_gib)], **keys
    )


@pytest.mark.parametrize(
    ("number", "words"), [(4, "4 tests that use the GPU"), (1, "1 test that uses the GPU")]
)
def test_skipped_gpu_tests_are_called_that(gate, number, words):
    status, said = gate(healthy(), skipping(number))
    assert (status, words in said, "skipped" in said) == (3, True, True)
    assert not any(wrong in said.lower() for wrong in ("vanished", "less memory", "no change"))


FLASH = [needs(f"gpu/test_flash.py::TestFlash::test_it[{size}]", size) for size in (2, 30)]


@pytest.mark.parametrize(
    "parent",
    [
        "gpu",
        "gpu/test_flash.py",
        "gpu/test_flash.py::TestFlash",
        "gpu/test_flash.py::TestFlash::test_it[NOTSET]",
    ],
)
def test_what_skips_itself_stands_for_its_tests(gate, parent):
    status, said = gate(run(*suite("t"), *FLASH), run(*suite("t"), *skipped([{"id": parent}])))
    assert (status, "2 tests that use the GPU" in said, "vanished" in said.lower()) == (3, True, False)


@pytest.mark.parametrize("other", ["gp", "gpu/test_fl", "gpu/test_flash.py::TestFlash::test_it[4]"])
def test_and_for_no_others(gate, other):
    assert gate(run(*suite("t"), *FLASH), run(*suite("t"), *skipped([{"id": other}])))[0] == 0


def test_a_skipped_file_sets_no_level(add):
    add(run(*suite("t"), *FLASH))
    assert "only the tests that ran are kept" in add(
        run(*suite("t"), *skipped([{"id": "gpu/test_flash.py"}]))
    )


def test_a_skipped_test_that_takes_no_gpu_or_never_ran_is_no_trouble(gate):
    never = skipped([needs("needs_8_gpus", 1)])
    status, said = gate(
        run(*on_the_cpu(), *suite("t"), *never), run(*skipped(on_the_cpu()), *suite("t"), *never)
    )
    assert (status, "vanished" in said.lower()) == (0, False)


def test_runs_without_their_gpu_tests_never_become_the_level(add, compare):
    add(healthy())
    for _ in range(3):
        assert "left out: the run skipped its GPU tests" in add(skipping())
    assert (compare(skipping())[0], compare(healthy())[0]) == (3, 0)


def test_nor_does_such_a_run_begin_a_baseline(add, kept):
    assert "left out" in add(skipping(findings=[WARNING]))
    assert not kept.exists()


def test_nor_one_whose_tests_only_show_a_context(add):
    add(healthy())
    assert "left out" in add(
        run(needs("cpu_0", 0.5, basis="sampled"), *skipped(suite("t")), findings=[WARNING])
    )


def test_such_runs_that_an_earlier_release_kept_set_no_level(add, compare):
    add(healthy(), *(run(*on_the_cpu(), devices=[device(peak_gib=0)]) for _ in range(2)))
    assert (compare(skipping())[0], compare(healthy())[0]) == (3, 0)


def test_a_test_that_main_skips_for_good_is_accepted_after_two_runs(add, compare):
    add(run(needs("heavy", 30), *suite("t")))
    statuses = []
    for _ in range(3):
        now = run(*skipped([needs("heavy", 30)]), *suite("t"))
        statuses.append(compare(now)[0])
        assert compare(run(needs("heavy", 30), *suite("t")))[0] == 0
        add(now)
    assert statuses == [3, 3, 0]


def test_a_shard_with_no_use_for_the_gpu_spoils_no_build(add, compare):
    def build(name):
        idle = shard(name, "unit 0", *on_the_cpu(), *skipped([needs("never", 1)]), findings=[WARNING])
        return [idle, shard(name, "unit 1", *suite("t"))]

    assert "added 2 runs" in add(*build("main"))
    assert (compare(*build("pull"))[0], compare(build("pull")[0])[0]) == (0, 0)


@pytest.fixture
def skipping_run(tmp_path, ask, kept):
    """The recording of a job that has skipped so many of the two GPU tests in the baseline."""

    def record(number):
        memory_gib = [0] * 20 + [0 if number == 2 else 4] * 20 + [0 if number else 70] * 20
        recording = Recording(start_s=100 * number).samples([0 if number == 2 else 90] * 60, memory_gib)
        recording.test("cpu", 1, 18)
        for name, start_s, is_skipped in (("light", 21, number == 2), ("heavy", 41, number > 0)):
            recording.test(
                name, start_s, start_s + (0 if is_skipped else 18), "skipped" if is_skipped else "passed"
            )
        recording.end().write(tmp_path / f"skips-{number}")
        return tmp_path / f"skips-{number}"

    ask("baseline", "add", kept, record(0))
    return record


@pytest.mark.parametrize(("number", "words"), [(1, "1 test that uses"), (2, "2 tests that use")])
def test_the_report_warns_once_and_gives_no_advice_on_size(skipping_run, call, ask, kept, number, words):
    recording = skipping_run(number)
    report = json.loads(call("report", recording, "--format", "json", "--baseline", kept)[0])
    [finding] = report["findings"]
    assert (finding["code"], finding["level"]) == ("gpu_tests_skipped", "warning")
    assert finding["message"].startswith(words)
    assert (report["xdist_workers"], report["baseline"]["vanished_test_count"]) == (None, 0)
    assert ask("check", recording, "--baseline", kept, *LIMIT)[0] == 3
    assert ask("check", recording, "--baseline", kept, "--fail-on", "fits_smaller")[0] == 3


def test_the_warning_can_be_ignored_or_made_to_fail(skipping_run, call, ask, kept):
    given = (skipping_run(1), "--baseline", kept)
    report = json.loads(call("report", *given, "--format", "json", "--ignore", "gpu_tests_skipped")[0])
    assert report["findings"] == []
    assert ask("check", *given, "--fail-on", "gpu_tests_skipped")[0] == 1


def test_runs_dated_in_the_future_keep_no_later_one_out(add, compare):
    add(*(run(needs("a", 2), job={"start": f"2999-01-{day}T00:00:00Z"}) for day in range(10, 20)))
    assert "added 2 runs" in add(run(needs("b", 2)), run(needs("b", 2)))
    status, said = compare(run(needs("b", 2)))
    assert (status, "new test" in said, "vanished" in said) == (0, False, False)
