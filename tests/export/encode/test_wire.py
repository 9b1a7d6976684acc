"""What arrives, given what was recorded."""

import math
from collections import Counter

import pytest

from ci_gpu.model.devices import Device
from ci_gpu.model.job import Delivery, Job, TraceParent
from ci_gpu.model.records import Devices, Fault
from ci_gpu.model.units import GIB, KIB, MIB
from tests.export.rig import RUN_ID, at, sampled_seconds, seconds, uuid
from tests.support.waiting import wait_for

PARENT = TraceParent("a" * 32, "b" * 16, "TRACEPARENT", trace_state="vendor=1")


def test_every_sample_arrives_in_batches_under_the_parent(either_receiver, rig_for):
    job = Job("node-1", resource={"cicd.pipeline.name": "ci"}, span_attributes={"buildkite.build.number": 7})
    environ = {"OTEL_RESOURCE_ATTRIBUTES": "team=ml%20infra", "OTEL_SERVICE_NAME": "gpu"}
    rig = rig_for(either_receiver, environ, devices=8, parent=PARENT, job=job)
    rig.sample(70)
    rig.finish()

    batches = either_receiver.spans("ci.gpu.samples")
    assert [len(span.events) for span in batches] == [240, 240, 80]
    assert [(seconds(s.start_ns), seconds(s.end_ns)) for s in batches] == [(0, 29), (30, 59), (60, 69)]
    assert batches[0].attributes == {
        "buildkite.build.number": 7,
        "ci.span.kind": "gpu-samples",
        "gpu.scope": "container-visible-devices",
        "gpu.sample.interval_ms": 1000,
        "gpu.utilization.mean": 50,
        "gpu.memory.peak": GIB,
    }
    assert batches[0].events[1].attributes == {
        "gpu.uuid": uuid(1),
        "gpu.index": 1,
        "gpu.name": "NVIDIA H100",
        "gpu.utilization": 50,
        "gpu.memory.used": GIB,
        "gpu.memory.total": 80 * GIB,
        "gpu.temperature_c": 55,
        "gpu.power_mw": 300500,
    }
    spans = either_receiver.spans()
    assert len({span.span_id for span in spans}) == 4
    resource = {
        "service.name": "gpu",
        "team": "ml infra",
        "cicd.pipeline.name": "ci",
        "ci.gpu.run.id": RUN_ID,
    }
    for span in spans:
        assert (span.trace_id, span.parent_span_id, span.trace_state) == ("a" * 32, "b" * 16, "vendor=1")
        assert span.resource.items() >= resource.items()
        assert span.attributes["buildkite.build.number"] == 7
        assert not any(
            isinstance(v, float) for part in (span, *span.events) for v in part.attributes.values()
        )
    assert (rig.on_disk(), rig.warnings) == (Delivery(sent=3), [])


@pytest.mark.parametrize("parent", [None, PARENT._replace(link_only=True)])
def test_the_job_span_is_the_root_of_a_trace_of_its_own(receiver, rig_for, parent):
    rig = rig_for(receiver, parent=parent)
    rig.sample(2)
    rig.finish()
    samples, job = receiver.spans()
    assert (job.name, job.parent_span_id) == ("ci.gpu.job", "")
    assert job.links == ([("a" * 32, "b" * 16)] if parent else [])
    assert (samples.trace_id, samples.parent_span_id) == (job.trace_id, job.span_id)
    assert job.trace_id != "a" * 32


def test_unknown_is_absent_zero_stays_and_nothing_rounds_to_idle(receiver, rig_for):
    rig = rig_for(receiver, devices=1)
    for utilization in (None, 0.0, 0.2, 99.6, math.nan):
        rig.sample(utilization=utilization, memory_used_bytes=None, power_w=math.inf, status="error")
    rig.finish()
    events = [event.attributes for event in receiver.events()]
    assert [event.get("gpu.utilization") for event in events] == [None, 0, 1, 100, None]
    assert all(
        e["gpu.status"] == "error" and not {"gpu.memory.used", "gpu.power_mw"} & set(e) for e in events
    )
    assert not any("gpu.memory.peak" in span.attributes for span in receiver.spans())


