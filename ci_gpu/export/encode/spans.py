"""Spans as plain values, and where each hangs. Ids are worked out from the run's id, so they never change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.model.job import Attributes
from ci_gpu.model.records import RunStart
from ci_gpu.version import __version__

MAX_TEXT_CHARACTERS = 1024
_KINDS = {"job": "gpu-job", "samples": "gpu-samples", "phase": "gpu-phase", "test": "gpu-test"}
_ODD_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so that no two serial numbers give the same id

# Upper bounds on what protobuf adds.
_EVENT_BYTES = 15
_ATTRIBUTE_BYTES = 12
_NUMBER_BYTES = 7

RawAttributes = Mapping[str, str | float | None]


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
        return "error.type" in self.attributes


def wire_text(text: str) -> str:
    """Short enough for any back end, and valid UTF-8, which a name taken from the system may not be."""
    return text[:MAX_TEXT_CHARACTERS].encode(errors="replace").decode()


def wire_attributes(values: RawAttributes) -> dict[str, str | int | bool]:
    """Strings, booleans and 64-bit integers. What is unknown, or no number, is left out."""
    attributes: dict[str, str | int | bool] = {}
    for name, value in values.items():
        if isinstance(value, str):
            attributes[name] = wire_text(value)
        elif value is not None and abs(value) < 1 << 63:
            attributes[name] = value if isinstance(value, int) else round(value)
    return attributes


def whole_percent(percent: float | None) -> float | None:
    """A measured 0 means idle, so nothing else may round to it."""
    return 1 if percent is not None and 0 < percent < 1 else percent


def attributes_bytes(attributes: Attributes) -> int:
    """At least what they take on the wire."""
    return sum(
        _ATTRIBUTE_BYTES
        + len(name.encode())
        + (len(value.encode()) if isinstance(value, str) else _NUMBER_BYTES)
        for name, value in attributes.items()
    )


def event_bytes(event: Event) -> int:
    return _EVENT_BYTES + len(event.name) + attributes_bytes(event.attributes)


def resource_of(run: RunStart) -> Attributes:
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
        self._shared = wire_attributes(
            {
                **run.job.span_attributes,
                "gpu.scope": "simulated" if run.simulated else "container-visible-devices",
            }
        )
        self._ci_parent = Context(run.parent.trace_id, run.parent.span_id) if run.parent else None
        self._is_nested = bool(run.parent and not run.parent.link_only)
        self._trace_state = run.parent.trace_state if run.parent and self._is_nested else None
        own_root = Context(self._trace_id(0), self._span_id("job", 0))
        self._anchor = self._ci_parent if self._ci_parent and self._is_nested else own_root

    def make(
        self,
        kind: str,
        serial: int,
        trace: int,
        times_ns: tuple[int, int],
        attributes: RawAttributes,
        events: Sequence[Event] = (),
    ) -> Span:
        """`serial` tells it from the run's others of its kind. `trace` is 0 until the budget is spent."""
        context = Context(
            self._trace_id(trace) if trace else self._anchor.trace_id, self._span_id(kind, serial)
        )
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
        return f"{(self._seed + trace * _ODD_STRIDE) % (1 << 128) or 1:032x}"

    def _span_id(self, kind: str, serial: int) -> str:
        step = 1 + serial * len(_KINDS) + list(_KINDS).index(kind)
        return f"{((self._seed >> 64) + self._seed + step * _ODD_STRIDE) % (1 << 64) or 1:016x}"
