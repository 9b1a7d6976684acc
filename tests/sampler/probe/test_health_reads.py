"""The probe sends a device's health only when it has changed."""

from types import SimpleNamespace

from ci_gpu.model.devices import Health
from ci_gpu.sampler.probe.health_reads import HealthReads
from tests.support.sources import make_host


def test_a_state_that_comes_back_is_sent_again_and_a_repeat_is_not(tmp_path):
    events = [Health("GPU-0", alarm=alarm) for alarm in ("", "", "critical", "critical", "", "critical")]
    source = SimpleNamespace(
        host=make_host({}, tmp_path), read_events=lambda _devices: events, health_interval_s=10
    )
    sent = []
    list(HealthReads(source, None, sent.append).read_events())
    assert [health.alarm for health in sent] == ["", "critical", "", "critical"]
