"""Rewrites a client's JSON schema into one that llguidance can enforce."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treespec.errors import InvalidRequestError
from treespec.sampling.format_limits import PROPERTIES, REGEX_AMBIGUITY, SCHEMAS, Budget, LimitError
from treespec.sampling.matcher import describe_error, new_matcher, on_large_stack, refusal
from treespec.sampling.one_of import make_exclusive
from treespec.sampling.regex_cost import measure_regex
from treespec.sampling.schema_cost import SchemaCost
from treespec.sampling.schema_references import (
    BOUNDS,
    COUNTS,
    KEYWORDS_OF,
    ROOT,
    UNSUPPORTED,
    Definitions,
    Schema,
    listed_values,
    map_subschemas,
    read_definitions,
    subschemas,
    types_of,
)

# JSON gets one fixed layout. The text between values is then forced, and a model cannot write endless white space.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}

# pydantic and zod write these for ordinary types, so the user may never have seen them.
_IGNORED_BY_DEFAULT = frozenset({"uniqueItems", "oneOf", "pattern"})
# Whether llguidance can enforce these depends on all that they are merged with, so only its error tells.
_FAILING_KEYWORDS = {
    "oneOf constraints": {"oneOf"},
    "min/maxProperties": {"minProperties", "maxProperties"},
    "patternProperty regexes": {"patternProperties"},
}
_INVALID_REGEX = ("unclosed group", "unopened group", "repetition operator missing", "invalid character class range")
_NAME_PATTERNS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
_NO_CHOICE = (False, {"type": "null"}, {"const": None}, {"enum": [None]}, {"type": "null", "const": None})
_LARGEST_INTEGER = 2**53 - 1  # that llguidance, which computes with doubles, keeps exact
_LARGEST_COUNT = 2**31 - 1


def check_schema_limits(schemas: Sequence[Mapping[str, Any]]) -> None:
    """Refuse the schemas of one request if they are past the limits together. This comes before all other work."""

    def charge() -> None:
        written, compiler = Budget("schema"), _Compiler()
        written.spend(SCHEMAS, len(schemas))
        unmerged, merged = (
            SchemaCost(budget, compiler.is_satisfiable, False) for budget in (written, Budget("schema"))
        )
        for schema in schemas:
            try:
                unmerged.charge_unmerged(definitions := _read(schema, written))
                merged.charge(definitions)
            except LimitError:
                raise
            except InvalidRequestError:
                continue  # a wrong schema matters only where it is enforced

    on_large_stack(charge)


def enforceable_schema(schema: Mapping[str, Any], strict: bool | None) -> tuple[dict[str, Any], list[str]]:
    """Return a schema that llguidance compiles, and the sorted keywords that it leaves unenforced.

    With `strict` true such a keyword is refused, and with false it is ignored. None ignores only those that pydantic
    and zod write for ordinary types. A schema that is wrong, or that no value fits, is always refused.
    """
    return on_large_stack(lambda: _Rewriter(_read(schema, Budget("schema")), strict).rewrite())


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the Lark text that matches JSON which fits the schema."""
    return f"%json {json.dumps({**schema, **_LAYOUT})}"


class _Compiler:
    """Tries schemas on llguidance."""

    def __init__(self) -> None:
        from llguidance import LLTokenizer

        self._vocabulary = LLTokenizer("byte", slices=[])
        self._errors: dict[str, str] = {}  # by a schema's text

    def error_of(self, schema: Schema) -> str:
        """Return why llguidance refuses a schema, or an empty string."""
        if (text := json.dumps(schema)) not in self._errors:
            matcher = new_matcher(self._vocabulary, f'{{"grammars": [{{"json_schema": {text}}}]}}', "schema")
            self._errors[text] = describe_error(matcher) if matcher.is_error() else ""
        return self._errors[text]

    def is_satisfiable(self, schema: Schema) -> bool:
        """Tell whether llguidance understands a schema, and some value fits it."""
        return not self.error_of(schema)

    def understands(self, schema: Schema) -> bool:
        """Tell whether llguidance understands a schema, even if no value fits it."""
        return self.is_satisfiable(schema) or self.error_of(schema).startswith("Unsatisfiable")


