"""Turns the JSON of a recording's line into a record, and checks each value against its annotation.

A reader raises TypeError or ValueError for a value of the wrong type, and the line then counts as damaged.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from math import isfinite
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, is_typeddict

from ci_gpu.model.metrics import Reading

_Read = Callable[[Any], Any]
_new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class _Field(NamedTuple):
    """How the values of one annotation are read."""

    plain_types: frozenset[type]  # Values of these types are accepted as they are, which saves a call.
    convert: _Read  # Converts or rejects a value of any other type.

    def read(self, value: Any) -> Any:
        return value if type(value) in self.plain_types else self.convert(value)


def object_reader(kind: Any) -> _Read:
    """Returns a function that builds a NamedTuple of this kind from a JSON object.

    Unknown keys are ignored, so that a later release can add a field.
    """
    fields: list[tuple[str, frozenset[type], _Read]] = []
    defaults = kind._field_defaults

    def read(members: Any) -> Any:
        if not fields:  # Worked out on first use, since most processes read few kinds or none.
            fields[:] = [(name, *_field(annotation)) for name, annotation in kind.__annotations__.items()]
        _require(dict, members)
        values = []
        for name, plain_types, convert in fields:
            if name in members:
                value = members[name]
                values.append(value if type(value) in plain_types else convert(value))
            elif name in defaults:  # written before the field was added
                values.append(defaults[name])
            else:
                raise ValueError(f"it lacks {name}")
        return _new_tuple(kind, values)

    return read


def row_reader(kind: Any) -> _Read:
    """Returns a function that makes a NamedTuple of this kind from a JSON list.

    The list may be shorter or longer, as when an earlier or a later release wrote it.
    """
    fields = [_field(annotation) for annotation in kind.__annotations__.values()]
    plain_types = [field.plain_types for field in fields]
    defaults = [kind._field_defaults.get(name) for name in kind._fields]
    least_length = len(fields) - len(kind._field_defaults)

    def read(row: Any) -> Any:
        if type(row) is not list or len(row) < least_length:
            raise TypeError("expected a row")
        del row[len(fields) :]
        for column, value in enumerate(row):
            if type(value) not in plain_types[column]:
                row[column] = fields[column].convert(value)
        return _new_tuple(kind, row + defaults[len(row) :])

    return read


def _field(annotation: Any) -> _Field:
    """Works out how to read the values of a field with this annotation."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _field(arguments[0])
    if origin in (Union, UnionType):
        choices = [_field(argument) for argument in arguments]
        plain_types = frozenset().union(*(choice.plain_types for choice in choices))
        return _Field(plain_types, choices[0].convert)  # the other choices are scalars or None
    if origin is Literal:  # Accept any string, because a later release may add values.
        return _field(str)
    if annotation is int:
        return _Field(frozenset({int}), _rounded)
    if annotation is float:
        return _Field(frozenset({int, float}), _refuse)
    if annotation in (str, bool, NoneType):
        return _Field(frozenset({annotation}), _refuse)
    return _Field(frozenset(), _container_reader(annotation))


def _container_reader(annotation: Any) -> _Read:
    """Returns a reader for a tuple, a mapping, a TypedDict or a NamedTuple."""
    origin = get_origin(annotation)
    if origin is tuple:
        return partial(_items, _field(get_args(annotation)[0]))
    if origin in (Mapping, dict):
        return partial(_members, _field(get_args(annotation)[1]))
    if is_typeddict(annotation):
        fields = {key: _field(member) for key, member in annotation.__annotations__.items()}
        return partial(_typed_members, fields)
    return row_reader(annotation) if annotation is Reading else object_reader(annotation)


def _items(field: _Field, items: Any) -> tuple[Any, ...]:
    if items == []:  # as in nearly every reading
        return ()
    _require(list, items)
    read = field.read if field.plain_types else field.convert  # saves a call for each reading
    return tuple(map(read, items))


def _members(field: _Field, members: Any) -> dict[str, Any]:
    _require(dict, members)
    return {key: field.read(value) for key, value in members.items()}


def _typed_members(fields: Mapping[str, _Field], members: Any) -> dict[str, Any]:
    """Reads a TypedDict, dropping values of the wrong type.

    One bad value in a device's inventory must not invalidate the whole list of devices.
    """
    _require(dict, members)
    kept = {}
    for key, value in members.items():
        with contextlib.suppress(TypeError):
            kept[key] = fields.get(key, _ANY_SCALAR).read(value)
    return kept


def _rounded(value: Any) -> int:
    """Rounds an integer field that was recorded as a float, as a rate or a vendor's value may be."""
    if type(value) is not float or not isfinite(value):
        _refuse(value)
    return round(value)


def _require(kind: type, value: object) -> None:
    if type(value) is not kind:
        _refuse(value)


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} does not belong here")


_ANY_SCALAR = _Field(frozenset({str, int, float, bool}), _refuse)  # for a key that a later release added
