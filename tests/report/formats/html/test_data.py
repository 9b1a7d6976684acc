"""What the page is given to draw."""

import json
import random
import zlib
from base64 import b64decode
from itertools import accumulate

import pytest

from ci_gpu.model.records import Counters
from ci_gpu.model.units import GIB, format_size
from ci_gpu.report.formats.html import chart_data, packed_tests
from ci_gpu.report.formats.html.steps import size_code
from tests.support.recordings import Recording, gib, holder, on, summarize


def unpacked(*runs):
    packed = chart_data.packed_data(summarize((r for run in runs for r in run.records), series=True))
    assert sum(map(len, packed.values())) <= chart_data.ROOM_BYTES
    return {name: json.loads(zlib.decompress(b64decode(text))) for name, text in packed.items()}


def spans_s(steps):
    times_s = [
        ms / 1000
        for ms in accumulate(each for pair in zip(steps["wait"], steps["span"], strict=True) for each in pair)
    ]
    return list(zip(times_s[::2], times_s[1::2], strict=True))


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(chart_data, "ROOM_BYTES", 10_000)


def noise(count):
    return random.Random(1).choices(range(1, 60), k=count)


def test_downsampling_keeps_a_peak_and_never_joins_the_sides_of_a_gap_or_of_an_unknown(little_room):
    run = (
        Recording()
        .samples(noise(4001), 1)
        .gap(1)
        .samples([100], 70)
        .samples([*noise(2000), None, *noise(2000)], 1)
    )
    steps = unpacked(run.end())["steps"][0]
    spans = spans_s(steps)
    assert 1000 < len(spans) < 3000
    assert (max(steps["memory"]), max(steps["highest"])) == (size_code(70 * GIB), 100)
    assert sum(end - start for start, end in spans) == 8003
    assert not any(start < 4001.5 < end for start, end in spans)
    assert [span for span, mean in zip(spans, steps["utilization"], strict=True) if mean < 0] == [
        (6003, 6004)
    ]


def test_where_edges_are_too_many_to_keep_a_step_says_that_it_is_partly_unknown(little_room):
    steps = unpacked(Recording().samples([each for value in noise(15_000) for each in (value, None)]).end())[
        "steps"
    ][0]
    assert (set(steps["partial"]) >= {1}, min(steps["utilization"]) > 0) == (True, True)


def test_a_late_tick_leaves_no_hole_but_a_missing_one_does():
    run = Recording().samples([1])
    run.now_s = 1.1
    run.samples([1])
    run.now_s = 3
    assert spans_s(unpacked(run.samples([1]).end())["steps"][0]) == [(0, 1.1), (1.1, 2.1), (3, 4)]


def test_a_peak_between_two_samples_is_drawn_over_that_interval():
    run = Recording().samples([1] * 3, 2, memory_peak_bytes=[None, 9 * GIB, None]).end()
    assert unpacked(run)["steps"][0]["memory"] == [size_code(size * GIB) for size in (9, 2, 2)]


def memory_gib(run):
    return [(code - 1024) / 10 for code in unpacked(run)["steps"][0]["memory"]]


def test_a_peak_that_lasts_until_the_next_tick_is_drawn_from_when_it_was_read():
    run = Recording().samples([1] * 5, [60, 5.5, 5.5, 55.5, 5.5]).reads(2.4, 55.5).test("t", 1.5, 4.5).end()
    assert (unpacked(run)["tests"]["peakAfter"], memory_gib(run)) == ([900], [60, 5.5, 55.5, 55.5, 5.5])


@pytest.mark.parametrize(("outcome", "drawn_gib"), [("passed", 30), ("failed", 5.5)])
def test_a_peak_that_only_the_counters_saw_is_drawn_unless_it_may_have_been_refused(outcome, drawn_gib):
    run = Recording().samples([1] * 5, 5.5)
    run.test("largest", 1.2, 1.3, counters=(allocator(0, own_gib=55.5),))
    run.test("other", 3.2, 3.3, outcome, counters=(allocator(0, own_gib=30),)).end()
    assert memory_gib(run) == [5.5, 55.5, 5.5, drawn_gib, 5.5]


def allocator(device, own_gib=0, fixture_gib=0):
    """A test's counters on a device, where it may also ask for a fixture."""
    peak_bytes = gib(own_gib + fixture_gib)
    return Counters(
        "torch",
        f"GPU-{device}",
        start_bytes=gib(fixture_gib),
        end_bytes=gib(fixture_gib),
        least_peak_bytes=peak_bytes,
        most_peak_bytes=peak_bytes,
        alone_peak_bytes=peak_bytes,
        is_used=True,
        own_bytes=gib(own_gib),
        kept_bytes=0,
    )


