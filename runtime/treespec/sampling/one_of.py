"""Proves that no reply can fit two options of a `oneOf`, which llguidance can then enforce as an `anyOf`."""

from collections.abc import Hashable, Iterator
from typing import Any

from treespec.sampling.format_limits import MERGED_SUBSCHEMAS, VALUES, Budget
from treespec.sampling.schema_references import Definitions, Schema, listed_values, type_of, types_of


def make_exclusive(options: list[Schema], definitions: Definitions, budget: Budget) -> bool:
    """Tell whether the options differ in type, in listed values, or in the values of a discriminating property.

    That property is made required where it is not. pydantic leaves it out of `required` when it has a default, and
    yet cannot validate an object without it.
    """

    def members(union: Schema) -> Iterator[dict[str, Any]]:
        """Yield schemas of which every value that fits this one fits at least one."""
        pending, seen = [union], set()
        while pending:
            budget.spend(MERGED_SUBSCHEMAS)
            if (schema := pending.pop()) is True:
                yield {}
            elif isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                inner = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[-1:]
                inner = [definitions[schema["$ref"]]] if "$ref" in schema else inner
                if inner and schema.keys().isdisjoint({"properties", "enum", "const"}):
                    pending += inner
                else:
                    yield schema

    def are_disjoint(groups: list[list[dict[str, Any]]], ignored_type: str | None = None) -> bool:
        """Tell whether the groups share no type, except where all of them list different values of it."""
        owners: dict[tuple[str, Hashable], int] = {}  # by type and value. `...` stands for every value
        by_type: dict[str, set[int]] = {}
        for index, group in enumerate(groups):
            for kind, value in (pair for member in group for pair in _values_of(member) if pair[0] != ignored_type):
                budget.spend(VALUES)
                by_type.setdefault(kind, set()).add(index)
                if owners.setdefault((kind, value), index) != index:
                    return False
        return all(len(by_type[kind]) == 1 for kind, value in owners if value is ...)

    groups = [list(members(option)) for option in options]
    if not are_disjoint(groups, ignored_type="object"):
        return False
    objects = [found for group in groups if (found := [each for each in group if ("object", ...) in _values_of(each)])]
    if len(objects) < 2:
        return True
    everyone = [member for group in objects for member in group]
    shared = [
        name
        for name in everyone[0].get("properties", ())
        if all(name in each.get("properties", ()) for each in everyone)
    ]
    for name in sorted(shared, key=lambda name: name not in everyone[0].get("required", ())):
        if are_disjoint([[tag for each in group for tag in members(each["properties"][name])] for group in objects]):
            for member in everyone:
                member["required"] = list(dict.fromkeys([*member.get("required", ()), name]))
            return True
    return False


def _values_of(schema: dict[str, Any]) -> Iterator[tuple[str, Hashable]]:
    """Yield the types and values that a schema may admit. Integers count as numbers."""
    lists = listed_values(schema)
    pairs = ((type_of(value), value) for value in lists[-1]) if lists else ((kind, ...) for kind in types_of(schema))
    for kind, value in pairs:
        yield kind.replace("integer", "number"), ... if kind in ("array", "object") else value
