"""Encodes spans as the body of an OTLP request.

The spans are built directly, because the SDK's tracer keeps only 128 events per span, and records nothing
under an unsampled parent.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from ci_gpu.export.encode.spans import Span
from ci_gpu.model.job import Attributes

SCOPE = InstrumentationScope("ci-gpu")
_VALUE_FIELDS = {str: "string_value", int: "int_value", bool: "bool_value"}


def encode_traces(spans: Sequence[Span], resource: Attributes) -> bytes:
    """Encodes spans as the body of a request.

    The SDK encodes the spans. The events are added directly to the resulting protobuf message, which is five
    times faster than having the SDK encode them.
    """
    sdk_resource = Resource(resource)
    request = encode_spans([_sdk_span(span, sdk_resource) for span in spans])
    messages = request.resource_spans[0].scope_spans[0].spans
    for span, message in zip(spans, messages, strict=True):
        for time_ns, name, attributes in span.events:
            event = message.events.add(time_unix_nano=time_ns, name=name)
            # Concatenated protobuf messages parse as one message, with the attributes of all of them.
            event.MergeFromString(b"".join(starmap(_event_with, attributes.items())))
    return request.SerializeToString()


@lru_cache(1024, typed=True)
def _event_with(name: str, value: str | int | bool) -> bytes:
    """Encodes an event that has only this attribute. It is cached, as most attributes repeat in samples."""
    event = trace_pb2.Span.Event()
    setattr(event.attributes.add(key=name).value, _VALUE_FIELDS[type(value)], value)
    return event.SerializeToString()


def _sdk_span(span: Span, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        context=_context(*span.context, span.trace_state),
        parent=_context(span.context.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=span.attributes,
        links=[Link(_context(*span.link))] if span.link else [],
        status=Status(StatusCode.ERROR if span.is_error else StatusCode.UNSET),
        start_time=span.start_ns,
        end_time=span.end_ns,
        instrumentation_scope=SCOPE,
    )


def _context(trace_id: str, span_id: str, trace_state: str | None = None) -> SpanContext:
    state = TraceState.from_header([trace_state] if trace_state else [])
    flags = TraceFlags(TraceFlags.SAMPLED)
    return SpanContext(
        int(trace_id, 16), int(span_id, 16), is_remote=False, trace_flags=flags, trace_state=state
    )
