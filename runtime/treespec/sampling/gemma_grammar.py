"""Writing the Lark grammar of a JSON schema in the syntax of Gemma 4's arguments.

Objects, lists and plain strings are written as the model knows them. Any other part of a schema, such as a string with
a pattern, is enforced as JSON, which the parser reads too.
"""

import json
import math
from collections.abc import Callable, Mapping

from treespec.text.gemma_arguments import BARE_KEY
from treespec.text.xml_arguments import Schema, listed_values

_ANNOTATIONS = {"$defs", "$schema", "title", "description", "default", "examples"}
# The keywords that can be enforced in this syntax, by the type that they apply to.
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
}
_RANGES = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))
_ALL_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_MAX_COUNT = 1000  # a larger bound on a length is left to JSON's grammar
_ANY_KEY = r'/[^\s:,{}\[\]"<]([^:,{}\[\]"<]*[^\s:,{}\[\]"<])?/'


class GemmaGrammar:
    """Adds the rules of one tool's arguments to `rules`."""

    def __init__(self, root: Schema, rules: dict[str, str], quote_id: int, as_json: Callable[[Schema], str]) -> None:
        """`root` comes from `enforceable_schema`, and `as_json` gives the rule of a part of it in JSON."""
        self._root, self._rules, self._quote, self._as_json = root, rules, f"<[{quote_id}]>", as_json
        self._added: dict[str, str] = {}
        self._names: dict[str, str] = {}  # of the rules, by their schema's text
        self._pending: list[tuple[str, Schema]] = []

    def write(self) -> str:
        """Return the arguments' rule."""
        start = self._name_of(self._root)
        while self._pending:  # references can form long chains and cycles
            name, schema = self._pending.pop()
            if _contradicts_itself(schema):  # only JSON's grammar can leave out a part that nothing fits
                return self._as_json(self._root)
            self._added[name] = self._value(schema)
        self._rules |= self._added
        return start

    def _name_of(self, schema: object) -> str:
        known = schema if isinstance(schema, Mapping) else {}
        known = {key: value for key, value in known.items() if key not in _ANNOTATIONS}
        if (text := json.dumps(known)) not in self._names:
            self._names[text] = self._add("")
            self._pending.append((self._names[text], known))
        return self._names[text]

    def _add(self, rule: str) -> str:
        self._added[name := f"value{len(self._rules) + len(self._added)}"] = rule
        return name

    def _value(self, schema: Schema) -> str:
        keys = set(schema)
        if keys == {"$ref"}:
            name = schema["$ref"].removeprefix("#/$defs/")
            return self._name_of(self._root if name == "#" else self._root["$defs"][name])
        if keys == {"anyOf"}:
            return " | ".join(self._name_of(each) for each in schema["anyOf"] if each is not False)
        if keys - {"type"} in ({"enum"}, {"const"}) and (values := listed_values(schema)):
            return " | ".join(map(self._constant, values))
        if not keys <= {"type"}.union(*_KEYWORDS.values()) or _has_large_count(schema):
            return self._as_json(schema)
        types = schema.get("type", _ALL_TYPES)
        writers = {"object": self._object, "array": self._array, "string": self._string}
        return " | ".join(
            writers[each](schema) if each in writers else self._as_json({"type": each})
            for each in ([types] if isinstance(types, str) else types)
        )

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            return f"{self._quote} {_literal(value) if value else ''} {self._quote}"
        return self._as_json({"const": value})

    def _string(self, schema: Schema) -> str:
        return f"{self._quote} /(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/ {self._quote}"

    def _array(self, schema: Schema) -> str:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._name_of(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"?" * (not fewest)} "]"'

    def _object(self, schema: Schema) -> str:
        """Return the rule of the listed properties, in the sorted order in which the template shows them."""
        others, required = schema.get("additionalProperties", True), set(schema.get("required", ()))
        listed = dict.fromkeys(required, others) | schema.get("properties", {})
        if not listed and others is not False:
            member = f'({_ANY_KEY} | {self._string({})}) ":" {self._name_of(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first = rest = '"}"'  # the rules from a property on, if none has been written and if one has
        for key in sorted((key for key in listed if listed[key] is not False), key=_order, reverse=True):
            name = _literal(f"{key}:") if BARE_KEY.fullmatch(key) else f'{self._constant(key)} ":"'
            member, is_optional = f"{name} {self._name_of(listed[key])} {rest}", key not in required
            first = self._add(member + f" | {first}" * is_optional)
            rest = self._add(f'"," {member}' + f" | {rest}" * is_optional)
        return f'"{{" {first}'


def _contradicts_itself(schema: Schema) -> bool:
    properties, others = schema.get("properties", {}), schema.get("additionalProperties")
    return (
        any(schema.get(low, -math.inf) > schema.get(high, math.inf) for low, high in _RANGES)
        or any(properties.get(key, others) is False for key in schema.get("required", ()))
        or (schema.get("items") is False and schema.get("minItems", 0) > len(schema.get("prefixItems", ())))
    )


def _has_large_count(schema: Schema) -> bool:
    return any(value > _MAX_COUNT for key, value in schema.items() if key.startswith(("min", "max")))


def _order(key: str) -> tuple[str, str]:
    return key.lower(), key


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