@pytest.mark.parametrize(
    ("own_gib", "has_counters", "devices"),
    [
        ({2: 4}, True, [2]),
        ({2: 4}, False, [2]),
        ({0: 0.001, 2: 4}, True, [2]),
        ({1: 3, 2: 4}, True, [2, 1]),
        ({1: 3, 2: 4}, False, [2, 1]),
        ({}, True, [0, 1, 2]),
    ],
)
def test_a_tests_devices_are_those_where_it_allocated_and_not_its_fixtures(own_gib, has_counters, devices):
    fixtures_gib = {0: 30, 1: 2, 2: 1}
    during_gib = {device: size + own_gib.get(device, 0) for device, size in fixtures_gib.items()}
    run = Recording(3)
    for sizes_gib in (fixtures_gib, fixtures_gib, during_gib, during_gib, fixtures_gib, fixtures_gib):
        for device, size_gib in sizes_gib.items():
            run.holders(run.now_s, holder(100, size_gib), device=device)
        run.samples([50], sizes_gib)
    counters = tuple(allocator(device, own_gib.get(device, 0), size) for device, size in fixtures_gib.items())
    run.test("t", 1.5, 4.5, "failed", counters=counters if has_counters else ())
    assert unpacked(run.end())["tests"]["devices"] == [devices]


def test_every_idle_pause_is_given_to_the_charts():
    run = Recording().samples([0, 0, 50] * 400, host=on("cicc", 8)).end()
    assert sorted(period["start"] for period in unpacked(run)["idle"]) == list(range(0, 1_200_000, 3000))


@pytest.mark.parametrize(("host", "causes"), [(None, []), ({"cpu_cores": 0.15}, ["no clear cause"])])
def test_measured_idle_time_is_not_called_unknown(host, causes):
    [period] = unpacked(Recording().samples([0] * 9, host=host).end())["idle"]
    assert [part["cause"] for part in period["parts"]] == causes


def test_time_between_runs_is_left_out():
    runs = [Recording(start_s=start_s).samples([1, 1]).end() for start_s in (0, 500)]
    assert spans_s(unpacked(*runs)["steps"][0]) == [(0, 1), (1, 2), (2, 3), (3, 4)]


@pytest.mark.parametrize("size_bytes", [GIB, GIB * 81 // 4, GIB * 81 // 4 + 1, GIB * 83 // 4])
def test_a_size_is_packed_to_the_digit_that_is_shown(size_bytes):
    assert f"{(size_code(size_bytes) - 1024) / 10} GiB" == format_size(size_bytes)


def test_ids_are_shortened_only_when_they_would_not_fit(request):
    ids = [f"test_a[{random.Random(number).randbytes(500).hex()}]" for number in range(50)]
    run = Recording().samples([1] * 50)
    for number, name in enumerate(ids):
        run.test(name, number, number + 0.5)
    assert unpacked(run)["tests"]["id"] == ids
    request.getfixturevalue("little_room")
    assert [(len(name), name[-20:]) for name in unpacked(run)["tests"]["id"]] == [
        (160, name[-20:]) for name in ids
    ]


def test_the_command_writes_it_by_the_files_ending(program):
    Recording().samples([50]).end().write(program.recording)
    program.run("report", "--output", "gpu.html")
    assert (program.cwd / "gpu.html").read_text().startswith("<!doctype html>")


def test_tests_are_packed_alike_in_any_number_of_batches(monkeypatch):
    run = Recording().samples([50] * 6, 2)
    for second in range(5):
        run.test(f"t{second}", second, second + 1)
    in_one_batch = unpacked(run.end())["tests"]
    assert in_one_batch["id"] == ["t0", "t1", "t2", "t3", "t4"]
    monkeypatch.setattr(packed_tests, "_TESTS_PER_BATCH", 2)
    assert unpacked(run)["tests"] == in_one_batch


def test_a_device_with_a_gap_of_its_own_does_not_share_the_others_times():
    run = Recording(devices=3).samples([50] * 2)
    all_devices = run.devices
    run.devices = [all_devices[0], all_devices[2]]
    run.samples([50] * 2)
    run.devices = all_devices
    run.samples([50] * 2).end()
    steps = unpacked(run)["steps"]
    assert [device["wait"] for device in steps[:3]] == [[0] * 6, [0, 0, 2000, 0], [0] * 6]
