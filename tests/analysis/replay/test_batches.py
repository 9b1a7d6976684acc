"""The replay works on batches of records, and no result depends on where a batch ends."""

import pytest

from ci_gpu.analysis.build_report import report_of_totals
from ci_gpu.analysis.replay import summarizer
from ci_gpu.model.records import Devices
from ci_gpu.model.units import NS_PER_S
from tests.support.recordings import Recording, gpu, on


def replayed(records, monkeypatch, batch_size=256):
    monkeypatch.setattr(summarizer, "_RECORDS_PER_DISPATCH", batch_size)
    replay = summarizer.Summarizer()
    replay.add_run(records[0], iter(records[1:]))
    return report_of_totals(replay.finish())


def eventful_run():
    """Two GPUs rest for 100 s, with a change of phase and a gap. Then one leaves, and the other works."""
    run = Recording(devices=2).phase(0, "build").phase(40, "tests")
    run.samples([0] * 60, host=on("cc1plus", 4)).gap(10).samples([0] * 40, host={})
    del run.devices[1]
    run.add(Devices(run.ns(run.now_s), "nvidia", tuple(run.devices), "CUDA_VISIBLE_DEVICES"))
    run.samples([90, 80, 70] * 100, [1, 5, 1] * 100, host={})
    for number in range(100):
        run.test(f"test_{number}", 109.9 + 3 * number, 112.8 + 3 * number)
    return run.end()


@pytest.mark.parametrize("batch_size", [1, 256, 10_000])
def test_a_change_of_phase_or_devices_and_a_gap_take_effect_at_their_times(monkeypatch, batch_size):
    report = replayed(eventful_run().records, monkeypatch, batch_size)
    stretches = [(idle.duration_ns / NS_PER_S, idle.cause, idle.phase) for idle in report.idle_stretches]
    assert stretches == [(40, "cpu", "build"), (40, "waiting", "tests"), (20, "cpu", "tests")]
    assert [device.samples for device in report.devices] == [400, 100]
    assert [device.idle_ns / NS_PER_S for device in report.devices] == [100, 100]
    assert [test.utilization_mean for test in report.tests] == [80] * 100


def test_a_record_that_is_written_very_late_is_counted_in_its_place(monkeypatch):
    records = Recording().samples([50] * 200).end().records
    records.insert(150, records.pop(20))
    [device] = replayed(records, monkeypatch).devices
    assert (device.samples, device.busy_ns) == (200, 200 * NS_PER_S)


def test_a_device_whose_listing_was_lost_does_not_count_before_its_first_reading(monkeypatch):
    run = Recording().samples([0] * 30, host={})
    run.devices.append(gpu(1))
    report = replayed(run.samples([90] * 10, host={}).end().records, monkeypatch)
    assert report.idle_causes_ns["waiting"] == 30 * NS_PER_S
    assert [device.samples for device in report.devices] == [40, 10]
