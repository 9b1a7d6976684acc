"""The requests are those that OpenTelemetry's SDK would make of the same spans."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceState

from ci_gpu.export.encode.spans import Context, Event, Span
from ci_gpu.export.encode.traces import encode_traces

RESOURCE = {"service.name": "ci-gpu", "number": 7}
PLAIN = Span("ci.gpu.job", Context("0" + "a" * 31, "0" + "b" * 15), None, None, None, 10, 20, {}, ())
VALUES = {"text": "é", "empty": "", "zero": 0, "negative": -(1 << 62), "yes": True, "no": False}
EVENTS = [Event(10 + n, "ci.gpu.sample", {**VALUES, "power": n % 3}) for n in range(200)]


def as_sdk_span(span):
    def context(trace_id, span_id, state=None):
        trace_state = TraceState.from_header([state] if state else [])
        return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=False, trace_state=trace_state)

    return sdk.ReadableSpan(
        span.name,
        context=context(*span.context, span.trace_state),
        parent=context(span.context.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=Resource(RESOURCE),
        attributes=span.attributes,
        events=[sdk.Event(event.name, event.attributes, event.time_ns) for event in span.events],
        links=[Link(context(*span.link))] if span.link else [],
        status=Status(StatusCode.ERROR if span.is_error else StatusCode.UNSET),
        start_time=span.start_ns,
        end_time=span.end_ns,
        instrumentation_scope=InstrumentationScope("ci-gpu"),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"attributes": VALUES},
        {"attributes": {"error.type": "stall"}},
        {"events": EVENTS},
        {"parent_span_id": "c" * 16, "trace_state": "a=1, b=2"},
        {"trace_state": "not a state"},
        {"link": Context("d" * 32, "e" * 16)},
    ],
)
def test_a_request_equals_that_of_the_sdk(fields):
    spans = [PLAIN._replace(**fields), PLAIN]
    request = ExportTraceServiceRequest.FromString(encode_traces(spans, RESOURCE))
    assert request == encode_spans(list(map(as_sdk_span, spans)))
