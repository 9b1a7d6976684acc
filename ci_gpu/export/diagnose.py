"""Checks, for `doctor`, whether the endpoint accepts what ci-gpu sends."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.ci.identity import identify_job
from ci_gpu.export.encode.spans import Context, Span, resource_of, wire_attributes
from ci_gpu.export.options import resource_attributes
from ci_gpu.export.transport.client import Client
from ci_gpu.export.transport.endpoint import find_endpoint, tell_withheld_credentials
from ci_gpu.export.transport.outcome import Outcome, timed_out
from ci_gpu.export.worker import join_by, start_worker
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.job import WireOptions
from ci_gpu.model.metrics import Instrument
from ci_gpu.model.records import RunStart
from ci_gpu.recording.checkpoint import Signal
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

_NAME = "ci.gpu.doctor"
_TEST_ATTRIBUTES = {"ci.gpu.is_test": True}


class EndpointTest(NamedTuple):
    """The result of sending one test request to an endpoint."""

    endpoint: str  # without credentials, path or query
    protocol: str
    ok: bool
    detail: str


def try_endpoint(
    settings: Settings, environ: Mapping[str, str], signal: Signal = "traces"
) -> EndpointTest | None:
    """Sends one span or one point, marked as a test. Returns None if there is no endpoint.

    The request is not empty, because some receivers accept every empty request.
    """
    remarks: list[str] = []
    try:
        endpoint = find_endpoint(signal, settings, environ, remarks.append)
    except UserError as error:
        return EndpointTest("(not a URL)", settings.protocol or "http/protobuf", False, str(error))
    if endpoint is None:
        return None
    tell_withheld_credentials(settings, remarks.append)
    endpoint = endpoint._replace(timeout_s=min(endpoint.timeout_s, timeouts.DOCTOR_REQUEST_S))
    outcome = _send_test(Client(endpoint, environ, Clock()), environ, remarks.append)
    ok = outcome.kind == "accepted"
    item = "span" if signal == "traces" else "point"
    result = f"accepted a test {item}" if ok else outcome.detail
    return EndpointTest(endpoint.label, endpoint.protocol, ok, "; ".join([result, *remarks]))


def _send_test(client: Client, environ: Mapping[str, str], warn: Warn) -> Outcome:
    """Sends the request from a thread, which is abandoned if it takes too long."""
    wire = WireOptions(resource=resource_attributes(environ, lambda _: None))
    run = RunStart(time.time_ns(), os.urandom(16).hex(), 0, identify_job(environ), wire=wire)
    outcome = timed_out(timeouts.DOCTOR_ENDPOINT_S)

    def send() -> None:
        nonlocal outcome
        failure = client.connect()
        outcome = failure if failure else client.send(_test_request(client.endpoint.signal, run))

    join_by([start_worker(send, warn)], time.monotonic() + timeouts.DOCTOR_ENDPOINT_S)
    client.abandon()
    if outcome.rejected:
        return Outcome("refused", "it took the request, and rejected what was in it")
    return outcome


def _test_request(signal: Signal, run: RunStart) -> bytes:
    """Encodes the test's span or point. It has the job's attributes, which a receiver may check."""
    if signal == "metrics":
        from ci_gpu.export.encode.metrics import MetricPoint, encode_points

        point = MetricPoint(Instrument(_NAME, "1"), _TEST_ATTRIBUTES, run.time_ns, 1)
        return encode_points([point], resource_of(run))
    from ci_gpu.export.encode.traces import encode_traces

    attributes = wire_attributes(
        {**run.job.span_attributes, "ci.span.kind": "gpu-doctor", **_TEST_ATTRIBUTES}
    )
    span = Span(
        name=_NAME,
        context=Context(trace_id=run.run_id, span_id=run.run_id[16:]),
        parent_span_id=None,
        link=None,
        trace_state=None,
        start_ns=run.time_ns,
        end_ns=time.time_ns(),
        attributes=attributes,
        events=(),
    )
    return encode_traces([span], resource_of(run))
