"""Turning stored JSON back into dataclasses, checking every field against its annotation."""

import dataclasses
import types
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def parse_record(kind: type[Record], data: object) -> Record:
    """Build `kind` from JSON data, or raise a ValueError that names the field. Unknown keys are ignored."""
    return cast(Record, _parse(kind, data, ""))


def _parse(kind: Any, value: object, field: str) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _parse(arguments[0], value, field)
    if origin is Literal and value in arguments:
        return value
    if origin in (list, tuple) and isinstance(value, list):  # a tuple is always `tuple[X, ...]`
        return origin(_parse(arguments[0], item, field) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{field}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _parse_dataclass(kind, value, f"{field}." if field else "")
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{field} cannot be {value!r:.40}")


_hints_of = cache(get_type_hints)


def _parse_dataclass(kind: Any, data: dict[str, object], prefix: str) -> object:
    hints, values = _hints_of(kind), {}
    for field in dataclasses.fields(kind):
        if field.name in data:
            values[field.name] = _parse(hints[field.name], data[field.name], prefix + field.name)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    return kind(**values)
