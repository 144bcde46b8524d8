"""Resolves a JSON schema's references, and copies it without the keywords that do not constrain a reply."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from treespec.sampling.format_limits import NESTING, REFERENCE_DEPTH, SUBSCHEMAS, VALUES, Budget
from treespec.sampling.matcher import refusal

Schema: TypeAlias = dict[str, Any] | bool
Definitions: TypeAlias = dict[str, Schema]

ROOT = "#"
UNSUPPORTED = frozenset(
    {"not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)
# In a schema that names an earlier draft, these are annotations.
_FIRST_DRAFT = dict.fromkeys(UNSUPPORTED - {"not", "uniqueItems", "dependencies"}, 8) | {
    "if": 7,
    "contains": 6,
    "propertyNames": 6,
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
KEYWORDS_OF = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {*BOUNDS, "multipleOf"},
    "integer": {*BOUNDS, "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
    | {"minProperties", "maxProperties"},
}
_TYPED_KEYWORDS = frozenset().union(*KEYWORDS_OF.values())
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
# Any other format is an annotation.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LIST = (list, tuple)
_VALUE_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys([*UNSUPPORTED, *_ONE_SCHEMA, "const"], object),
    **dict.fromkeys([*_SCHEMA_LISTS, "enum", "required"], _LIST),
    **dict.fromkeys(_SCHEMA_MAPS, Mapping),
    **dict.fromkeys([*BOUNDS, *COUNTS, "multipleOf"], (int, float)),
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    "type": (str, *_LIST),
}
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", dict: "object", type(None): "null"}
_BASE_URI = "file:///"  # any scheme with paths will do. Nothing is ever fetched


def map_subschemas(schema: Mapping[str, Any], function: Callable[[Any], object]) -> dict[str, Any]:
    """Return a copy in which each direct subschema is replaced by the function's result."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            copy[keyword] = function(value)
        elif keyword in _SCHEMA_LISTS:
            copy[keyword] = list(map(function, value))
        elif keyword in _SCHEMA_MAPS:
            copy[keyword] = dict(zip(map(str, value), map(function, value.values()), strict=True))
    return copy


