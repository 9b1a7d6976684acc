"""Spans as plain values, with their ids and their parents.

The ids are derived from the run's id, so a span that is sent twice has the same ids both times.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.model.job import Attributes
from ci_gpu.model.records import RunStart
from ci_gpu.version import __version__

SCOPE_NAME = "ci-gpu"  # OpenTelemetry's instrumentation scope
MAX_TEXT_CHARACTERS = 1024
INT64_LIMIT = 1 << 63  # a number this large, or NaN, cannot be sent
_KINDS = {"job": "gpu-job", "samples": "gpu-samples", "phase": "gpu-phase", "test": "gpu-test"}
_ODD_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so multiples of it are distinct modulo 2**64

# Upper bounds on protobuf's encoding overhead.
_EVENT_BYTES = 15
_ATTRIBUTE_BYTES = 12
_NUMBER_BYTES = 7
_SPAN_BYTES = 900  # a span without its events and the job's shared attributes
_HOST_USE_BYTES = 215  # the host's attributes on a phase or test span
_NAMES_IN_A_SPAN = 4  # how many times a phase's or a test's name appears in its span

RawAttributes = Mapping[str, str | float | None]
"""Attributes before `wire_attributes` has rounded them and dropped the unknown ones."""


class Event(NamedTuple):
    """A span's event."""

    time_ns: int
    name: str
    attributes: Attributes


class Context(NamedTuple):
    """A span's ids, in hex."""

    trace_id: str
    span_id: str


class Span(NamedTuple):
    """A span, before it is encoded for a receiver or for the spool."""

    name: str
    context: Context
    parent_span_id: str | None
    link: Context | None
    trace_state: str | None
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: Sequence[Event]

    @property
    def is_error(self) -> bool:
        """Whether its status is Error."""
        return "error.type" in self.attributes


def wire_text(text: str) -> str:
    """Truncates text to suit any back end, and makes it valid UTF-8, which names from the OS may not be."""
    return text[:MAX_TEXT_CHARACTERS].encode(errors="replace").decode()


def wire_attributes(values: RawAttributes) -> dict[str, str | int | bool]:
    """Converts values to strings, booleans and 64-bit integers, and leaves out those that are unknown."""
    attributes: dict[str, str | int | bool] = {}
    for name, value in values.items():
        if isinstance(value, str):
            attributes[name] = wire_text(value)
        elif value is not None and abs(value) < INT64_LIMIT:
            attributes[name] = value if isinstance(value, int) else round(value)
    return attributes


def whole_percent(percent: float | None) -> float | None:
    """Rounds a percentage between 0 and 1 up to 1, because 0 is reserved for a completely idle device."""
    if percent is None:
        return None
    return 1 if 0 < percent < 1 else percent


def millicores(cores: float | None) -> float | None:
    """Converts cores to millicores. A non-zero value gives at least 1."""
    if not cores:
        return cores
    return max(1, cores * 1000)


def attributes_bytes(attributes: Attributes) -> int:
    """An upper bound on the bytes that attributes take on the wire."""
    total_bytes = 0
    for name, value in attributes.items():
        value_bytes = len(value.encode()) if isinstance(value, str) else _NUMBER_BYTES
        total_bytes += _ATTRIBUTE_BYTES + len(name.encode()) + value_bytes
    return total_bytes


def event_bytes(event: Event) -> int:
    """An upper bound on the bytes that an event takes on the wire."""
    return _EVENT_BYTES + len(event.name) + attributes_bytes(event.attributes)


def bare_span_bytes(run: RunStart) -> int:
    """An upper bound on the bytes that a span of the run takes on the wire, without its events."""
    return _SPAN_BYTES + attributes_bytes(wire_attributes(run.job.span_attributes))


def interval_bytes(name: str) -> int:
    """An upper bound on the bytes that a phase or a test adds to a bare span."""
    return _HOST_USE_BYTES + _NAMES_IN_A_SPAN * len(wire_text(name).encode())


def resource_of(run: RunStart) -> Attributes:
    """The attributes of the run's resource, which is OpenTelemetry's word for the sender."""
    resource = {
        "service.name": "ci-gpu",
        "ci.gpu.version": run.version or __version__,
        "host.name": run.job.host,
        **run.job.resource,
        **{wire_text(name): value for name, value in run.wire.resource.items()},
        "ci.gpu.run.id": run.run_id,
    }
    return wire_attributes(resource)


class SpanMaker:
    """Gives one run's spans their ids, their parents and the attributes that they share."""

    def __init__(self, run: RunStart) -> None:
        self._seed = int(run.run_id, 16)
        scope = "simulated" if run.simulated else "container-visible-devices"
        self._shared = wire_attributes({**run.job.span_attributes, "gpu.scope": scope})
        # The job's span according to the CI system, if the CI system provided one.
        self._ci_parent: Context | None = None
        # The parent of all other spans: the CI system's span, or else ci-gpu's own job span.
        self._anchor = Context(self._trace_id(0), self._span_id("job", 0))
        self._trace_state: str | None = None
        if run.parent:
            self._ci_parent = Context(run.parent.trace_id, run.parent.span_id)
            if not run.parent.link_only:
                self._anchor = self._ci_parent
                self._trace_state = run.parent.trace_state

    def make(
        self,
        kind: str,
        serial: int,
        trace: int,
        times_ns: tuple[int, int],
        attributes: RawAttributes,
        events: Sequence[Event] = (),
    ) -> Span:
        """Makes a span of a kind: "job", "samples", "phase" or "test".

        `serial` distinguishes the span from the run's other spans of that kind. `trace` is the trace's index,
        which is 0 until the first trace's size budget is used up. A span in a later trace has no parent, and
        links to the first trace instead.
        """
        trace_id = self._trace_id(trace) if trace else self._anchor.trace_id
        context = Context(trace_id, self._span_id(kind, serial))
        link: Context | None
        if trace:
            parent_span_id = None
            link = self._anchor
        elif context == self._anchor:
            parent_span_id = None
            link = self._ci_parent
        else:
            parent_span_id = self._anchor.span_id
            link = None
        attributes = {**self._shared, "ci.span.kind": _KINDS[kind], **wire_attributes(attributes)}
        trace_state = None if trace else self._trace_state
        return Span(
            f"ci.gpu.{kind}", context, parent_span_id, link, trace_state, *times_ns, attributes, events
        )

    def _trace_id(self, trace: int) -> str:
        return _hex_id(self._seed + trace * _ODD_STRIDE, bits=128)

    def _span_id(self, kind: str, serial: int) -> str:
        step = 1 + serial * len(_KINDS) + list(_KINDS).index(kind)
        return _hex_id((self._seed >> 64) + self._seed + step * _ODD_STRIDE, bits=64)


def _hex_id(number: int, bits: int) -> str:
    """Formats the number's lowest bits as a hex id. Zero becomes 1, because an all-zero id is invalid."""
    lowest = max(number % (1 << bits), 1)
    return f"{lowest:0{bits // 4}x}"