class _Rewriter:
    def __init__(self, definitions: Definitions, strict: bool | None) -> None:
        self._definitions, self._strict, self._compiler = definitions, strict, _Compiler()
        self._failing: set[str] = set()  # the keywords that llguidance has refused in this schema
        self._unenforced: dict[str, set[str]] = {}  # by definition
        self._is_exclusive: dict[int, bool] = {}  # by the id of a oneOf's list
        self._is_narrowed = False

    def rewrite(self) -> tuple[dict[str, Any], list[str]]:
        while True:
            definitions, unenforced = self._rewrite_definitions()
            if refused := self._refused(unenforced):
                raise InvalidRequestError(
                    f"The schema cannot be enforced, because of its {' and '.join(sorted(refused))}. Remove or "
                    "simplify that, or set strict to false to leave it unenforced."
                )
            SchemaCost(Budget("schema"), self._compiler.is_satisfiable, is_exact=True).charge(definitions)
            root = definitions.pop(ROOT)
            schema = dict(root) if isinstance(root, dict) else {}
            if definitions:
                schema["$defs"] = {name.removeprefix("#/$defs/"): each for name, each in definitions.items()}
            if self._is_narrowed and "oneOf" not in self._failing and any(self._one_ofs()):
                error = "oneOf constraints"  # llguidance might find options exclusive that were not before
            elif not (error := self._compiler.error_of(schema)):
                return schema, sorted(unenforced)
            failing = {name for words, names in _FAILING_KEYWORDS.items() if words in error[:60] for name in names}
            if failing <= self._failing:
                raise refusal("schema", error)
            self._failing |= failing
            if "oneOf" in failing:
                budget = Budget("schema")
                self._is_exclusive = {
                    id(each): make_exclusive(each, self._definitions, budget) for each in self._one_ofs()
                }

    def _refused(self, unenforced: set[str]) -> set[str]:
        """Return those of these keywords that may not be ignored."""
        return set() if self._strict is False else unenforced - (set() if self._strict else _IGNORED_BY_DEFAULT)

    def _one_ofs(self) -> Iterator[list[Schema]]:
        return (
            each["oneOf"] for schema in self._definitions.values() for each in subschemas(schema) if "oneOf" in each
        )

    def _rewrite_definitions(self) -> tuple[Definitions, set[str]]:
        """Return the rewritten definitions that are still referred to, and the keywords unenforced in them."""
        rewritten, self._unenforced = {}, {}
        for name, definition in self._definitions.items():
            rewritten[name] = self._rewrite(definition, self._unenforced.setdefault(name, set()))
        used, pending = {ROOT}, [ROOT]
        while pending:
            found = {each["$ref"] for each in subschemas(rewritten[pending.pop()]) if "$ref" in each}
            pending += found - used
            used |= found
        unenforced = {keyword for name in used for keyword in self._unenforced[name]}
        return {name: schema for name, schema in rewritten.items() if name in used}, unenforced

    def _rewrite(self, original: Schema, unenforced: set[str]) -> Schema:
        """Return a subschema that llguidance supports, and add to `unenforced` what it no longer holds."""
        if isinstance(original, bool):
            return original
        schema: dict[str, Any] = {}  # the order of its keywords sets that of the reply's properties
        added: list[Schema] = []
        for keyword, value in original.items():
            if keyword == "anyOf" or (keyword == "oneOf" and keyword in self._failing):
                if keyword == "oneOf" and not self._is_exclusive[id(value)]:
                    unenforced.add(keyword)
                if "anyOf" in schema:
                    added.append({"anyOf": self._rewrite_options(value, unenforced)})
                else:
                    schema["anyOf"] = self._rewrite_options(value, unenforced)
            elif keyword in UNSUPPORTED or keyword in self._failing:
                unenforced.add(keyword)
            elif keyword in COUNTS:
                schema[keyword] = min(int(value), _LARGEST_COUNT)
            else:
                schema |= map_subschemas({keyword: value}, lambda subschema: self._rewrite(subschema, unenforced))
        if added:
            schema["allOf"] = [*schema.get("allOf", ()), *added]
        unenforced |= self._unenforced.get(schema.get("$ref", ""), set())
        if not all(map(self._supports_pattern, schema.get("patternProperties", ()))):
            del schema["patternProperties"]
            unenforced.add("pattern")
        if "patternProperties" in original and "patternProperties" not in schema:
            schema.pop("additionalProperties", None)  # it would now apply to the names that the patterns matched
        if "pattern" in schema or "format" in schema:
            unenforced |= self._fit_string(schema)
        if not KEYWORDS_OF["number"].isdisjoint(schema):
            unenforced |= self._fit_number(schema)
        for keyword in ("enum", "const"):
            if keyword in schema and any(map(_is_inexact, listed_values({keyword: schema[keyword]})[0])):
                del schema[keyword]
                unenforced.add(keyword)
        return schema or True

    def _rewrite_options(self, options: list[Schema], unenforced: set[str]) -> list[Schema]:
        """Return the options of an anyOf, less those that cannot be enforced, unless that would leave only null.

        An option stays if its keywords may be ignored, since the reply may need it. A string is the exception: it is
        mostly another spelling of the option beside it, as in pydantic's Decimal.
        """
        keywords: list[set[str]] = [set() for _ in options]
        rewritten = list(map(self._rewrite, options, keywords))
        pairs = list(zip(rewritten, keywords, strict=True))
        kept = [
            (option, missing)
            for option, missing in pairs
            if not (self._refused(missing) or (missing and isinstance(option, dict) and option.get("type") == "string"))
        ]
        if len(kept) < len(options) and any(option not in _NO_CHOICE for option, _ in kept):
            self._is_narrowed, pairs = True, kept
        unenforced.update(*(missing for _, missing in pairs))
        return [option for option, _ in pairs]

    def _supports_pattern(self, pattern: str) -> bool:
        if measure_regex(pattern, Budget("schema"), is_search=True).ambiguity > REGEX_AMBIGUITY.most:
            return False
        error = self._compiler.error_of({"type": "string", "pattern": pattern})
        if error.startswith(_INVALID_REGEX) or (error.startswith("unclosed character") and "]" not in pattern):
            raise refusal("schema", f"a pattern is no regex ({error})")
        return self._compiler.understands({"type": "string", "pattern": pattern})

    def _fit_string(self, schema: dict[str, Any]) -> set[str]:
        """Remove what llguidance cannot combine with a string's other keywords, and return what is then unenforced."""
        present = {"pattern", "format"} & schema.keys()
        unsupported = set() if "pattern" not in schema or self._supports_pattern(schema["pattern"]) else {"pattern"}
        for removed in (unsupported, unsupported | {"format"}, {"pattern"}, {"pattern", "format"}):
            if self._compiler.understands({"type": "string", **_only(schema, KEYWORDS_OF["string"] - removed)}):
                break
        for keyword in removed & present:
            del schema[keyword]
        return set() if "pattern" in schema else removed & present  # a pattern beside a format spells it out

    def _fit_number(self, schema: dict[str, Any]) -> set[str]:
        """Narrow or remove the keywords of a number that llguidance fails on, and return what is then unenforced."""
        kind = "number" if "number" in types_of(schema) else "integer"
        keywords = _only(schema, KEYWORDS_OF["number"])
        is_plain = "multipleOf" not in keywords and all(
            isinstance(bound, int) and not _is_inexact(bound) for bound in keywords.values()
        )
        if is_plain or self._compiler.understands({"type": kind, **keywords}):
            return set()
        self._is_narrowed = True
        for keyword in schema.keys() & BOUNDS:
            is_upper = "max" in keyword.lower()
            schema[keyword] = (
                min(schema[keyword], _LARGEST_INTEGER) if is_upper else max(schema[keyword], -_LARGEST_INTEGER)
            )
        for removed in (set(), {"multipleOf"}, KEYWORDS_OF["number"]):
            if self._compiler.understands({"type": kind, **_only(schema, KEYWORDS_OF["number"] - removed)}):
                break
        removed = removed & schema.keys()
        for keyword in removed:
            del schema[keyword]
        return removed


