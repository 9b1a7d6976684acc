"""The real program, sending to the real OpenTelemetry Collector with TLS and a token."""

import subprocess

import pytest

from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Gap, Sample
from ci_gpu.model.units import NS_PER_MS
from tests.integration.servers import COLLECTOR_CONFIG, TOKEN, OtelCollector, collector_variables
from tests.support.program import need_program
from tests.support.recordings import Recording
from tests.support.waiting import wait_for

JOB = ("sh", "-c", "read _; exit 1")  # it fails once its input is closed
FIELDS_BY_METRIC = {
    "hw.gpu.utilization": "utilization",
    "hw.gpu.memory.utilization": "memory_used_bytes",
    "hw.gpu.memory.usage": "memory_used_bytes",
    "hw.gpu.memory.limit": "memory_total_bytes",
    "hw.temperature": "temperature_c",
    "hw.power": "power_w",
    "hw.energy": "energy_j",
}


@pytest.fixture
def collector(tmp_path):
    with OtelCollector(tmp_path) as collector:
        yield collector


@pytest.fixture(params=["http/protobuf", "grpc"])
def protocol(request):
    return request.param


def validate(config, folder):
    command = [need_program("otelcol"), "validate", "--config", config]
    return subprocess.run(command, env=collector_variables(folder), capture_output=True, text=True)


def test_the_shipped_configuration_is_valid(tmp_path):
    done = validate(COLLECTOR_CONFIG, tmp_path)
    assert done.returncode == 0, done.stderr
    misspelled = tmp_path / "misspelled.yaml"
    misspelled.write_text(COLLECTOR_CONFIG.read_text().replace("queue_size", "queue_sise"))
    assert "queue_sise" in validate(misspelled, tmp_path).stderr


def readings(program, field):
    return sorted(
        (sample.time_ns, reading.uuid)
        for sample in program.records(Sample)
        for reading in sample.readings
        if getattr(reading, field) is not None
    )


def has_arrived(gap, events):
    """Whether an event covers the middle of a recorded gap. Gaps that touch are sent as one."""
    middle_ns = gap.time_ns + gap.duration_ns // 2
    for _, start_ns, attributes in events:
        end_ns = start_ns + (attributes["gpu.gap.duration_ms"] + 1) * NS_PER_MS
        if attributes["gpu.gap.reason"] == gap.reason and start_ns <= middle_ns <= end_ns:
            return True
    return False


def test_everything_arrives_once_across_restarts(program, nvidia, collector, protocol):
    gpus = nvidia.add_gpus(2, utilization=40)
    program.env |= collector.variables(protocol)
    job = program.start("run", "--metrics", "--batch-interval", "0.3", "--", *JOB, stdin=subprocess.PIPE)
    wait_for(lambda: collector.events("ci.gpu.sample") and collector.points(), "the first batch")

    collector.stop()
    hang = nvidia.hang("nvmlDeviceGetUtilizationRates")
    wait_for(lambda: hang.hits, "the driver to hang")
    program.wait_for_record(Gap, lambda gap: gap.reason == "timeout")
    hang.release()
    missed_ns = program.wait_for_samples(5)[-1].time_ns
    collector.start()
    wait_for(lambda: collector.events("ci.gpu.sample")[-1].time_ns > missed_ns, "the backlog, in mid-job")
    wait_for(lambda: collector.points()[-1].time_ns > missed_ns, "the backlog of metrics")

    # On a slow machine, the job's last request could be cut off by its deadline, and rightly be sent again.
    collector.stop()
    said = program.finish(job, status=1).stderr
    collector.start()
    program.run("flush")
    collector.stop()

    assert "cannot send" in said
    assert TOKEN not in said
    span_ids = [span.span_id for span in collector.spans()]
    assert len(set(span_ids)) == len(span_ids)

    samples = sorted((e.time_ns, e.attributes["gpu.uuid"]) for e in collector.events("ci.gpu.sample"))
    assert samples == readings(program, "uuid")
    assert {uuid for _, uuid in samples} == {gpu.uuid for gpu in gpus}

    for name, field in FIELDS_BY_METRIC.items():
        points = sorted((point.time_ns, point.attributes["hw.id"]) for point in collector.points(name))
        assert points == readings(program, field), name
    assert {point.value for point in collector.points("hw.gpu.utilization")} == {0.4}
    host_points = collector.points("ci.gpu.host.cpu.usage")
    measured = [host for host in program.records(HostSample) if host.cpu_cores is not None]
    assert sorted(point.time_ns for point in host_points) == sorted(host.time_ns for host in measured)

    gap_events = collector.events("ci.gpu.gap")
    assert [gap for gap in program.records(Gap) if not has_arrived(gap, gap_events)] == []

    (span,) = collector.spans("ci.gpu.job")
    verdict = program.report()["verdict"]
    assert span.attributes["ci.gpu.verdict.cause"] == verdict["cause"]
    assert span.attributes["ci.gpu.verdict.message"] == verdict["message"]
    assert span.is_error


def test_a_wrong_token_loses_nothing(program, collector, protocol):
    Recording().samples([50] * 5).end().write(program.recording)
    program.env |= collector.variables(protocol)
    said = program.run("flush", CI_GPU_HEADERS="authorization=Bearer wrong", status=1).stderr
    assert ("UNAUTHENTICATED" if protocol == "grpc" else "401") in said
    program.run("flush")
    collector.stop()
    assert len(collector.events("ci.gpu.sample")) == 5


@pytest.mark.parametrize(
    ("protocol", "port_of", "scheme", "advice"),
    [
        ("http/protobuf", "http/protobuf", "http", "needs https://"),
        ("grpc", "grpc", "http", "needs https://"),
        ("grpc", "http/protobuf", "https", "needs the protocol http/protobuf"),
    ],
)
def test_a_mistake_in_the_address_is_named(program, collector, protocol, port_of, scheme, advice):
    Recording().samples([50]).end().write(program.recording)
    program.env |= collector.variables(protocol)
    url = collector.urls[port_of].replace("https", scheme)
    assert advice in program.run("flush", CI_GPU_ENDPOINT=url, status=1).stderr
