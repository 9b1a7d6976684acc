import gc
import math
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_gpu.analysis.build_report import report_of_totals
from ci_gpu.analysis.devices.incidents import MAX_FAULTS_PER_KIND
from ci_gpu.analysis.devices.timeline import MAX_POINTS
from ci_gpu.analysis.replay.summarizer import Summarizer, settling_ns
from ci_gpu.model.job import Job
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Devices, Gap, Mark, RunStart, Sample
from ci_gpu.model.units import GIB, NS_PER_S
from tests.support.recordings import Recording, gpu, summarize


def total(*runs):
    return summarize(record for run in runs for record in run.records)


def times_s(summary, place=0):
    device = summary.devices[place]
    return tuple(ns / NS_PER_S for ns in (device.busy_ns, device.idle_ns, device.unknown_ns))


def test_a_gap_is_unknown_and_in_no_mean():
    summary = total(Recording().samples([0, 50], [2, 4]).gap(3).samples([100], 6).end())
    (device,) = summary.devices
    assert times_s(summary) == (2, 1, 3)
    assert device.utilization == (0, 50, 100)
    assert device.memory_used_bytes == (2 * GIB, 4 * GIB, 6 * GIB)
    assert (device.samples, device.coverage) == (3, 0.5)
    assert [(gap.end_ns - gap.start_ns, gap.reason) for gap in summary.gaps] == [(3 * NS_PER_S, "timeout")]


def test_a_figure_that_was_not_read_is_unknown_and_the_others_stand():
    summary = total(Recording().samples([None] * 4, 3).end())
    (device,) = summary.devices
    assert times_s(summary) == (0, 0, 4)
    assert (device.utilization, device.gauges["power_w"], device.energy_j, device.throttled_ns) == (None,) * 4
    assert (device.memory_known_ns, device.coverage) == (4 * NS_PER_S, 1)
    assert summary.utilization_mean is None


def test_a_figure_that_is_not_a_number_is_unknown():
    summary = total(Recording().samples([math.nan, 40], power_w=[math.inf, 90]).end())
    assert times_s(summary) == (1, 0, 1)
    assert (summary.devices[0].gauges["power_w"], summary.utilization_mean) == ((90, 90, 90), 40)


def test_a_sample_counts_for_one_interval_at_most_and_not_past_a_gap_or_the_end():
    run = Recording().samples([10])
    run.now_s = 5
    run.samples([0]).add(Gap(run.ns(5.25), NS_PER_S, "paused"))
    run.now_s = 7
    assert times_s(total(run.samples([10]).end(7.5))) == (1.5, 0.25, 5.75)


def test_a_tick_that_fell_due_just_before_the_end_was_not_missed():
    assert total(Recording().samples([1, 1]).end(2.1)).devices[0].coverage == 1
    assert total(Recording().samples([1, 1]).end(4.1)).devices[0].coverage == 0.5


def test_a_slow_start_counts_against_coverage_but_not_in_the_time_since_the_first_sample():
    run = Recording([]).gap(6, "starting")
    run.devices = [gpu()]
    run.add(Devices(run.ns(6), "nvidia", (gpu(),))).samples([1, 1]).end()
    (device,) = total(run).devices
    assert (device.coverage, device.since_first_sample_ns) == (0.25, 2 * NS_PER_S)


def test_one_vendors_gap_costs_another_nothing():
    run = Recording([gpu(), gpu(1, vendor="amd")])
    for second in range(4):
        run.add(Sample(run.ns(second), (Reading("GPU-0", 5),)))
    run.add(Sample(run.ns(0.5), (Reading("GPU-1", 0),)), Gap(run.ns(1.5), 2 * NS_PER_S, "crash", ("GPU-1",)))
    summary = total(run.end(4))
    assert (times_s(summary, 0), times_s(summary, 1)) == ((4, 0, 0), (0, 1, 3))