def _read(schema: Mapping[str, Any], budget: Budget) -> Definitions:
    """Return a schema's definitions, with other keywords in place of `propertyNames` where there are any."""
    definitions = read_definitions(schema, budget)
    for each in [each for definition in definitions.values() for each in subschemas(definition)]:
        if "propertyNames" in each and (restriction := _restrict_names(each, definitions, budget)) is not None:
            del each["propertyNames"]
            if restriction is not True:
                each["allOf"] = [*each.get("allOf", ()), restriction]
    return definitions


def _restrict_names(schema: dict[str, Any], definitions: Definitions, budget: Budget) -> Schema | None:
    """Return a schema of objects that says what `propertyNames` does, if there is one."""
    names = schema["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = definitions[names["$ref"]]
    if isinstance(names, bool):
        return names or {"additionalProperties": False}
    keywords = names.keys() - {"type", "format"}
    if "string" in types_of(names):
        if keywords in ({"enum"}, {"const"}):
            listed = [name for name in listed_values(names)[0] if isinstance(name, str)]
            budget.spend(PROPERTIES, len(listed))
            return {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
        if not keywords and names.get("format") not in _NAME_PATTERNS:
            return True
        if "patternProperties" not in schema and (keywords == {"pattern"} or keywords <= {"minLength", "maxLength"}):
            least, most = (
                min(int(names[key]), _LARGEST_COUNT) if key in names else "" for key in ("minLength", "maxLength")
            )
            by_length = rf"^[\s\S]{{{least or 0},{most}}}$"
            pattern = names.get("pattern", by_length) if keywords else _NAME_PATTERNS[names["format"]]
            return {"patternProperties": {pattern: True}, "additionalProperties": False}
    return None


def _only(schema: dict[str, Any], keywords: set[str]) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword in keywords}


def _is_inexact(value: Any) -> bool:
    """Tell whether llguidance would write another number than this one."""
    return isinstance(value, int) and abs(value) > _LARGEST_INTEGER + 1
