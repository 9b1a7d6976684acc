"""Writes named tuples as JSON, by their annotations. A field in `_ns` becomes a key in `_s`."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import compress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TextIO, Union, get_args, get_origin

from ci_gpu.model.plain_text import plain_json
from ci_gpu.model.units import NS_PER_S

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class JsonField(NamedTuple):
    """A field of a named tuple, and its key in JSON."""

    position: int  # the field's index in the tuple
    name: str
    key: str
    annotation: Any

    @property
    def is_time(self) -> bool:
        """Whether the field is a time: nanoseconds in Python, and seconds in JSON."""
        return self.key != self.name


def json_fields(kind: type) -> list[JsonField]:
    """Lists the fields of a named tuple that appear in JSON: all except those marked `Internal`."""
    return [
        JsonField(position, name, name.replace("_ns", "_s"), annotation)
        for position, (name, annotation) in enumerate(kind.__annotations__.items())
        if "internal" not in _markers(annotation)
    ]


def to_json(value: Any) -> Any:
    """Converts a value to JSON-compatible dicts, lists and rounded numbers."""
    if isinstance(value, float):
        return round(value, 3)
    if hasattr(value, "_fields"):
        return _object_writer(value.__class__)(value)
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return value


def to_seconds(time_ns: int) -> float:
    """Converts a time to seconds, rounded as it is in JSON."""
    return round(time_ns / NS_PER_S, 3)


def write_object(members: Mapping[str, object], stream: TextIO) -> None:
    """Writes a JSON object with a line for each key, and for each item of a list.

    A long list can be passed as an iterator, so that the whole list is never in memory.
    """
    separator = "{"
    for key, value in members.items():
        stream.write(f'{separator}\n  "{key}": ')
        if isinstance(value, list | Iterator):
            _write_list(iter(value), stream)
        else:
            stream.write(plain_json(_encode(value)))
        separator = ","
    stream.write("\n}\n")


def _markers(annotation: object) -> tuple[object, ...]:
    return get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()


def _write_list(items: Iterator[object], stream: TextIO) -> None:
    separator = "["
    for item in items:
        stream.write(f"{separator}\n    {plain_json(_encode(item))}")
        separator = ","
    stream.write("[]" if separator == "[" else "\n  ]")


@cache
def _object_writer(kind: type) -> Callable[[Any], dict[str, object]]:
    """Makes the converter of one kind of named tuple. It saves a look at the fields that are plain."""
    fields = {field.position: field for field in json_fields(kind)}
    keys = [field.key for field in fields.values()]
    is_written = [position in fields for position in range(len(kind.__annotations__))]
    converters = [
        (field.key, _times_to_json if field.is_time else to_json)
        for field in fields.values()
        if field.is_time or not _is_plain(field.annotation)
    ]

    def convert(value: tuple[object, ...]) -> dict[str, object]:
        members: dict[str, Any] = dict(zip(keys, compress(value, is_written), strict=True))
        for key, convert_field in converters:
            if members[key] is not None:
                members[key] = convert_field(members[key])
        return members

    return convert


def _is_plain(annotation: object) -> bool:
    """Whether every value of this type is written as it is."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _is_plain(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return all(map(_is_plain, get_args(annotation)))
    return origin is Literal or annotation in (NoneType, str, int, bool)


def _times_to_json(time_ns: int | tuple[int, ...] | Mapping[str, int]) -> object:
    if isinstance(time_ns, int | float):
        return to_seconds(time_ns)
    if isinstance(time_ns, tuple):
        return list(map(to_seconds, time_ns))
    return {key: to_seconds(item) for key, item in time_ns.items()}
