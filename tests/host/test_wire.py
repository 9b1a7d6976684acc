"""The host's metrics and the devices' counters, as they are sent."""

import pytest

from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import HostScopes
from ci_gpu.model.units import GIB, NS_PER_S
from tests.export.rig import Rig, at
from tests.support.recordings import QUIET_HOST, on


def record(directory, receiver, is_lower_bound=False, **settings):
    rig = Rig(directory, devices=1, endpoint=receiver.url, **settings)
    rig.add(HostScopes(at(0), {"cpu": "cgroup_v2"}))
    rig.mark("phase", "build", 0)
    for second in range(4):
        rig.sample(utilization=0, sm_activity=0.2, link_bytes_per_s=GIB)
        figures = QUIET_HOST | on("cicc", 7 + second % 2) | {"disk_read_bytes_per_s": None}
        rig.add(HostSample(at(second + 1), NS_PER_S, **figures, memory_is_lower_bound=is_lower_bound))
    rig.finish()


def test_events_and_totals(tmp_path, receiver):
    record(tmp_path, receiver)
    events = receiver.events("ci.gpu.host")
    assert [(e.time_ns, e.attributes["host.cpu.usage_millicores"]) for e in events] == [
        (at(second), 7000 + second % 2 * 1000) for second in range(4)
    ]
    assert events[0].attributes["host.process.name"] == "cicc"
    assert "host.disk.read_bytes_per_s" not in events[0].attributes
    sample = receiver.events()[0].attributes
    assert (sample["gpu.sm.activity"], sample["gpu.link.bytes_per_s"], "gpu.dram.activity" in sample) == (
        1,
        GIB,
        False,
    )
    [job], [phase] = (receiver.spans(name) for name in ("ci.gpu.job", "ci.gpu.phase"))
    assert (job.attributes["gpu.idle.cpu_ms"], job.attributes["host.cpu.scope"]) == (4000, "cgroup_v2")
    assert job.attributes["host.cpu.mean_millicores"] == phase.attributes["host.cpu.mean_millicores"] == 7500


def test_an_export_interval_thins_them(tmp_path, receiver):
    record(tmp_path, receiver, export_interval_s=2)
    keys = ("host.cpu.usage_millicores", "host.sample.duration_ms")
    assert [[e.attributes[key] for key in keys] for e in receiver.events("ci.gpu.host")] == [[7500, 2000]] * 2


def test_they_are_metrics_too(tmp_path, receiver):
    record(tmp_path, receiver, metrics=True)
    assert [point.value for point in receiver.points("ci.gpu.host.cpu.usage")] == pytest.approx([7, 8, 7, 8])


@pytest.mark.parametrize("is_lower_bound", [True, False])
def test_ram_that_is_a_lower_bound_says_so_everywhere(tmp_path, receiver, is_lower_bound):
    record(tmp_path, receiver, is_lower_bound, metrics=True, export_interval_s=2)
    spans = receiver.spans("ci.gpu.job") + receiver.spans("ci.gpu.phase")
    sent = [*spans, *receiver.events("ci.gpu.host"), *receiver.points("ci.gpu.host.memory.usage")]
    assert [each.attributes.get("host.memory.is_lower_bound", False) for each in sent] == [is_lower_bound] * 6
