"""The real program, to a real collector and through `flush`."""

import re
import shutil

from ci_gpu.model.records import Sample
from tests.export.rig import SECRET
from tests.support.collector import Collector
from tests.support.program import need_program
from tests.support.receiver import Receiver, make_certificates
from tests.support.waiting import wait_for


def readings(program):
    return sorted((s.time_ns, r.uuid) for s in program.records(Sample) for r in s.readings)


def received(receiver):
    return sorted((event.time_ns, event.attributes["gpu.uuid"]) for event in receiver.events())


def imported_by_a_run(program, **variables):
    log = program.folder / "imports"
    with log.open("w") as stderr:
        sidecar = program.watch(stderr=stderr, PYTHONPROFILEIMPORTTIME=1, **variables)
        program.wait_for_samples()
        program.stop(sidecar)
    return {line.rpartition("|")[2].strip() for line in log.read_text().splitlines()}


def test_a_real_collector_gets_every_sample_under_an_unsampled_parent(simulated, protocol, tmp_path):
    with Collector(tmp_path) as collector:
        sidecar = simulated.watch(
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.urls[protocol],
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_SPAN_EVENT_COUNT_LIMIT=2,
            TRACEPARENT=f"00-{'a1' * 16}-{'b2' * 8}-00",
            CI_GPU_METRICS=1,
        )
        simulated.wait_for_samples(5)
        simulated.stop(sidecar)
        simulated.run("flush", CI_GPU_ENDPOINT=collector.urls[protocol], CI_GPU_PROTOCOL=protocol)
        expected = len(readings(simulated))
        wait_for(
            lambda: len(re.findall(r"ci\.gpu\.sample\b", collector.output())) >= expected, "every sample"
        )
        for text in ("a1" * 16, "b2" * 8, "ci.gpu.job", "hw.gpu.utilization"):
            wait_for(lambda text=text: text in collector.output(), text)


def test_inherited_credentials_reach_neither_our_endpoint_nor_the_log(simulated, either_receiver):
    (simulated.folder / "home" / ".netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}\n")
    sidecar = simulated.watch(
        CI_GPU_ENDPOINT=either_receiver.url,
        CI_GPU_PROTOCOL=either_receiver.protocol,
        CI_GPU_BATCH_INTERVAL=0.2,
        OTEL_EXPORTER_OTLP_TRACES_HEADERS=f"x-key={SECRET},Authorization: Bearer {SECRET}",
        OTEL_EXPORTER_OTLP_COMPRESSION="zip",
    )
    wait_for(either_receiver.spans)
    assert SECRET not in simulated.stop(sidecar).stderr
    assert not any({"x-key", "authorization"} & set(request.headers) for request in either_receiver.requests)
    assert received(either_receiver) == readings(simulated)


def test_an_untrusted_certificate_is_one_line(simulated, protocol, make_rig, tmp_path):
    certificates = make_certificates(tmp_path, openssl=need_program("openssl"))
    rig = make_rig(live=False)
    rig.sample(2)
    rig.finish()
    with Receiver(protocol, tls=certificates) as receiver:
        simulated.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_PROTOCOL": protocol}
        (line,) = simulated.run("flush", status=1).stderr.splitlines()
        assert "certificate is not trusted" in line
        simulated.run("flush", SSL_CERT_FILE=certificates.certificate)
        assert received(receiver) == readings(simulated)


def test_flush_finishes_a_killed_run_from_a_copy_and_two_at_once_send_it_once(simulated, receiver, tmp_path):
    receiver.always = 404
    sidecar = simulated.watch(CI_GPU_ENDPOINT=receiver.url, CI_GPU_BATCH_INTERVAL=0.5)
    wait_for(lambda: receiver.requests)
    simulated.wait_for_samples(2)
    sidecar.kill()
    simulated.finish(sidecar, status=None)
    copy = shutil.copytree(simulated.recording, tmp_path / "copy", ignore=shutil.ignore_patterns("inbox"))
    assert "there is no endpoint" in simulated.run("flush", copy, status=1).stderr

    with Receiver() as other:
        for flush in [simulated.start("flush", copy, "--endpoint", other.url) for _ in range(2)]:
            assert "0 unsent" in simulated.finish(flush).stdout
        assert received(other) == readings(simulated)
        assert other.spans()[0] == receiver.requests[0].spans[0]
        (job,) = other.spans("ci.gpu.job")
        assert job.attributes["ci.gpu.end.reason"] == "killed"


def test_flush_leaves_a_live_samplers_open_batch_to_it(simulated, receiver):
    simulated.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_BATCH_INTERVAL": "1h"}
    sidecar = simulated.watch()
    simulated.wait_for_samples(2)
    assert "still runs" in simulated.run("flush", status=1).stderr
    assert receiver.requests == []
    simulated.stop(sidecar)
    simulated.run("flush")
    assert received(receiver) == readings(simulated)


def test_flush_names_a_bad_directory_goes_on_and_keeps_its_deadline(program, receiver, make_rig, tmp_path):
    rig = make_rig(live=False)
    rig.sample()
    rig.finish()
    assert "expected a URL" in program.run("flush", "--endpoint", "no url", status=2).stderr
    program.env |= {"CI_GPU_ENDPOINT": receiver.url}
    receiver.always = "trickle"
    assert "did not finish" in program.run("flush", "--timeout", "500ms", status=1).stderr
    receiver.always = None
    result = program.run("flush", tmp_path / "none", program.recording, status=1)
    assert "no recording at" in result.stderr
    assert "sent 1 batch, 0 unsent" in result.stdout


def test_with_no_endpoint_nothing_that_could_reach_the_network_is_loaded(simulated):
    modules = imported_by_a_run(simulated)
    assert "ci_gpu.export.options" in modules
    assert not modules & {"opentelemetry", "socket", "ci_gpu.export.exporter"}


def test_the_spool_needs_no_opentelemetry(simulated, tmp_path):
    assert not imported_by_a_run(simulated, CI_INFRA_OTEL_SPOOL_DIR=tmp_path) & {"opentelemetry", "socket"}
    (spooled,) = tmp_path.glob("spans-*.jsonl")
    assert '"gpu.scope":"simulated"' in spooled.read_text()


def test_without_opentelemetry_an_endpoint_is_one_line_and_loses_nothing(simulated, receiver, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ModuleNotFoundError(name='opentelemetry')")
    sidecar = simulated.watch(CI_GPU_ENDPOINT=receiver.url, PYTHONPATH=tmp_path)
    simulated.wait_for_samples()
    (line,) = simulated.stop(sidecar).stderr.splitlines()
    assert "not installed" in line
    simulated.run("flush", CI_GPU_ENDPOINT=receiver.url)
    assert received(receiver) == readings(simulated)
