"""The arguments of a call in Qwen's XML. A value is written without quotes, so only its schema can give its type."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_MAX_VISITS = 100  # of subschemas for one argument, since references can form a cycle
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints values as Python does
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# A string that has one of these is written as JSON where a call is enforced, since llguidance enforces them only so.
_NEEDS_QUOTES = ("pattern", "format", "allOf", "anyOf", "oneOf", "$ref", "not", "if")


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return the schemas of which a value must fit one, with references followed and unions taken apart."""
    found: list[Schema] = []
    pending = [schema]
    while pending and len(found) + len(pending) < _MAX_VISITS:
        each = follow_references(pending.pop(), root)
        key = next((key for key in ("anyOf", "oneOf") if isinstance(each.get(key), list)), None)
        if key and each.keys() & {*_NEEDS_QUOTES, "type", "enum", "const", "minLength", "maxLength"} == {key}:
            pending += each[key][:_MAX_VISITS]
            found.append({"enum": []})  # it admits nothing, and counts the visit
        else:
            found.append(each)
    return [{}] if pending else found


def follow_references(schema: object, root: Schema) -> Schema:
    """Return the schema that a local `$ref`, or an `allOf` of one schema, stands for."""
    for _ in range(_MAX_VISITS):
        if not isinstance(schema, Mapping):
            return {}
        target: Any = root
        match schema:
            case {"$ref": str(reference), **beside} if reference.startswith("#/"):
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
            case {"allOf": [target], **beside}:
                pass
            case _:
                return schema
        if not isinstance(target, Mapping) or (target.keys() & beside.keys()) - {"title", "description", "default"}:
            return schema
        schema = {**target, **beside}
    return {}


def type_names(schema: Schema) -> set[str]:
    """Return the JSON types that a schema names. An integer counts as a number."""
    match schema:
        case {"const": _} | {"enum": list()}:
            return set(map(_type_name, listed_values(schema)))
        case {"type": str(name)}:
            return {name.replace("integer", "number")}
        case {"type": list(names)}:
            return {str(name).replace("integer", "number") for name in names}
    return {"any"}


def listed_values(schema: Schema) -> list[Any]:
    """Return the values of a schema's `const` or `enum` that fit its `type`."""
    values = [schema["const"]] if "const" in schema else schema["enum"]
    names = type_names({"type": schema.get("type")})
    return [value for value in values if names & {_type_name(value), "any"}]


def is_plain_text(schemas: list[Schema]) -> bool:
    """Tell whether a value of these alternatives is a string that is written as it is, or else null."""
    names = set[str]().union(*map(type_names, schemas))
    return names - {"null"} == {"string"} and not any(key in each for each in schemas for key in _NEEDS_QUOTES)


def schemas_of(key: str, parameters: Schema) -> list[Schema]:
    """Return the alternatives of a tool's argument."""
    root = follow_references(parameters, parameters)
    listed = root["properties"] if isinstance(root.get("properties"), Mapping) else {}
    return alternatives(listed.get(key, root.get("additionalProperties")), parameters)


def read_value(text: str, schemas: list[Schema]) -> object:
    """Return the value of an argument with these alternatives. Text that does not fit their types stays text."""
    names = set[str]().union(*map(type_names, schemas))
    if is_plain_text(schemas):
        return None if "null" in names and text in ("null", "None") else text
    try:
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text), strict=False, parse_constant=str)
    except ValueError:
        return text
    return text if "string" in names and not names & {_type_name(value), "any"} else value


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")
