import json

import pytest

from ci_gpu.model.units import GIB
from tests.fleet.reports import a_test, device, report
from tests.support.recordings import Recording


@pytest.fixture
def compare(call, save):
    def compare(base, new, *flags, status=0):
        return json.loads(call("compare", save(base), save(new), "--json", *flags, status=status)[0])

    return compare


def with_tests(*tests):
    return report(tests=list(tests))


def test_the_largest_change_comes_first(compare):
    base = with_tests(
        a_test("grew", 1), a_test("shrank", 9), a_test("slow", 1), a_test("gone", 1), a_test("?", 3)
    )
    new = with_tests(
        a_test("?", None), a_test("slow", 1, 8), a_test("grew", 3), a_test("shrank", 4), a_test("new", 2)
    )
    answer = compare(base, new)
    assert [
        (test["id"], test["only_in"], test["memory_peak_bytes"]["change"]) for test in answer["tests"]
    ] == [
        ("shrank", None, -5 * GIB),
        ("grew", None, 2 * GIB),
        ("slow", None, 0),
        ("?", None, None),
        ("new", "new", None),
        ("gone", "base", None),
    ]
    assert answer["warnings"] == []


def test_noise_in_memory_does_not_outrank_time(compare):
    base = with_tests(a_test("same", 1), a_test("noisy", 1), a_test("slow", 1))
    new = with_tests(a_test("same", 1, 5.1), a_test("noisy", 1.01), a_test("slow", 1, 600))
    assert [test["id"] for test in compare(base, new)["tests"]] == ["slow", "noisy", "same"]


@pytest.mark.parametrize(
    ("base", "new", "flags", "status"),
    [
        (report(), report("unit", device(peak_gib=22)), "--max-memory-growth 10%", 0),
        (report(), report("unit", device(peak_gib=23)), "--max-memory-growth 10%", 1),
        (report(), report("unit", device(peak_gib=23)), "--max-memory-growth 3GiB", 0),
        (report(), report("unit", device(peak_gib=23, coverage=0.2)), "--max-memory-growth 0", 1),
        (report(), report("unit", device(coverage=0.2)), "--max-memory-growth 10%", 3),
        (report(), report("unit", device(peak_gib=None)), "--max-memory-growth 10%", 3),
        (report(), report(state="killed"), "--max-time-growth 10%", 3),
        (report(), report(duration_s=None), "--max-time-growth 10%", 3),
        (report(), report(duration_s=4000), "--max-time-growth 5m", 1),
        (with_tests(a_test("a", 0)), with_tests(a_test("a", 1)), "--max-memory-growth 500%", 1),
        (with_tests(a_test("a", 0)), with_tests(a_test("a", 0.01)), "--max-memory-growth 5%", 0),
        (with_tests(a_test("a", 1)), with_tests(a_test("a", None)), "--max-memory-growth 5%", 3),
        (with_tests(a_test("a", 1, 0.05)), with_tests(a_test("a", None, 0.05)), "--max-memory-growth 5%", 0),
        (with_tests(a_test("a", 1)), with_tests(a_test("a", 9, basis="device")), "--max-memory-growth 5%", 3),
        (with_tests(a_test("a", 1, 0.1)), with_tests(a_test("a", 1, 0.3)), "--max-time-growth 50%", 0),
        (with_tests(a_test("a", 1)), with_tests(a_test("a", 1), a_test("a", 1)), "--max-time-growth 50%", 1),
    ],
)
def test_limits(compare, base, new, flags, status):
    assert (
        compare(base, new, *flags.split(), status=status)["result"]
        == {0: "yes", 1: "no", 3: "unknown"}[status]
    )


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        ([device(name="NVIDIA L4")], "hardware differs"),
        ([device(), device(uuid="GPU-1")], '2 x "NVIDIA H100"'),
        ([device(coverage=0.85)], "coverage differs: 100% in the base, 85%"),
        ([device(coverage=None)], "unknown in the new run"),
    ],
)
def test_warnings(compare, devices, words):
    [warning] = compare(report(), report("unit", *devices))["warnings"]
    assert words in warning


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_a_report_against_a_recording(program, form):
    def run(memory_gib, **fields):
        return Recording(**fields).phase(0, "<b>|fit").samples([50] * 9, memory_gib).test("::x", 1, 5).end()

    run(10).write(program.folder / "base")
    run(15, start_s=99, simulated=True).write(program.recording)
    program.run("report", program.folder / "base", "-o", "base.json")
    done = program.run(
        "compare", "base.json", program.recording, "--format", form, "--max-memory-growth", "1GiB", status=1
    )
    assert done.stdout.startswith("SIMULATED")
    assert done.stdout.count("+5.0 GiB (+50%)") == 3
    assert form == "text" or "<b>" not in done.stdout
    assert not any(line.lstrip().startswith("::") for line in done.stdout.splitlines())
    assert "the peak memory of the job grew from 10.0 GiB to 15.0 GiB" in done.stderr


def test_a_side_that_cannot_be_read_is_named(call, save):
    assert "nowhere.json: cannot read it" in call("compare", save(report()), "nowhere.json", status=3)[1]


def test_a_change_too_small_to_show_is_not_written_as_zero(program):
    for name, duration_s in (("base", 10), ("new", 9.99)):
        (program.cwd / name).write_text(json.dumps(report(duration_s=duration_s)))
    assert "about none" in program.run("compare", "base", "new", "--format", "markdown").stdout
