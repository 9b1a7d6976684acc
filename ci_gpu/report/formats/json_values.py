"""Typed values to JSON and back, by their annotations. A field in `_ns` is a key in `_s`.

Any tool may have rewritten the JSON. What is null or absent is None, or else the empty value of its type.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import inf, isfinite
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, is_typeddict

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.limits import TooLarge

_MAX_ITEMS = 100_000  # an empty object is 3 bytes of text, and can become 1 KiB
_TOO_LARGE = 1 << 63
_UNKNOWN = (None, "", "NaN", inf, -inf)
_Convert = Callable[[Any], Any]


class WrongType(UserError):
    """Its message gains the path to the value on the way out."""


def to_json(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {
            key: item if type(item := value[place]) is str or item is None else convert(item)
            for place, key, convert in _writers(value.__class__)
        }
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return round(value, 3) if isinstance(value, float) else value


def to_seconds(time_ns: Any) -> Any:
    if isinstance(time_ns, Mapping):
        return {key: to_seconds(item) for key, item in time_ns.items()}
    return round(time_ns / NS_PER_S, 3)


def from_json(annotation: Any, value: object, path: str) -> Any:
    """Raises WrongType."""
    return _at(path, _reader(annotation, False), value)


@cache
def _published(kind: Any) -> list[tuple[int, str, str, Any]]:
    """The place, name, key and annotation of each field that is in the JSON."""
    return [
        (place, name, name.replace("_ns", "_s"), annotation)
        for place, (name, annotation) in enumerate(kind.__annotations__.items())
        if get_origin(annotation) is not Annotated
    ]


@cache
def _writers(kind: Any) -> list[tuple[int, str, _Convert]]:
    return [(place, key, to_json if key == name else to_seconds) for place, name, key, _ in _published(kind)]


@cache
def _reader(annotation: Any, is_time: bool) -> _Convert:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if NoneType in arguments:
        read = _reader(arguments[0], is_time)
        return lambda value: None if value in _UNKNOWN or value != value else read(value)
    if origin in (tuple, Sequence):
        return partial(_items, _reader(arguments[0], is_time))
    if origin in (Mapping, dict):
        return lambda value: {k: _reader(arguments[1], is_time)(v) for k, v in _object(value).items()}
    if hasattr(annotation, "_fields"):
        return _fields_reader(annotation)
    if annotation is int:
        return _nanoseconds if is_time else lambda value: round(_number(value))
    if annotation is bool:
        return lambda value: _text(value).lower() in ("true", "1")
    if annotation is float:
        return _number
    if is_typeddict(annotation):
        return partial(_known_members, annotation)
    assert annotation is str or origin is Literal
    return _text


def _known_members(kind: Any, value: object) -> dict[str, Any]:
    """Of a TypedDict, in which a key that is unknown is left out."""
    types = kind.__annotations__
    return {
        key: from_json(types[key], item, f".{key}")
        for key, item in _object(value).items()
        if key in types and item is not None
    }


def _fields_reader(kind: Any) -> _Convert:
    readers = [(name, key, _reader(annotation, key != name)) for _, name, key, annotation in _published(kind)]
    if_absent = {name: convert(None) for name, _, convert in readers}

    def read(value: object) -> Any:
        get = _object(value).get
        fields = if_absent.copy()
        for name, key, convert in readers:
            if (item := get(key)) is not None:
                try:  # not `_at`, as a call for each member slows `rank` down
                    fields[name] = convert(item)
                except WrongType as error:
                    raise WrongType(f".{key}{error}") from None
        return kind(**fields)

    return read


def _at(step: str, convert: _Convert, value: object) -> Any:
    try:
        return convert(value)
    except WrongType as error:
        raise WrongType(f"{step}{error}") from None


def _items(convert: _Convert, value: object) -> tuple[Any, ...]:
    """PowerShell writes a list of one as the item alone."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    if len(items) > _MAX_ITEMS:
        raise TooLarge(f"a list in it has over {_MAX_ITEMS:,} items")
    return tuple(_at(f"[{place}]", convert, item) for place, item in enumerate(items))


def _object(value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise WrongType(" is not a JSON object")
    return value or {}


def _nanoseconds(value: object) -> int:
    if (seconds := _number(value)) < 0:
        raise WrongType(" is not a number of a possible size")
    return round(seconds * NS_PER_S)


def _number(value: Any) -> float:
    """Some tools write large numbers as text, and unknown as NaN."""
    if type(value) in (int, float) and -_TOO_LARGE < value < _TOO_LARGE:
        return float(value)
    if value is None or value == "":
        return 0
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise WrongType(" is not a number") from None
    if isfinite(number) and (isinstance(value, bool) or abs(number) >= _TOO_LARGE):
        raise WrongType(" is not a number of a possible size")
    return number if isfinite(number) else 0


def _text(value: object) -> str:
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, dict | list):
        raise WrongType(" is not text")
    return "" if value is None else str(value).encode(errors="replace").decode()