def test_gaps_are_joined_reported_in_each_batch_and_name_a_device_only_if_need_be(receiver, rig_for):
    rig = rig_for(receiver, devices=3, batch_interval_s=10)
    rig.sample(7)
    rig.gap(5, uuids=rig.uuids)
    rig.sample()
    rig.gap(2, "crash", rig.uuids[1:])
    rig.finish()
    names = ("gpu.gap.duration_ms", "gpu.gap.reason", "gpu.uuid")
    assert [(seconds(e.time_ns), *map(e.attributes.get, names)) for e in receiver.events("ci.gpu.gap")] == [
        (7, 3000, "timeout", None),
        (10, 2000, "timeout", None),
        (13, 2000, "crash", uuid(1)),
        (13, 2000, "crash", uuid(2)),
    ]
    assert [seconds(span.end_ns) for span in receiver.spans("ci.gpu.samples")] == [10, 15]


def test_the_job_span_carries_the_totals_and_faults(receiver, rig_for):
    rig = rig_for(receiver)
    rig.sample(4, utilization=80.0, memory_used_bytes=3 * GIB, memory_peak_bytes=5 * GIB)
    rig.gap(3)
    rig.add(Fault(at(7), uuid(1), "xid", "hardware", "fell off the bus", 79))
    rig.sample(4, utilization=0.0)
    rig.finish(exit_status=3)

    (job,) = receiver.spans("ci.gpu.job")
    assert (seconds(job.start_ns), seconds(job.end_ns)) == (0, 11)
    shared = {"gpu.memory.peak": 5 * GIB, "gpu.utilization.mean": 40, "gpu.fault.hardware_count": 1}
    totals = {"gpu.busy_ms": 8000, "gpu.idle_ms": 8000, "gpu.unknown_ms": 6000, "process.exit.code": 3}
    assert job.attributes.items() >= (shared | totals).items()
    own = {"gpu.busy_ms": 4000, "gpu.idle_ms": 4000, "gpu.unknown_ms": 3000, "gpu.memory.total": 80 * GIB}
    inventory = {
        "gpu.uuid": uuid(1),
        "gpu.driver_version": "580.1",
        "gpu.power_limit_w": 700,
        "gpu.vgpu": False,
    }
    assert {event.time_ns for event in job.events} == {job.start_ns}
    first, second = (event.attributes for event in job.events)
    assert second.items() >= (shared | own | inventory).items()
    assert first["gpu.fault.count"] == 0
    assert "gpu.energy_j" not in first
    (fault,) = receiver.events("ci.gpu.fault")
    assert fault.attributes.items() >= {"gpu.uuid": uuid(1), "gpu.fault.code": 79}.items()


@pytest.mark.parametrize("test_spans", [False, True])
def test_each_phase_and_test_is_sent_once_with_its_totals(receiver, rig_for, test_spans):
    rig = rig_for(receiver, test_spans=test_spans, batch_interval_s=5)
    rig.sample()
    for number in range(1, 21):
        if number in (1, 4):
            rig.mark("phase", f"from {number}")
        rig.mark("test_start", f"test_{number}")
        rig.sample(2, memory_used_bytes=number * GIB)
        if number < 20:
            rig.mark("test_end", f"test_{number}", offset_s=-0.6, outcome="passed")
    rig.finish()

    phases = [s.attributes for s in receiver.spans("ci.gpu.phase")]
    assert [(p["ci.gpu.phase.name"], p["gpu.memory.peak"] / GIB) for p in phases] == [
        ("from 1", 3),
        ("from 4", 20),
    ]
    tests = [s.attributes for s in receiver.spans("ci.gpu.test")]
    assert [(t["test.case.name"], t["gpu.memory.peak"] / GIB, t["ci.gpu.test.outcome"]) for t in tests] == [
        (f"test_{n}", n, "passed" if n < 20 else "unfinished") for n in range(1, 21) if test_spans
    ]
    assert len({span.span_id for span in receiver.spans()}) == len(receiver.spans())