def subschemas(schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield a schema and all those inside it, except `true` and `false`."""
    pending = [schema]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            map_subschemas(schema, pending.append)


def types_of(schema: Mapping[str, Any]) -> frozenset[str]:
    """Return the types that the `type` keyword admits. A number may be an integer."""
    named = schema.get("type", TYPES)
    types = frozenset([named] if isinstance(named, str) else named)
    return types | {"integer"} if "number" in types else types


def type_of(value: Any) -> str:
    """Return the JSON type of a value."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return next((name for kind, name in _TYPE_NAMES.items() if isinstance(value, kind)), "array")


def listed_values(schema: Mapping[str, Any]) -> list[Sequence[Any]]:
    """Return the lists of values that `enum` and `const` give."""
    return [schema[name] if name == "enum" else [schema[name]] for name in ("enum", "const") if name in schema]


def read_definitions(schema: Mapping[str, Any], budget: Budget) -> Definitions:
    """Return the schema and all that it refers to, by their new `$ref`s, in the keywords of draft 2020-12.

    Each definition follows those that it refers to, except in a cycle. The last one is `ROOT`.
    """
    return _Reader(schema, budget).read()


class _Reader:
    def __init__(self, root: Mapping[str, Any], budget: Budget) -> None:
        self._root, self._budget = root, budget
        draft = (
            re.search(r"json-schema.org/draft-0([467])", uri) if isinstance(uri := root.get("$schema"), str) else None
        )
        self._unknown = {name for name, first in _FIRST_DRAFT.items() if draft and int(draft[1]) < first}
        self._names = {id(root): ROOT}
        self._resources: dict[str, tuple[Any, str]] = {}  # by URI: a schema with an id or anchor, and the URI around it
        self._references: list[tuple[str, Any, str, int]] = []  # of the last copy: name, target, its base URI, depth

    def read(self) -> Definitions:
        definitions: Definitions = {}
        path: list[tuple[str, Schema, int, Iterator[tuple[str, Any, str, int]]]] = []
        seen: set[str] = set()

        def enter(name: str, target: Any, base: str, depth: int) -> None:
            REFERENCE_DEPTH.check(depth, self._budget.subject)
            seen.add(name)
            self._references = []
            path.append((name, self._copy(target, base, 1), depth, iter(self._references)))

        enter(ROOT, self._root, _BASE_URI, 0)
        while path:
            name, copy, depth, references = path[-1]
            if reference := next((each for each in references if each[0] not in seen), None):
                enter(*reference[:3], depth + reference[3])
            else:
                definitions[name] = copy
                path.pop()
        return definitions

    def _copy(self, schema: Any, base: str, depth: int) -> Schema:
        self._budget.spend(SUBSCHEMAS)
        NESTING.check(depth, self._budget.subject)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise refusal(self._budget.subject, f"it has a {type(schema).__name__} where a schema must be")
        base = _base_inside(schema, base)
        is_tuple = isinstance(schema.get("items"), _LIST)
        renamed = {"items": "prefixItems", "additionalItems": "items"} if is_tuple else {}
        kept: dict[str, Any] = {renamed.get(keyword) or keyword: value for keyword, value in schema.items()}
        kept = {
            keyword: value
            for keyword, value in kept.items()
            if keyword not in self._unknown and self._keeps(keyword, value, schema)
        }
        if "$ref" in kept:
            target, target_base = self._resolve(kept["$ref"], base)
            kept["$ref"] = self._names.setdefault(id(target), f"#/$defs/{len(self._names)}")
            self._references.append((kept["$ref"], target, target_base, depth))
        copy: Schema = map_subschemas(kept, lambda subschema: self._copy(subschema, base, depth + 1)) or True
        if kept.get("not") in (True, {}):
            copy = False
        return {"anyOf": [copy, {"type": "null"}]} if schema.get("nullable") is True else copy  # OpenAPI's keyword

    def _keeps(self, keyword: str, value: Any, schema: Mapping[str, Any]) -> bool:
        """Tell whether a keyword constrains the reply, and refuse a value that it cannot have."""
        if keyword not in _VALUE_TYPES or not _applies(keyword, schema) or _forbids_nothing(keyword, value, schema):
            return False
        if not isinstance(value, _VALUE_TYPES[keyword]) or not _is_in_range(keyword, value):
            shown = f" ({value!r:.60})" if isinstance(value, str | float | None) else ""
            raise refusal(self._budget.subject, f"its {keyword} has a wrong value{shown}")
        if keyword in ("enum", "const"):
            self._check_values(value if keyword == "enum" else [value])
        return True

    def _check_values(self, values: Any) -> None:
        depth = 0
        while values:
            self._budget.spend(VALUES, len(values))
            NESTING.check(depth := depth + 1, self._budget.subject)
            nested = (
                each.values() if isinstance(each, dict) else each for each in values if isinstance(each, (dict, *_LIST))
            )
            values = [value for each in nested for value in each]

    def _resolve(self, reference: str, base: str) -> tuple[Any, str]:
        """Return the target of a `$ref`, and the base URI around it."""
        address, _, fragment = reference.partition("#")
        uri, fragment = _join(base, address), unquote(fragment)
        is_pointer = fragment[:1] in ("", "/")
        try:
            if is_pointer and uri == _base_inside(self._root, _BASE_URI):
                target, base = self._root, _BASE_URI
            else:
                target, base = self._find_resource(uri if is_pointer else f"{uri}#{fragment}")
            for step in fragment.split("/")[1:] if is_pointer else ():
                base = _base_inside(target, base)
                target = target[int(step) if isinstance(target, _LIST) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            problem = "is to another document, and none is fetched" if address else "leads nowhere"
            raise refusal(self._budget.subject, f"the $ref {reference[:100]!r} {problem}") from None
        return target, base

    def _find_resource(self, uri: str) -> tuple[Any, str]:
        pending = [] if self._resources else [(self._root, _BASE_URI)]
        while pending:
            node, outer = pending.pop()
            if isinstance(node, Mapping):
                base = _base_inside(node, outer)
                self._budget.spend(SUBSCHEMAS, base != outer)
                self._resources.setdefault(base, (node, outer))
                for anchor in (node.get("$anchor"), node.get("$id"), node.get("id")):
                    if isinstance(anchor, str):
                        self._resources.setdefault(f"{base}#{anchor.removeprefix('#')}", (node, outer))
                pending += [(child, base) for child in node.values()]
            elif isinstance(node, _LIST):
                pending += [(child, outer) for child in node]
        return self._resources[uri]


def _applies(keyword: str, schema: Mapping[str, Any]) -> bool:
    """Tell whether a keyword is about the schema's type."""
    kind = schema.get("type")
    return keyword not in _TYPED_KEYWORDS or not isinstance(kind, str) or keyword in KEYWORDS_OF.get(kind, ())


def _forbids_nothing(keyword: str, value: Any, schema: Mapping[str, Any]) -> bool:
    match keyword:
        case "not":
            return value is False
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "if":
            return "then" not in schema and "else" not in schema
        case "unevaluatedItems" | "unevaluatedProperties" | "dependencies" | "dependentRequired" | "dependentSchemas":
            return value in (True, {})
        case "format":
            return isinstance(value, str) and value not in _FORMATS
    return False


def _is_in_range(keyword: str, value: Any) -> bool:
    if keyword == "type":
        names = [value] if isinstance(value, str) else value
        return all(isinstance(name, str) and name in TYPES for name in names) and len(set(names)) == len(names)
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if keyword in COUNTS:
        return not isinstance(value, bool) and value >= 0 and value % 1 == 0
    if keyword == "multipleOf":
        return not isinstance(value, bool) and 0 < abs(value) < math.inf
    return True


def _base_inside(schema: Any, base: str) -> str:
    """Return the URI against which the references inside a schema are resolved."""
    name = schema.get("$id") if isinstance(schema, Mapping) else None
    return _join(base, name) if isinstance(name, str) else base


def _join(base: str, address: str) -> str:
    try:
        # Every subschema's URI repeats those around it, so a long one would cost many times its length.
        return urldefrag(urljoin(base, address)).url[-500:] if address else base
    except ValueError:
        return address[-500:]
