from ci_gpu.model.records import Gap
from ci_gpu.sampler.probe.schedule import TickSchedule
from ci_gpu.sampler.supervisor.gaps import GapTracker

MS = 1_000_000


def gaps_from(first_tick_ms):
    recorded = []
    gaps = GapTracker(0, 1000 * MS, recorded.append)
    gaps.add_tick(first_tick_ms * MS, "starting", {})
    return gaps, recorded


def test_ticks_do_not_drift_however_late_each_wake_up_is():
    schedule = TickSchedule(100 * MS, 1000 * MS, 0)
    for number in range(1000):
        assert not schedule.skip_late_ticks(schedule.next_tick_ns + 40 * MS)
        assert schedule.take_tick() == (100 + 1000 * number) * MS


def test_late_ticks_are_skipped_and_not_made_up():
    assert TickSchedule(1000 * MS, 1000 * MS, 3600 * MS).take_tick() == 4000 * MS
    gaps, recorded = gaps_from(0)
    gaps.add_tick(4000 * MS, "suspended", {})
    assert recorded == [Gap(1000 * MS, 3000 * MS, "suspended")]


def test_only_a_slow_start_is_a_gap():
    assert gaps_from(900)[1] == []
    assert gaps_from(1700)[1] == [Gap(0, 1700 * MS, "starting")]


def test_a_devices_gap_is_recorded_once_its_time_is_over():
    gaps, recorded = gaps_from(0)
    gaps.add_tick(1000 * MS, "suspended", {"slow_driver": ["GPU-a"]})
    assert recorded == []
    gaps.add_tick(2000 * MS, "suspended", {"timeout": ["GPU-b"]})
    gaps.end_partial_gaps(2300 * MS)
    assert recorded == [
        Gap(1000 * MS, 1000 * MS, "slow_driver", ("GPU-a",)),
        Gap(2000 * MS, 300 * MS, "timeout", ("GPU-b",)),
    ]
