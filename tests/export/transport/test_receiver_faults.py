"""A receiver that misbehaves delays data and never drops it, and nothing that it says is repeated."""

import time
from email.utils import formatdate
from pathlib import Path

import pytest

from ci_gpu.model.job import Delivery
from tests.export.rig import SECRET, sampled_seconds, seconds
from tests.support.program import need_program
from tests.support.receiver import Receiver, Reply, make_certificates
from tests.support.waiting import wait_for

HTTP = "http/protobuf"
SLOW = ("silent", "trickle", "trickle_body")
FAULTS = [
    (HTTP, "down", "connection refused"),
    (HTTP, "reset", "reset"),
    (HTTP, "endless", "HTTP 500"),
    (HTTP, b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n", "https://"),
    (HTTP, b"HTTP/1.0 413 Content Too Large\r\n\r\nToo large", "HTTP 413"),
    *[(HTTP, fault, "no answer within 0.5 s") for fault in SLOW],
    *[(HTTP, status, f"HTTP {status}") for status in (307, 401, 404, 413, 429, 500, 503)],
    ("grpc", "down", "connection refused"),
    ("grpc", "silent", "no answer within 0.5 s"),
    ("grpc", 401, "UNAUTHENTICATED"),
    ("grpc", 413, "RESOURCE_EXHAUSTED"),
    ("grpc", 503, "UNAVAILABLE"),
]


def inherited(receiver, **options):
    options = {"ENDPOINT": receiver.url, "PROTOCOL": receiver.protocol, **options}
    return {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in options.items()}


@pytest.mark.parametrize(("protocol", "fault", "cause"), FAULTS)
def test_a_fault_for_the_whole_job_is_one_line_and_flush_makes_up(
    either_receiver, make_rig, fault, cause, capfd
):
    receiver = either_receiver
    receiver.always = fault
    if fault == "down":
        receiver.go_down()
    environ = inherited(receiver, HEADERS=f"x-key={SECRET}", TIMEOUT="500" if fault in SLOW else "60000")
    rig = make_rig(environ, batch_interval_s=5)
    rig.sample(12)
    rig.finish()

    (warning,) = rig.warnings
    assert cause in warning
    assert rig.on_disk()[:2] == (0, 3)
    assert cause in rig.on_disk().last_error
    files = "".join(path.read_text() for path in Path(rig.segment.directory).iterdir())
    assert SECRET not in files + warning
    assert capfd.readouterr().err == ""
    assert not any("moved" in request.path for request in receiver.requests)

    receiver.always = None
    if fault == "down":
        receiver.come_up()
    assert rig.flush(inherited(receiver)) == Delivery(sent=3)
    assert sampled_seconds(receiver) == list(range(12))
    copies = {}
    for span in (span for request in receiver.requests for span in request.spans):
        assert copies.setdefault(span.span_id, span) == span
    assert len(copies) == 4


def test_a_receiver_that_comes_back_gets_the_backlog_in_order_during_the_run(either_receiver, rig_for):
    either_receiver.go_down()
    rig = rig_for(either_receiver, batch_interval_s=5)
    rig.sample(20)
    wait_for(lambda: rig.warnings)
    either_receiver.come_up()
    rig.sample(20)
    wait_for(lambda: rig.on_disk().sent == 8)
    assert [seconds(span.start_ns) for span in either_receiver.spans()] == list(range(0, 40, 5))
    rig.finish()


def test_a_passing_fault_at_the_end_is_retried_without_a_word(receiver, rig_for):
    receiver.play(503, "reset")
    rig = rig_for(receiver)
    rig.sample(2)
    rig.finish()
    assert (rig.on_disk(), rig.warnings) == (Delivery(sent=1), [])


def test_retry_after_is_honoured(either_receiver, rig_for):
    either_receiver.play(Reply(429, retry_after=1))
    rig = rig_for(either_receiver)
    rig.sample(2)
    rig.finish()
    first, second = either_receiver.requests
    assert second.monotonic_s - first.monotonic_s >= 1
    assert second.accepted


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_retry_after_holds_back_later_batches_and_not_the_end(receiver, rig_for, as_date):
    receiver.play(Reply(503, retry_after=formatdate(time.time() + 900, usegmt=True) if as_date else 900))
    rig = rig_for(receiver)
    rig.sample(30)
    wait_for(lambda: rig.on_disk().last_error)
    rig.sample(100)
    rig.finish()
    assert len(receiver.requests) == 1
    assert "HTTP 503" in rig.warnings[0]


def test_attempts_grow_rarer_while_the_receiver_is_down(receiver, rig_for):
    receiver.always = 404
    rig = rig_for(receiver, batch_interval_s=1)
    for second in range(1, 61):
        rig.sample()
        wait_for(lambda second=second: rig.on_disk().unsent > second and receiver.requests)
    wait_for(lambda: len(receiver.requests) > 1)
    assert len(receiver.requests) <= 8
    assert all(len(request.spans) == 1 for request in receiver.requests[1:])
    rig.finish()


@pytest.mark.parametrize("live", [True, False])
def test_a_refused_batch_does_not_hold_up_later_ones(either_receiver, rig_for, live):
    receiver = either_receiver
    receiver.always = lambda request: any(seconds(span.start_ns) == 5 for span in request.spans) and 400
    rig = rig_for(receiver, batch_interval_s=5, live=live)
    rig.sample(22)
    rig.finish()
    delivery = rig.on_disk() if live else rig.flush(inherited(receiver))
    assert delivery[:2] == (4, 1)
    assert sampled_seconds(receiver) == [*range(5), *range(10, 22)]


def test_a_refused_batch_is_tried_again_during_the_run(receiver, rig_for):
    receiver.play(500)
    rig = rig_for(receiver)
    rig.sample(30)
    wait_for(receiver.spans)
    rig.finish()


def test_a_partial_rejection_is_reported_and_not_resent(either_receiver, rig_for):
    either_receiver.play(Reply(rejected=1))
    rig = rig_for(either_receiver, headers=f"x-key={SECRET}")
    rig.sample()
    rig.finish()
    assert rig.flush(inherited(either_receiver)) == Delivery(sent=1, rejected_spans=1)
    assert len(either_receiver.requests) == 1
    (warning,) = rig.warnings
    assert "rejected" in warning
    assert SECRET not in warning


def test_the_end_does_not_wait_for_a_request_that_hangs(either_receiver, make_rig):
    either_receiver.always = "silent"
    rig = make_rig(inherited(either_receiver, TIMEOUT="0"))  # no limit: the test would time out
    rig.sample(30)
    wait_for(lambda: either_receiver.requests)
    rig.sample(5)
    rig.finish(timeout_s=0.3)
    assert "did not finish within 0.3 s" in rig.warnings[0]
    wait_for(lambda: rig.on_disk().unsent == 2)


def test_refused_metrics_do_not_cost_the_spans_or_send_them_twice(receiver, rig_for):
    receiver.always = lambda request: "metrics" in request.path and 404
    rig = rig_for(receiver, metrics=True)
    rig.sample(2)
    rig.finish()
    assert "cannot send metrics" in rig.warnings[0]
    receiver.always = None
    assert rig.flush(endpoint=receiver.url) == Delivery(sent=1, metrics_sent=1, metrics_unsent=0)
    assert sampled_seconds(receiver) == [0, 1]
    assert len(receiver.points("hw.power")) == 4


def test_tls_needs_a_trusted_certificate_and_can_show_one(protocol, make_rig, tmp_path):
    server, client = (make_certificates(tmp_path, name, need_program("openssl")) for name in ("a", "b"))
    with Receiver(protocol, tls=server, client_certificate=client.certificate) as receiver:
        own = {"CLIENT_CERTIFICATE": client.certificate, "CLIENT_KEY": client.key}
        rig = make_rig(inherited(receiver, CERTIFICATE=client.certificate, **own))
        rig.sample()
        rig.finish()
        assert "certificate is not trusted" in rig.warnings[0]
        assert rig.flush(inherited(receiver, CERTIFICATE=str(tmp_path / "none"))).unsent == 1
        assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in rig.warnings[1]
        assert rig.flush(inherited(receiver, CERTIFICATE=server.certificate)).unsent == 1
        assert receiver.requests == []
        assert rig.flush(inherited(receiver, CERTIFICATE=server.certificate, **own)) == Delivery(sent=1)


def test_an_error_of_the_exports_own_is_one_line_and_not_called_a_timeout(receiver, rig_for, monkeypatch):
    monkeypatch.setattr("ci_gpu.export.transport.client.Client.send", lambda *_: int(SECRET))
    rig = rig_for(receiver)
    rig.sample()
    rig.finish()
    assert rig.warnings == ["the export has stopped: ValueError; what is unsent stays in the recording"]
    assert rig.on_disk().last_error == "the export has stopped: ValueError"
