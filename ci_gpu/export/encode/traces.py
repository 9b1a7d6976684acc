"""Encodes spans as the body of an OTLP request, with OpenTelemetry's protobuf messages.

The SDK is not used. Its tracer keeps only 128 events per span and records nothing under an unsampled parent,
and its encoder would take 4 MiB of memory and five times as long.
"""

from collections.abc import Sequence

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from ci_gpu.export.encode.spans import SCOPE_NAME, Span
from ci_gpu.model.job import Attributes

_VALUE_FIELDS = {str: "string_value", int: "int_value", bool: "bool_value"}
# It sets the flag "whether the parent is remote is known", and leaves "the parent is remote" clear.
_NOT_REMOTE = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK


def encode_traces(spans: Sequence[Span], resource: Attributes) -> bytes:
    """Encodes spans as the body of a request."""
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    resource_spans.resource.attributes.extend(_key_values(resource))
    scope_spans = resource_spans.scope_spans.add()
    scope_spans.scope.name = SCOPE_NAME
    encoded = _EncodedAttributes()
    for span in spans:
        message = scope_spans.spans.add()
        _describe(span, message)
        for time_ns, name, attributes in span.events:
            event = message.events.add()
            event.time_unix_nano = time_ns
            event.name = name
            # Concatenated protobuf messages parse as one message, with the attributes of all of them.
            event.MergeFromString(b"".join(map(encoded.__getitem__, attributes.items())))
    return request.SerializeToString()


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
