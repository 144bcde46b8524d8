"""Measures a JSON schema as llguidance will expand it, before it sees it.

llguidance merges the parts of a schema by copying them, which can grow exponentially. It also writes out all forced
text at once, so a `$ref` cycle with no way out would take all the memory.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from treespec.sampling import format_limits as limits
from treespec.sampling.format_limits import Budget
from treespec.sampling.matcher import refusal
from treespec.sampling.regex_cost import measure_regex
from treespec.sampling.schema_references import (
    BOUNDS,
    COUNTS,
    KEYWORDS_OF,
    ROOT,
    TYPES,
    Definitions,
    Schema,
    listed_values,
    subschemas,
    type_of,
    types_of,
)

_Part = dict[str, Any]
_APPLICATORS = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
_CONTAINER_KEYWORDS = KEYWORDS_OF["array"] | KEYWORDS_OF["object"]
# What these take to compile, in parts of a regex.
_KEYWORD_PARTS = {"format": 25, "multipleOf": 25}
_SCALAR_PARTS, _INTERSECTION_PARTS = 8, 50


class SchemaCost:
    """Charges schemas to one request's budget."""

    def __init__(self, budget: Budget, is_satisfiable: Callable[[Schema], bool], is_exact: bool) -> None:
        """`is_satisfiable` decides for a small schema with no `$ref`.

        Without `is_exact`, which is quicker, constraints on one string or number are taken to agree. The sizes are
        right then, but the shortest value may be longer than it seems.
        """
        self._budget, self._is_satisfiable, self._is_exact = budget, is_satisfiable, is_exact
        self._definitions: Definitions = {}
        self._shortest: dict[str, float] = {}
        self._unknown_lengths = 0  # how often a `$ref` led to a definition that had no length yet
        self._squares = 0

    def charge(self, definitions: Definitions) -> None:
        """Refuse a schema that is past a limit, or that has a definition which no finite value fits."""
        self._definitions, self._shortest = definitions, dict.fromkeys(definitions, math.inf)
        pending = endless = list(definitions)
        while pending:
            pending = [name for name in pending if not self._settle(name)]
            before, endless = endless, [name for name in pending if self._shortest[name] == math.inf]
            if endless and endless == before:
                part = "it" if ROOT in endless else "one of its definitions"
                raise refusal(self._budget.subject, f"no value fits {part}, or a $ref cycle has no way out")

    def charge_unmerged(self, definitions: Definitions) -> None:
        """Charge each string and number as it is written. They are tried alone, even where merging rules them out."""
        for schema in (each for definition in definitions.values() for each in subschemas(definition)):
            for kind in ("string", "number"):
                if not KEYWORDS_OF[kind].isdisjoint(schema):
                    self._measure_scalar([schema], kind, {})
            for pattern in schema.get("patternProperties", ()):
                self._measure_scalar([{"pattern": pattern}], "string", {})

    def _may_fit(self, schema: Schema) -> bool:
        return not self._is_exact or self._is_satisfiable(schema)

    def _settle(self, name: str) -> bool:
        """Measure a definition, and tell whether it and all that it refers to have a length."""
        before = self._unknown_lengths
        self._shortest[name] = self._measure([self._definitions[name]], 0)
        return self._unknown_lengths == before and self._shortest[name] < math.inf

    def _measure(self, schemas: Sequence[Schema], depth: int) -> float:
        """Charge the intersection of some schemas, and return about how many bytes its shortest value has."""
        limits.MERGED_NESTING.check(depth, self._budget.subject)
        parts: list[_Part] = []
        choices: list[_Part] = []
        references: list[str] = []
        pending, is_false, is_merged = [*schemas] or [True], False, False
        while pending or (references and not is_false):
            self._budget.spend(limits.MERGED_SUBSCHEMAS)
            if not pending and len(references) == 1 and not (parts or choices or is_merged):
                self._unknown_lengths += self._shortest[references[0]] == math.inf
                return self._shortest[references[0]]  # a `$ref` that stands alone is not copied
            is_merged |= not pending
            schema = pending.pop() if pending else self._definitions[references.pop()]
            if isinstance(schema, bool):
                is_false |= not schema
                continue
            pending += schema.get("allOf", ())
            references += [schema["$ref"]] if "$ref" in schema else []
            choices += [{keyword: schema[keyword]} for keyword in ("anyOf", "oneOf") if keyword in schema]
            if rest := {keyword: value for keyword, value in schema.items() if keyword not in _APPLICATORS}:
                parts.append(rest)
        if choices:
            shortest = self._measure_choice(choices[0], [*parts, *choices[1:]], depth + 1)
        else:
            shortest = self._measure_parts(parts, depth + 1)
        return math.inf if is_false else shortest

    def _measure_choice(self, choice: _Part, others: list[_Part], depth: int) -> float:
        [(keyword, options)] = choice.items()
        values = self._budget.spent[limits.VALUES]
        shortest = min([self._measure([option, *others], depth) for option in options], default=math.inf)
        nested = _APPLICATORS | _CONTAINER_KEYWORDS
        self._charge_square(sum(isinstance(option, dict) and not nested.isdisjoint(option) for option in options))
        if keyword == "oneOf":  # llguidance compares every pair of values
            self._charge_square((self._budget.spent[limits.VALUES] - values) // 10)
        return shortest

    def _measure_parts(self, parts: list[_Part], depth: int) -> float:
        """Charge the intersection of schemas that have no applicators left."""
        types = TYPES.intersection(*map(types_of, parts))
        keywords = {keyword for part in parts for keyword in part}
        counts = {
            name: int((max if name.startswith("min") else min)(part[name] for part in parts if name in part))
            for name in keywords.intersection(COUNTS)
        }
        lengths: dict[str, float] = dict.fromkeys(TYPES, 1)
        for kind in ("string", "number", "integer"):
            if kind in types and keywords & KEYWORDS_OF[kind]:
                lengths[kind] = self._measure_scalar(parts, kind, counts)
        if keywords & KEYWORDS_OF["array"]:
            lengths["array"] = self._measure_array(parts, counts, depth)
        if keywords & KEYWORDS_OF["object"]:
            lengths["object"] = self._measure_object(parts, counts, depth)
        for kind in types:
            limits.REQUIRED_TEXT.check(lengths[kind] if lengths[kind] < math.inf else 0, self._budget.subject)
        if "enum" in keywords or "const" in keywords:
            return self._measure_values(parts, types)
        return min([lengths[kind] for kind in types], default=math.inf)

    def _measure_values(self, parts: list[_Part], types: frozenset[str]) -> float:
        lists = [values for part in parts for values in listed_values(part)]
        count = math.prod(max(1, len(values)) for values in lists)  # each list is crossed with the others
        self._budget.spend(limits.VALUES, count)
        sizes = []
        for values in lists:
            texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
            lengths = [len(text.encode(errors="replace")) + 1 for text in texts]
            self._budget.spend(limits.MERGED_TEXT, sum(lengths) * count // max(1, len(values)))
            for text in (
                text for text, value in zip(texts, values, strict=True) if isinstance(value, dict | list | tuple)
            ):
                self._budget.spend(limits.MERGED_SUBSCHEMAS, 4 + 2 * text.count(", "))  # it becomes a schema
                self._budget.spend(limits.PROPERTIES, text.count('": '))
            limits.REQUIRED_TEXT.check(max(lengths, default=0), self._budget.subject)
            sizes += [length for length, value in zip(lengths, values, strict=True) if type_of(value) in types]
        others = [{name: part[name] for name in part.keys() - {"enum", "const", "type"}} for part in parts]
        if len(lists) == 1 and not any(others):
            return min(sizes, default=math.inf)
        self._budget.spend(limits.MERGED_TEXT, count * len(json.dumps(others)))  # each value gets a copy
        self._budget.spend(limits.REGEX_PARTS, _SCALAR_PARTS)
        return max(sizes) if sizes and self._may_fit({"allOf": parts}) else math.inf

    def _measure_scalar(self, parts: list[_Part], kind: str, counts: dict[str, int]) -> float:
        constraints = [{name: part[name] for name in part if name in KEYWORDS_OF[kind]} for part in parts]
        keywords = [keyword for each in constraints for keyword in each]
        cost = _SCALAR_PARTS + sum(_KEYWORD_PARTS.get(keyword, 0) for keyword in keywords)
        cost += _INTERSECTION_PARTS * (len(keywords) - 1) * ("pattern" in keywords or "format" in keywords)
        cost += sum(_remainders(each["multipleOf"]) // 20 for each in constraints if "multipleOf" in each)
        cost += sum(2 * len(f"{each[name]}"[:40]) for each in constraints for name in BOUNDS if name in each)
        self._budget.spend(limits.REGEX_PARTS, cost // (1 if kind == "string" else 2))  # a number is also an integer
        patterns = [measure_regex(each["pattern"], self._budget, True) for each in constraints if "pattern" in each]
        if (
            (len(keywords) > 1 or patterns)
            and not _is_plain_range(constraints)
            and not self._may_fit({"type": kind, "allOf": constraints})
        ):
            return math.inf
        return 2 + max([counts.get("minLength", 0), *(each.shortest for each in patterns)]) if kind == "string" else 1

    def _measure_array(self, parts: list[_Part], counts: dict[str, int], depth: int) -> float:
        prefix = max(len(part.get("prefixItems", ())) for part in parts)

        def schemas_at(index: int) -> Iterator[Schema]:
            for part in parts:
                if index < len(part.get("prefixItems", ())):
                    yield part["prefixItems"][index]
                elif "items" in part:
                    yield part["items"]

        *lengths, further = [2 + self._measure([*schemas_at(index)], depth) for index in range(prefix + 1)]
        least = counts.get("minItems", 0)
        self._charge_count(counts.get("maxItems", least))
        if least > counts.get("maxItems", least):
            return math.inf
        return 2 + sum(lengths[:least]) + _times(further, least - prefix)

    def _measure_object(self, parts: list[_Part], counts: dict[str, int], depth: int) -> float:
        required = {name for part in parts for name in part.get("required", ())}
        names = required.union(*(part.get("properties", ()) for part in parts))
        patterns = [pattern for part in parts for pattern in part.get("patternProperties", ())]
        self._budget.spend(limits.PROPERTIES, len(names))
        self._charge_square(len(names) - len(required) + len(required) // 3)
        self._budget.spend(limits.MERGED_TEXT, sum(map(len, names)) * (1 + len(patterns)))
        self._budget.spend(limits.REGEX_PARTS, len(patterns) ** 2 * _INTERSECTION_PARTS)  # they must be disjoint

        def schemas_of(name: str) -> Iterator[Schema]:
            for part in parts:
                found = [part["properties"][name]] if name in part.get("properties", ()) else []
                for pattern, schema in part.get("patternProperties", {}).items():
                    self._budget.spend(limits.REGEX_PARTS, _SCALAR_PARTS)
                    measure_regex(pattern, self._budget)
                    found += [schema] if self._is_satisfiable({"const": name, "pattern": pattern}) else []
                yield from found or ([part["additionalProperties"]] if "additionalProperties" in part else [])

        def measure_unlisted(pattern: str | None) -> float:
            rest = [
                each.get("patternProperties", {}).get(pattern, each.get("additionalProperties", True)) for each in parts
            ]
            name = 0 if pattern is None else self._measure([{"type": "string", "pattern": pattern}], depth)
            return name + 6 + (1 if all(schema is True for schema in rest) else self._measure(rest, depth))

        unlisted = list(map(measure_unlisted, [None, *patterns]))
        lengths = {name: len(name) + 6 + self._measure([*schemas_of(name)], depth) for name in sorted(names)}
        least = counts.get("minProperties", 0)
        self._charge_count(counts.get("maxProperties", least))
        if max(least, len(required)) > counts.get("maxProperties", math.inf):
            return math.inf
        optional = [lengths[name] for name in names - required] if least == len(required) + 1 else []
        return 2 + sum(lengths[name] for name in required) + _times(min(unlisted + optional), least - len(required))

    def _charge_count(self, count: int) -> None:
        """Charge a counted repetition, for which llguidance makes a few rules for each doubling."""
        self._budget.spend(limits.MERGED_SUBSCHEMAS, 2 * min(count.bit_length(), 32))

    def _charge_square(self, count: int) -> None:
        """Charge what takes llguidance quadratic time."""
        self._squares += count**2
        limits.OBJECT_SIZE.check(math.isqrt(self._squares), self._budget.subject)


def _is_plain_range(constraints: list[_Part]) -> bool:
    """Tell whether these are just two inclusive bounds in the right order, which is too common to ask llguidance."""
    match constraints:
        case [{"minimum": int(low), "maximum": int(high), **rest}] | [{"minLength": low, "maxLength": high, **rest}]:
            return not rest and low <= high
    return False


def _times(length: float, count: int) -> float:
    return length * min(count, limits.REQUIRED_TEXT.most) if count > 0 else 0


def _remainders(divisor: float) -> int:
    """Return how many states `multipleOf` takes: the divisor without its decimal point."""
    number = abs(Decimal(str(divisor))).normalize()
    return min(int(number.scaleb(max(0, -int(number.as_tuple().exponent)))), 100_000)