def test_a_killed_run_ends_at_its_last_record():
    summary = total(Recording().samples([5, 5, 5]))
    assert (summary.duration_ns, summary.exit_status, summary.devices[0].samples) == (2 * NS_PER_S, None, 3)


def test_a_peak_between_ticks_is_the_peak_but_no_sample():
    (device,) = total(Recording().samples([1, 1], 2).reads(1.5, 9).end()).devices
    assert (device.memory_peak_bytes, device.memory_used_bytes.max, device.samples) == (9 * GIB, 2 * GIB, 2)
    assert device.timeline[-1].memory_peak_bytes == 9 * GIB


@pytest.mark.parametrize(("counter_j", "energy_j"), [([10, 20, None, 70], 60), ([10, 20, 5, 70], None)])
def test_energy_is_the_counters_rise_unless_it_was_reset(counter_j, energy_j):
    assert total(Recording().samples([1] * 4, energy_j=counter_j).end()).energy_j == energy_j


def test_parts_of_one_board_are_not_summed():
    parts = [gpu(0, memory_pool="a"), gpu(1, memory_pool="a"), gpu(2)]
    summary = total(Recording(parts).samples([1, 1], 4, energy_j=[0, 100]).end())
    assert (summary.energy_j, summary.memory_peak_bytes) == (200, 4 * GIB)


def test_throttled_time_is_by_reason_and_leaves_out_idle_time():
    reasons = [("power",), ("power",), ("power", "thermal"), ()]
    (device,) = total(Recording().samples([0, 9, 9, 9], throttle_reasons=reasons).end()).devices
    assert device.throttled_ns == 2 * NS_PER_S
    assert device.throttled_ns_by_reason == {"power": 2 * NS_PER_S, "thermal": NS_PER_S}


def test_an_idle_stretch_ends_at_a_gap_and_at_a_burst():
    run = Recording().samples([0] * 3).gap(1).samples([0] * 7, utilization_peak=[0, 0, 80, 0, 0, 0, 0]).end()
    assert total(run).devices[0].longest_idle == (7 * NS_PER_S, 11 * NS_PER_S)


def test_a_phase_goes_on_after_the_one_that_interrupted_it():
    run = Recording().samples([10, 20, 30, 40], [1, 8, 2, 3]).phase(0.1, "a").phase(0.5, "b")
    summary = total(run.mark(1.5, "phase_end", "b").phase(3.2, "c").end())
    assert [(p.name, p.utilization_mean, p.memory_peak_bytes) for p in summary.phases] == [
        ("a", None, None),
        ("b", 20, 8 * GIB),
        ("a", 35, 3 * GIB),
        ("c", None, None),
    ]


def test_time_between_runs_is_left_out():
    first = Recording().samples([0, 0], energy_j=[0, 10]).end()
    summary = total(first, Recording(start_s=1000).samples([50], energy_j=900).end(exit_status=3))
    assert times_s(summary) == (1, 2, 0)
    assert (summary.energy_j, summary.exit_status, summary.devices[0].coverage) == (10, 3, 1)


def test_overlapping_runs_count_a_device_once():
    summary = total(Recording().samples([9] * 4).end(), Recording(start_s=2).samples([9] * 4).end())
    assert times_s(summary) == (6, 0, 0)


def test_the_same_uuid_on_two_hosts_is_two_devices():
    other = Recording(job=Job("node-2")).samples([0, 0]).gap(1).fault(1).test("t", 0.5, 1.5).end()
    summary = total(Recording().samples([9] * 3).end(), other)
    assert (times_s(summary, 0), times_s(summary, 1)) == ((3, 0, 0), (0, 2, 1))
    about = (*summary.gaps[0].uuids, summary.faults[0].uuid, summary.tests[0].uuid)
    assert about == ("GPU-0@node-2",) * 3


def test_samples_count_without_the_records_that_describe_them():
    records = Recording().samples([5, 5]).end().records
    summary = summarize(record for record in records if not isinstance(record, RunStart | Devices))
    assert (summary.devices[0].uuid, times_s(summary)) == ("GPU-0", (2, 0, 0))