def test_a_test_that_ends_as_the_driver_hangs_is_sent_without_waiting_for_a_reading(receiver, rig_for):
    rig = rig_for(receiver, test_spans=True, batch_interval_s=5)
    rig.sample()
    rig.mark("test_start", "test_last")
    rig.sample(3, memory_used_bytes=4 * GIB)
    rig.mark("test_end", "test_last", offset_s=-0.6, outcome="passed")
    rig.gap(30)
    wait_for(lambda: receiver.spans("ci.gpu.test"))
    rig.sample()
    rig.finish()
    (test,) = receiver.spans("ci.gpu.test")
    assert test.attributes["gpu.memory.peak"] == 4 * GIB


def test_downsampling_keeps_the_highest_temperature_and_the_mean_power(receiver, rig_for):
    rig = rig_for(receiver, devices=1, export_interval_s=4, batch_interval_s=4)
    for celsius, watts in ((50, 100), (91, 400), (None, 200), (60, 100)):
        rig.sample(temperature_c=celsius, power_w=watts)
    rig.finish()
    (event,) = receiver.events()
    assert (event.attributes["gpu.temperature_c"], event.attributes["gpu.power_mw"]) == (91, 200_000)


def test_downsampling_keeps_the_highest_memory_and_never_crosses_a_gap(receiver, rig_for):
    rig = rig_for(receiver, devices=1, export_interval_s=4, batch_interval_s=6)
    rig.sample(3, utilization=0.0)
    rig.sample(utilization=1.0, memory_used_bytes=9 * GIB)
    rig.sample(1, utilization=100.0)
    rig.gap()
    rig.sample(2, utilization=0.0)
    rig.sample(1, utilization=20.0)
    rig.skip(1)  # a late tick, skipped
    rig.sample(1, utilization=40.0)
    rig.sample(1, utilization=None)
    rig.finish()
    names = ("gpu.utilization", "gpu.memory.used", "gpu.sample.count")
    assert [(seconds(e.time_ns), *map(e.attributes.get, names)) for e in receiver.events()] == [
        (0, 1, 9 * GIB, 4),
        (4, 100, GIB, 1),
        (6, 0, GIB, 2),
        (8, 20, GIB, 1),
        (10, 40, GIB, 1),
        (11, None, GIB, 1),
    ]
    assert receiver.spans()[0].attributes["gpu.sample.interval_ms"] == 4000


def test_batches_close_by_size_and_a_backlog_goes_in_requests_under_a_mebibyte(receiver, make_rig):
    rig = make_rig(devices=128, batch_interval_s=3600, live=False)
    rig.sample(30, memory_peak_bytes=2**62, status="unavailable_mig_memory")
    rig.finish()
    assert rig.flush(endpoint=receiver.url).unsent == 0
    assert sampled_seconds(receiver, 127) == list(range(30))
    sizes = [request.plain_bytes for request in receiver.requests]
    assert 1 < len(sizes) < len(receiver.spans())
    assert max(sizes) < MIB
    event_bytes = sum(sizes) / len(receiver.events())
    assert 400 * KIB < max(len(span.events) for span in receiver.spans()) * event_bytes <= 512 * KIB


def test_no_trace_outgrows_its_budget(receiver, rig_for):
    rig = rig_for(receiver, parent=PARENT, trace_budget_bytes=40 * KIB, batch_interval_s=10)
    rig.sample(200)
    rig.finish()
    event_bytes = sum(request.plain_bytes for request in receiver.requests) / len(receiver.events())
    events_by_trace = Counter(span.trace_id for span in receiver.spans() for _ in span.events)
    assert len(events_by_trace) > 2
    assert max(events_by_trace.values()) * event_bytes <= 40 * KIB
    assert receiver.spans()[0].trace_id == receiver.spans("ci.gpu.job")[0].trace_id == PARENT.trace_id
    for span in receiver.spans():
        later = span.trace_id != PARENT.trace_id
        assert (span.parent_span_id, span.links) == (("", [PARENT[:2]]) if later else (PARENT.span_id, []))
    assert sampled_seconds(receiver) == list(range(200))


