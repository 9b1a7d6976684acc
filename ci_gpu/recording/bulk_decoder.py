"""A fast path for reading a whole recording: msgspec decodes the frequent records in under half the time.

It takes only lines whose values have exactly the declared types. `codec.decode` gets every other line, so the
results are the same.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec
from msgspec.structs import astuple

from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import ChildMemory, Mark, MemoryReads, Processes, Sample
from ci_gpu.recording.codec import Entry, decode, is_intact

_KINDS = {
    "sample": Sample,
    "mark": Mark,
    "processes": Processes,
    "memory": MemoryReads,
    "childmemory": ChildMemory,
}
_new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class _Shape(NamedTuple):
    """How the values of one annotation are read."""

    json_type: Any  # the type that msgspec decodes
    convert: Callable[[Any], Any] | None = None  # None if what msgspec returns needs no conversion


def decode_in_bulk(line: bytes) -> Entry | None:
    """Returns the same as `codec.decode`."""
    if not is_intact(line.rstrip()):
        return decode(line)
    try:
        parsed = _parse(line)
    except (ValueError, RecursionError):
        return decode(line)
    entry: Entry = _new_tuple(Entry, (parsed.n, _CONVERTERS[type(parsed)](parsed)))
    return entry


def _shape(annotation: Any) -> _Shape:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _shape(arguments[0])
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        shape = _shape(arguments[0])
        return _Shape(shape.json_type | None, shape.convert)
    if origin is Literal:  # Accept any string, because a later release may add values.
        return _Shape(str)
    if origin is tuple:
        return _tuple_shape(_shape(arguments[0]))
    if annotation is float:
        return _Shape(int | float)  # so that a whole number stays an int
    if annotation is Reading:
        return _Shape(_reading_type())
    if hasattr(annotation, "_fields"):
        return _object_shape(annotation)
    assert annotation in (int, str, bool, Mapping[str, int]), annotation
    return _Shape(annotation)


def _tuple_shape(item: _Shape) -> _Shape:
    json_type = tuple[item.json_type, ...]  # type: ignore[name-defined]
    convert_item = item.convert
    if convert_item is None:
        return _Shape(json_type)
    return _Shape(json_type, lambda items: tuple(map(convert_item, items)))


def _reading_type() -> type:
    """Makes a subclass of Reading that has msgspec's types as its annotations. It saves copying each one."""
    json_types = {name: _shape(annotation).json_type for name, annotation in Reading.__annotations__.items()}
    return type("Reading", (Reading,), {"__slots__": (), "__annotations__": json_types})


def _row_type(kind: Any, names: tuple[str, ...]) -> Any:
    """Makes msgspec's type for a JSON list of these fields, which must be plain values or tuples of them."""
    fields = [(name, _shape(kind.__annotations__[name]).json_type) for name in names]
    row_type: Any = NamedTuple(kind.__name__, fields)  # type: ignore[misc]
    row_type._field_defaults = kind._field_defaults
    return row_type


def _object_shape(kind: Any, line_type: str | None = None) -> _Shape:
    """The shape of a NamedTuple that is written as a JSON object. With a `line_type`, it is a whole line."""
    shapes = [_shape(annotation) for annotation in kind.__annotations__.values()]
    fields = [
        (name, shape.json_type, kind._field_defaults.get(name, msgspec.NODEFAULT))
        for name, shape in zip(kind._fields, shapes, strict=True)
    ]
    nested = [(position, shape.convert) for position, shape in enumerate(shapes) if shape.convert]
    field_count = len(fields)

    def convert_flat(parsed: msgspec.Struct) -> Any:
        return _new_tuple(kind, astuple(parsed)[:field_count])

    def convert_nested(parsed: msgspec.Struct) -> Any:
        values = list(astuple(parsed)[:field_count])
        for position, convert_field in nested:
            if values[position]:
                values[position] = convert_field(values[position])
        return _new_tuple(kind, values)

    convert = convert_nested if nested else convert_flat
    if line_type is None:
        return _Shape(msgspec.defstruct(kind.__name__, fields, kw_only=True), convert)
    return _Shape(_line_struct(line_type, fields), convert)


def _host_shape() -> _Shape:
    fields = [("time_ns", int), ("values", _row_type(HostSample, HostSample._fields[1:]))]
    return _Shape(
        _line_struct("host", fields), lambda parsed: _new_tuple(HostSample, (parsed.time_ns, *parsed.values))
    )


def _line_struct(line_type: str, fields: list[Any]) -> type:
    return msgspec.defstruct(line_type, [*fields, ("n", int)], tag=line_type, kw_only=True)


_LINES = [_host_shape(), *(_object_shape(kind, line_type) for line_type, kind in _KINDS.items())]
_CONVERTERS: dict[type, Any] = dict(_LINES)
_parse: Callable[[bytes], Any] = msgspec.json.Decoder(reduce(or_, _CONVERTERS)).decode
