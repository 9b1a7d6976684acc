"""Figures that are put together from several stretches of readings, or from several runs."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.records import Devices
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import JOB, Recording, gpu, holder, summarize


@pytest.fixture
def load(tmp_path):
    def load(*runs, **settings):
        return build_report([run.write(tmp_path) for run in runs][-1], Settings(**settings))

    return load


def test_totals_keep_what_came_before_a_gap(load):
    run = Recording().samples([90, 10], 4).gap(1).samples([10] * 3, 4).end()
    (device,) = load(run).devices
    assert (device.utilization_peak, device.memory_known_ns, device.ticks) == (90, 5 * NS_PER_S, 6)


def test_owners_are_known_only_while_a_list_shows_them(load):
    run = Recording().samples([50] * 600, [4] * 500 + [0] * 100)
    run.holders(10, holder(100, 4)).holders(300, holder(100, 4, owner="unknown")).holders(400)
    (device,) = load(run.end()).devices
    assert device.owners_known_ns == (290 + 100) * NS_PER_S


def test_times_add_up_over_runs_also_those_without_a_sample(load):
    sampled = [Recording(start_s=start_s).samples([50] * 10).end() for start_s in (0, 100)]
    (device,) = load(*sampled, Recording(start_s=200).gap(11).end()).devices
    assert (device.since_first_sample_ns, device.expected_ns) == (20 * NS_PER_S, 30 * NS_PER_S)


def test_runs_are_taken_in_the_order_of_their_starts(load):
    later = Recording(start_s=100, run_id="a" * 32).samples([50] * 2).end()
    report = load(later, Recording(run_id="b" * 32).samples([50] * 3).end())
    assert [(run.run_id, run.start_ns) for run in report.runs] == [("b" * 32, 0), ("a" * 32, 3 * NS_PER_S)]


def test_one_simulated_run_makes_the_report_simulated(load):
    assert load(
        Recording(simulated=True).samples([5]).end(), Recording(start_s=9).samples([5]).end()
    ).simulated


def test_the_longest_stall_of_all_runs_is_reported(load):
    runs = [Recording(start_s=100 * n).samples([0] * ticks, 9) for n, ticks in enumerate((12, 31, 15))]
    runs = [run.end(exit_status=143) for run in runs]
    assert load(*runs, stall_after_s=10).stall[:2] == (12 * NS_PER_S, 42 * NS_PER_S)


def test_the_fullest_start_of_all_runs_is_reported(load):
    runs = [
        Recording(start_s=9 * n).samples([0] * 2, gib).began(0.5).end() for n, gib in enumerate((2, 7, 3))
    ]
    assert load(*runs).devices[0].before_job.used_bytes == 7 * GIB


def test_the_same_number_on_two_hosts_is_told_apart_by_the_host(load):
    other = Recording([gpu(uuid="GPU-x")], start_s=9, job=JOB._replace(host="node-2"))
    report = load(Recording().samples([50] * 2).end(), other.samples([50] * 2).fault(1).end())
    assert report.findings[0].message.startswith("GPU 0 on node-2 had a hardware fault")


@pytest.mark.parametrize(
    ("counter_j", "energy_j"),
    [([100, 100, 130, 130, 150, 150], 50), ([None] * 8 + [100, 110] + [None] * 8, None)],
)
def test_an_energy_counter_may_stand_still_but_must_be_followed(load, counter_j, energy_j):
    assert load(Recording().samples([50] * len(counter_j), energy_j=counter_j).end()).energy_j == energy_j


@pytest.mark.parametrize(
    ("counter_j", "load_percent", "power_w", "energy_j"),
    [
        ([700] * 10, 90, 200, None),
        ([700] * 2, 90, 200, None),
        ([700] * 10, 0, 40, None),
        ([700] * 10, 90, None, None),
        ([700, 900, 1100, *[1300] * 7], 90, 200, None),  # it stops on the way
        ([700, *[900] * 7, 1100, 1300], 90, 200, None),  # and goes on from where it was
        ([700, 900, *[None] * 6, 1100, 1300], 90, 200, None),  # the same, as the sampler records it
        ([700, 700, 700, 1300, 1300, 1300, 1900, 1900, 1900, 2500], 90, 200, 1800),  # it only steps seldom
        ([700] * 10, 0, None, 0),
        (list(range(700, 120_700, 200)), 90, 200, 119_800),
    ],
)
def test_an_energy_counter_that_stands_still_under_load_says_nothing(
    load, counter_j, load_percent, power_w, energy_j
):
    report = load(
        Recording().samples([load_percent] * len(counter_j), energy_j=counter_j, power_w=power_w).end()
    )
    assert (report.energy_j, report.devices[0].energy_j) == (energy_j, energy_j)


def test_a_neighbour_keeps_the_most_that_it_ever_held(load):
    run = Recording().samples([50] * 4, 20).end()
    run.holders(0, holder(7, 9, owner="foreign")).holders(2, holder(7, 2, owner="foreign"))
    assert [process.memory_bytes for process in load(run).devices[0].foreign_processes] == [9 * GIB]


def test_a_device_that_is_listed_again_gains_its_late_inventory(load):
    run = Recording([gpu(inventory={"driver_version": "580"})]).samples([50] * 4, 1).end()
    run.add(Devices(run.ns(1.5), "nvidia", (gpu(inventory={"cores": 8}),), "CUDA_VISIBLE_DEVICES"))
    (device,) = load(run).devices
    assert (device.inventory, device.busy_ns) == ({"driver_version": "580", "cores": 8}, 4 * NS_PER_S)


def test_a_downsampled_timeline_keeps_the_mean_utilization():
    utilizations = [tick * 37 % 90 for tick in range(3000)]
    points = summarize(Recording().samples(utilizations).end().records).devices[0].timeline
    assert len(points) < 1500
    for point in points:
        inside = utilizations[point.start_ns // NS_PER_S : point.end_ns // NS_PER_S]
        assert point.utilization_mean == pytest.approx(sum(inside) / len(inside))


@pytest.mark.parametrize("tick", [100, 256])  # readings are added up 256 at a time
def test_a_peak_between_ticks_is_drawn_at_the_tick_before_it_and_nowhere_else(tick):
    peaks = [9 * GIB if each == tick else None for each in range(300)]
    run = Recording().samples([50] * 300, 1, memory_peak_bytes=peaks).end()
    points = summarize(run.records).devices[0].timeline
    assert [(point.start_ns // NS_PER_S, point.memory_peak_bytes) for point in points] == [
        (each, 9 * GIB if each == tick - 1 else GIB) for each in range(300)
    ]


@pytest.mark.parametrize("pair", [[None, 40], [40, None]])
def test_a_downsampled_timeline_keeps_a_reading_beside_an_unknown_one(pair):
    points = summarize(Recording().samples(pair * 1500).end().records).devices[0].timeline
    assert {point.utilization_mean for point in points if point.utilization_known_ns} == {40}


def test_the_peaks_time_is_when_it_was_first_reached(load):
    (device,) = load(Recording().samples([50] * 5, [1, 9, 1, 9, 1]).end()).devices
    assert device.memory_peak_time_ns == NS_PER_S
