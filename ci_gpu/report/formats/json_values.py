"""Turns parsed JSON back into the named tuples that `json_writer` wrote, by their annotations.

msgspec checks the types. Another tool may have rewritten the JSON, so a number may be a string, and a
one-item list may be the bare item. A null or absent value becomes the field's default if there is one, None
if the field is optional, and otherwise the empty value of its type.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, is_typeddict

import msgspec

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.formats.json_writer import json_fields

_MAX_ITEMS = 100_000  # per list; an empty object is 3 bytes of text, but can take 1 KiB once parsed
_TOO_LARGE = 2.0**63
_Number = Annotated[float, msgspec.Meta(gt=-_TOO_LARGE, lt=_TOO_LARGE)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=_TOO_LARGE)]


class WrongType(UserError):
    """A value in a JSON file is not of the type that belongs there."""


class _Conversion(NamedTuple):
    """How the values of one annotation are read."""

    json_type: Any  # the type that msgspec validates the JSON against
    convert: Callable[[Any], Any]  # converts a validated, non-null value
    if_null: object  # the result for a null or absent value

    def apply(self, checked: object) -> Any:
        return self.if_null if checked is None else self.convert(checked)


_TIME = _Conversion(_Seconds, lambda seconds: round(seconds * NS_PER_S), 0)
_SCALARS = {
    int: _Conversion(_Number, round, 0),
    float: _Conversion(_Number, float, 0),
    bool: _Conversion(bool, bool, False),
    str: _Conversion(str | int | float | bool, str, ""),
}


def from_json(annotation: Any, value: object, where: str) -> Any:
    """Converts parsed JSON to the annotated type. Raises WrongType, whose message names `where`."""
    conversion = _conversion(annotation, False)
    if value is None:
        return conversion.if_null
    return conversion.convert(_checked(value, conversion, where))


def as_list(checked: object) -> list[Any]:
    """Returns a list's items. PowerShell replaces a list that has one item with the item."""
    return checked if isinstance(checked, list) else [checked]


class ObjectReader:
    """Reads one kind of named tuple in two steps, so that the caller can see which members were null.

    The first step returns a struct with an attribute for each JSON key. Fields named in `left_out` stay
    empty, at any depth, which saves converting them.
    """

    def __init__(self, kind: type, left_out: frozenset[str] = frozenset()) -> None:
        self._conversion = _conversion(kind, False, left_out)
        self._decoder = msgspec.json.Decoder(self._conversion.json_type, strict=False)

    def check(self, members: object, where: str) -> Any:
        """Checks the types of parsed JSON. Raises WrongType, whose message names `where`."""
        return _checked(members, self._conversion, where)

    def parse(self, data: bytes) -> Any:
        """Parses standard JSON and checks its types. Raises ValueError."""
        return self._decoder.decode(data)

    def convert(self, checked: object) -> Any:
        """Makes the named tuple from the result of `check` or `parse`."""
        return self._conversion.convert(checked)


def _checked(value: object, conversion: _Conversion, where: str) -> Any:
    try:
        return msgspec.convert(value, conversion.json_type, strict=False)
    except msgspec.ValidationError as error:
        raise WrongType(f"in {where}: {error}") from None


@cache
def _conversion(annotation: Any, is_time: bool, left_out: frozenset[str] = frozenset()) -> _Conversion:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _conversion(arguments[0], is_time, left_out)
    if NoneType in arguments:
        return _conversion(arguments[0], is_time, left_out)._replace(if_null=None)
    if origin in (tuple, Sequence):
        return _to_tuple(_conversion(arguments[0], is_time, left_out))
    if origin in (Mapping, dict):
        return _to_dict(_conversion(arguments[1], is_time, left_out))
    if origin is Literal:  # accept any string, since a later release may add values
        return _SCALARS[str]
    if is_typeddict(annotation):
        return _to_typed_dict(annotation)
    if hasattr(annotation, "_fields"):
        return _to_named_tuple(annotation, left_out)
    return _TIME if is_time else _SCALARS[annotation]


def _to_tuple(item: _Conversion) -> _Conversion:
    def convert(checked: object) -> tuple[object, ...]:
        return tuple(map(item.apply, as_list(checked)))

    item_type = item.json_type
    list_type: Any = Annotated[list[item_type | None], msgspec.Meta(max_length=_MAX_ITEMS)]  # type: ignore[valid-type]
    return _Conversion(list_type | item_type, convert, ())


def _to_dict(item: _Conversion) -> _Conversion:
    def convert(checked: dict[str, object]) -> dict[str, object]:
        return {key: item.apply(value) for key, value in checked.items()}

    item_type = item.json_type
    return _Conversion(dict[str, item_type | None], convert, {})  # type: ignore[valid-type]


def _to_typed_dict(kind: type) -> _Conversion:
    """Builds the conversion for a TypedDict. Keys with null values are omitted."""
    by_key = {key: _conversion(annotation, False) for key, annotation in kind.__annotations__.items()}

    def convert(checked: msgspec.Struct) -> dict[str, object]:
        members = msgspec.structs.asdict(checked).items()
        return {key: by_key[key].convert(value) for key, value in members if value is not None}

    return _Conversion(_object_type(kind, by_key), convert, {})


def _to_named_tuple(kind: Any, left_out: frozenset[str]) -> _Conversion:
    """Builds the conversion for a named tuple. A null or absent field gets its default, if it has one."""
    fields = json_fields(kind)
    by_key = {field.key: _conversion(field.annotation, field.is_time, left_out) for field in fields}
    without_default = [field for field in fields if field.name not in kind._field_defaults]
    empty = kind(**{field.name: by_key[field.key].if_null for field in without_default})
    converters = [
        (index, field.position, by_key[field.key].convert)
        for index, field in enumerate(fields)
        if field.name not in left_out
    ]

    def convert(checked: msgspec.Struct) -> object:
        values = list(empty)
        members = msgspec.structs.astuple(checked)
        for index, position, convert_field in converters:
            value = members[index]
            if value is not None:
                values[position] = convert_field(value)
        return tuple.__new__(kind, values)  # faster than `kind._make`

    return _Conversion(_object_type(kind, by_key), convert, empty)


def _object_type(kind: type, by_key: Mapping[str, _Conversion]) -> type:
    """Makes msgspec's type for a JSON object in which each of these keys may be null or absent."""
    members = [(key, conversion.json_type | None, None) for key, conversion in by_key.items()]
    return msgspec.defstruct(kind.__name__, members, gc=False)  # JSON has no cycles
