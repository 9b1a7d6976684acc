"""A test of the endpoint, for `doctor`."""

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
from ci_gpu.model.errors import UserError
from ci_gpu.model.job import WireOptions
from ci_gpu.model.metrics import Instrument
from ci_gpu.model.records import RunStart
from ci_gpu.recording.checkpoint import Signal
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

_NAME = "ci.gpu.doctor"
_MARK = {"ci.gpu.is_test": True}


class EndpointTest(NamedTuple):
    """How the test went."""

    endpoint: str  # without credentials, path or query
    protocol: str
    ok: bool
    detail: str


def try_endpoint(
    settings: Settings, environ: Mapping[str, str], signal: Signal = "traces"
) -> EndpointTest | None:
    """Sends one span or point, marked as a test, since some receivers refuse none. None with no endpoint."""
    remarks: list[str] = []
    try:
        endpoint = find_endpoint(signal, settings, environ, remarks.append)
    except UserError as error:
        return EndpointTest("(not a URL)", settings.protocol or "http/protobuf", False, str(error))
    if endpoint is None:
        return None
    tell_withheld_credentials(settings, remarks.append)
    endpoint = endpoint._replace(timeout_s=min(endpoint.timeout_s, timeouts.DOCTOR_REQUEST_S))
    client = Client(endpoint, environ, Clock())
    wire = WireOptions(resource=resource_attributes(environ, lambda _: None))
    run = RunStart(time.time_ns(), os.urandom(16).hex(), 0, identify_job(environ), wire=wire)
    outcomes = [timed_out(timeouts.DOCTOR_ENDPOINT_S)]

    def send() -> None:
        outcomes.append(client.connect() or client.send(_test_request(signal, run)))

    join_by([start_worker(send, remarks.append)], time.monotonic() + timeouts.DOCTOR_ENDPOINT_S)
    client.abandon()
    if outcomes[-1].rejected:
        outcomes.append(Outcome("refused", "it took the request, and rejected what was in it"))
    ok = outcomes[-1].verdict == "accepted"
    detail = "; ".join(
        [
            f"accepted a test {'span' if signal == 'traces' else 'point'}" if ok else outcomes[-1].detail,
            *remarks,
        ]
    )
    return EndpointTest(endpoint.label, endpoint.protocol, ok, detail)


def _test_request(signal: Signal, run: RunStart) -> bytes:
    """It has the job's attributes, which a receiver may hold against the token, and a trace of its own."""
    if signal == "metrics":
        from ci_gpu.export.encode.metrics import encode_points

        return encode_points([(Instrument(_NAME, "1"), _MARK, run.time_ns, 1)], resource_of(run))
    from ci_gpu.export.encode.traces import encode_traces

    attributes = wire_attributes({**run.job.span_attributes, "ci.span.kind": "gpu-doctor", **_MARK})
    context = Context(run.run_id, run.run_id[16:])
    span = Span(_NAME, context, None, None, None, run.time_ns, time.time_ns(), attributes, ())
    return encode_traces([span], resource_of(run))
