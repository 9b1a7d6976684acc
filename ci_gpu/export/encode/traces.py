"""Encodes spans as the body of an OTLP request, with OpenTelemetry's protobuf messages.

The SDK is not used. Its tracer keeps only 128 events per span and records nothing under an unsampled parent,
and its encoder would take 4 MiB of memory and five times as long.
"""

from collections.abc import Sequence
from functools import lru_cache

from google.protobuf.message import Message
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from ci_gpu.export.encode.spans import SCOPE_NAME, Span
from ci_gpu.model.job import Attributes

_VALUE_FIELDS = {str: "string_value", int: "int_value", bool: "bool_value"}
_LENGTH_DELIMITED = 2  # protobuf's wire type of an embedded message
_NOT_REMOTE = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK


def encode_traces(spans: Sequence[Span], resource: Attributes) -> bytes:
    """Encodes spans as the body of a request."""
    scope_spans = trace_pb2.ScopeSpans()
    scope_spans.scope.name = SCOPE_NAME
    resource_spans = trace_pb2.ResourceSpans()
    resource_spans.resource.attributes.extend(_key_values(resource))
    encoded = _EncodedAttributes()
    encoded_spans = [_encode_span(span, encoded) for span in spans]
    scope = _with_members(scope_spans, trace_pb2.ScopeSpans.SPANS_FIELD_NUMBER, encoded_spans)
    whole = _with_members(resource_spans, trace_pb2.ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, [scope])
    request = ExportTraceServiceRequest()
    return _with_members(request, request.RESOURCE_SPANS_FIELD_NUMBER, [whole])


def _encode_span(span: Span, encoded: "_EncodedAttributes") -> bytes:
    message = trace_pb2.Span()
    _describe(span, message)
    head = trace_pb2.Span.Event()
    encoded_head = b""
    latest = None
    events = []
    for time_ns, name, attributes in span.events:
        if (time_ns, name) != latest:  # The devices of one tick share both.
            latest = (time_ns, name)
            head.time_unix_nano = time_ns
            head.name = name
            encoded_head = head.SerializeToString()
        # Concatenated protobuf messages parse as one message, with the fields of all of them.
        events.append(encoded_head + b"".join(map(encoded.__getitem__, attributes.items())))
    return _with_members(message, trace_pb2.Span.EVENTS_FIELD_NUMBER, events)


def _with_members(message: Message, field_number: int, members: list[bytes]) -> bytes:
    """Encodes a message with more members in a repeated field, which are encoded already.

    The library would have to parse the members and encode them again, which takes half as long again.
    """
    parts = [message.SerializeToString()]
    for member in members:
        parts += (_field_header(field_number, len(member)), member)
    return b"".join(parts)


@lru_cache(256)
def _field_header(field_number: int, size_bytes: int) -> bytes:
    """The tag and the length that come before an embedded message."""
    return _varint(field_number << 3 | _LENGTH_DELIMITED) + _varint(size_bytes)


def _varint(number: int) -> bytes:
    """Encodes a number in groups of 7 bits, the lowest first. The top bit says that another group follows."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _describe(span: Span, message: trace_pb2.Span) -> None:
    """Copies all of a span but its events into its message."""
    message.trace_id = bytes.fromhex(span.context.trace_id)
    message.span_id = bytes.fromhex(span.context.span_id)
    message.name = span.name
    message.kind = trace_pb2.Span.SPAN_KIND_INTERNAL
    message.flags = _NOT_REMOTE
    message.start_time_unix_nano = span.start_ns
    message.end_time_unix_nano = span.end_ns
    message.attributes.extend(_key_values(span.attributes))
    status = trace_pb2.Status
    message.status.code = status.STATUS_CODE_ERROR if span.is_error else status.STATUS_CODE_UNSET
    if span.parent_span_id:
        message.parent_span_id = bytes.fromhex(span.parent_span_id)
    if span.trace_state:
        message.trace_state = _valid_trace_state(span.trace_state)
    if span.link:
        trace_id, span_id = map(bytes.fromhex, span.link)
        message.links.add(trace_id=trace_id, span_id=span_id, flags=_NOT_REMOTE)


def _key_values(attributes: Attributes) -> list[KeyValue]:
    pairs = []
    for name, value in attributes.items():
        pair = KeyValue(key=name)
        setattr(pair.value, _VALUE_FIELDS[type(value)], value)
        pairs.append(pair)
    return pairs


def _valid_trace_state(header: str) -> str:
    """Normalizes a `tracestate` header. An invalid one gives ""."""
    from opentelemetry.trace import TraceState  # most jobs have none, and are spared this import

    return TraceState.from_header([header]).to_header()


class _EncodedAttributes(dict[tuple[str, str | int | bool], bytes]):
    """Maps an attribute's name and value to the encoding of an event that has only this attribute.

    Most attributes repeat from sample to sample, and are encoded once. The others, such as power, reuse one
    message for each name, since making a message costs more than encoding it.
    """

    def __init__(self) -> None:
        self._messages: dict[str, tuple[trace_pb2.Span.Event, AnyValue]] = {}  # by the attribute's name

    def __missing__(self, attribute: tuple[str, str | int | bool]) -> bytes:
        name, value = attribute
        if name not in self._messages:
            event = trace_pb2.Span.Event()
            self._messages[name] = (event, event.attributes.add(key=name).value)
        event, holder = self._messages[name]
        setattr(holder, _VALUE_FIELDS[type(value)], value)
        encoding = event.SerializeToString()
        self[attribute] = encoding
        return encoding