def test_a_storm_of_faults_is_cut_and_hides_no_other_sort():
    run = Recording().samples([1])
    for _ in range(MAX_FAULTS_PER_KIND + 5):
        run.fault(0.1, "application")
    summary = total(run.fault(0.2, "hardware").end())
    assert (summary.faults[-1].blame, summary.faults_left_out) == ("hardware", 5)


def test_a_downsampled_timeline_keeps_the_peak_and_the_unknown_time():
    memory = [70 if tick == 1234 else 1 for tick in range(3000)]
    (device,) = total(Recording().samples([50] * 3000, memory).gap(2).samples([50] * 2000).end()).devices
    assert MAX_POINTS / 4 < len(device.timeline) <= MAX_POINTS
    assert max(point.memory_peak_bytes for point in device.timeline) == 70 * GIB
    assert sum(point.utilization_known_ns for point in device.timeline) == 5000 * NS_PER_S


def test_memory_does_not_grow_with_samples():
    run, summarizer, held_bytes = Recording(), Summarizer(timelines=False, tests=False), []
    for record in run.records:
        summarizer.add(record)
    tracemalloc.start()
    period = 1024  # a multiple of the summarizer's batch sizes, so that its buffers are equally full
    for second in range(3 * period):  # its bounded lists fill up in the first two periods
        summarizer.add(Sample(run.ns(second), (Reading("GPU-0", second % 100, second, GIB),)))
        summarizer.add(Mark(run.ns(second), "test_start", f"test_{second}", "1:1"))
        if (second + 1) % period == 0:
            gc.collect()
            held_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held_bytes[2] - held_bytes[1] < 20 * period  # 20 bytes a sample


def test_settling_an_early_time_again_and_again_holds_no_record_back():
    """An exporter does that whenever it retries a batch."""
    run = Recording().samples([50] * 500)
    summarizer = Summarizer()
    for record in run.records:
        summarizer.add(record)
        summarizer.settle(run.ns(-10))
    assert summarizer.tally.devices.utilization.samples > 400


def test_the_live_parts_import_nothing_heavy():
    code = "import sys, ci_gpu.analysis.replay.summarizer, ci_gpu.sidecar.hangs.monitor; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"dataclasses", "logging", "subprocess", "hashlib", "rich"} & set(modules.split())


@settings(max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["gap", "test", "phase", None, 0, 70]), max_size=150), st.randoms())
def test_totals_are_the_same_whenever_they_are_settled_and_however_late_the_marks_come(steps, chance):
    run = Recording()
    for number, step in enumerate(steps):
        if step == "gap":
            run.gap(1)
        elif step == "test":
            start_s = run.now_s + 0.1 + number / 1000  # no two at once, or their workers could swap numbers
            run.test(f"t{number}", start_s, start_s + 1.1, pid=number)
        elif step == "phase":
            run.phase(run.now_s + (number + 1) / 1000, f"p{number}")
        else:
            run.samples([step], number % 7)
    *records, end = run.end(run.now_s + 2).records
    delays = {r: chance.randrange(5 * NS_PER_S) for r in records if isinstance(r, Mark)}
    whole = total(run)
    summarizer = Summarizer()
    for record in sorted(records, key=lambda r: r.time_ns + (delays[r] if isinstance(r, Mark) else 0)):
        summarizer.add(record)
        if chance.random() < 0.1:
            settled_ns = record.time_ns - settling_ns(NS_PER_S)
            summarizer.settle(settled_ns)
            tally = summarizer.tally
            due = {each for each in (*whole.phases, *whole.tests) if run.ns(0) + each.end_ns <= settled_ns}
            assert due <= {*tally.phases, *tally.tests.reports}
    summarizer.add(end)
    summary = report_of_totals(summarizer.finish())
    assert times_s(summary) == (steps.count(70), steps.count(0), steps.count(None) + steps.count("gap") + 2)
    assert summary._replace(tests=set(summary.tests)) == whole._replace(tests=set(whole.tests))