def test_late_phases_and_failures_stay_in_the_jobs_trace_while_it_has_room(receiver, rig_for):
    rig = rig_for(receiver, trace_budget_bytes=80 * KIB, batch_interval_s=10, test_spans=True)
    rig.sample(300)
    rig.mark("phase", "build")
    rig.sample(2)
    rig.mark("phase_end", "build")
    for number, outcome in enumerate(["passed", *["failed"] * 100]):
        rig.mark("test_start", f"test_{number}", -0.4)
        rig.sample()
        rig.mark("test_end", f"test_{number}", outcome=outcome)
    rig.finish()
    (job,) = receiver.spans("ci.gpu.job")
    intervals = receiver.spans("ci.gpu.phase") + receiver.spans("ci.gpu.test")
    names = [span.attributes["display.name"] for span in intervals if span.parent_span_id == job.span_id]
    assert names[:3] == ["build", "test_1", "test_2"]
    assert len(names) < 10
    assert len(intervals) == 102


def test_a_sample_has_the_name_that_its_device_had_then_as_valid_text(receiver, rig_for):
    rig = rig_for(receiver, devices=1, batch_interval_s=2)
    rig.sample(3)
    rig.add(Devices(at(3), "nvidia", (Device(uuid(0), 5, "bad \udcff" + "x" * 5000, "nvidia", "nvml"),)))
    rig.sample(2)
    rig.finish()
    names = [(event.attributes["gpu.index"], event.attributes["gpu.name"]) for event in receiver.events()]
    assert names == [(0, "NVIDIA H100")] * 3 + [(5, "bad ?" + "x" * 1019)] * 2


def test_metrics_follow_the_conventions(either_receiver, rig_for):
    rig = rig_for(either_receiver, devices=1, metrics=True)
    rig.sample(energy_j=12.5)
    rig.sample(utilization=None)
    rig.finish()
    points = either_receiver.points()
    assert {p.name: (p.kind, p.unit, p.value) for p in points if p.time_ns == at(0)} == {
        "hw.gpu.utilization": ("gauge", "1", 0.5),
        "hw.gpu.memory.usage": ("sum", "By", GIB),
        "hw.gpu.memory.limit": ("sum", "By", 80 * GIB),
        "hw.gpu.memory.utilization": ("gauge", "1", 1 / 80),
        "hw.temperature": ("gauge", "Cel", 55),
        "hw.power": ("gauge", "W", 300.5),
        "hw.energy": ("sum", "J", 12.5),
    }
    assert len(either_receiver.points("hw.gpu.utilization")) == 1
    assert {point.attributes["hw.id"] for point in points} == {uuid(0)}
    assert rig.on_disk() == Delivery(sent=1, metrics_sent=1, metrics_unsent=0)


def test_a_large_batch_of_metrics_is_split(receiver, rig_for):
    rig = rig_for(receiver, devices=128, metrics=True)
    rig.sample(11, energy_j=1.0)
    rig.finish()
    assert len(receiver.points()) == 128 * 11 * 7
    assert max(request.plain_bytes for request in receiver.requests) < MIB


def test_a_run_without_a_tick_sends_and_owes_nothing(receiver, rig_for):
    rig = rig_for(receiver, devices=0)
    rig.finish()
    assert rig.flush(endpoint=receiver.url) == rig.on_disk() == Delivery()
    assert (receiver.requests, rig.warnings) == ([], [])


def test_remembered_attributes_keep_their_types(receiver, rig_for):
    """To a cache, 1 and True can be the same key."""
    for value in (1, True):
        rig = rig_for(receiver, devices=1)
        rig.add(
            Devices(
                at(0), "nvidia", (Device("GPU-9", 9, "H100", "nvidia", "nvml", inventory={"odd": value}),)
            )
        )
        rig.sample(1)
        rig.finish()
    sent = [event.attributes.get("gpu.odd") for span in receiver.spans("ci.gpu.job") for event in span.events]
    assert [type(value) for value in sent if value] == [int, bool]
