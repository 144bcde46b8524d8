"""Clients' schemas are rewritten so that llguidance enforces them, and every reply is valid."""

import copy
import datetime
import enum
import json
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from format_walks import admits, random_replies, schema_grammar
from treespec.errors import InvalidRequestError
from treespec.sampling.json_schema import json_rule

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
LOOK_AHEAD = {"type": "string", "pattern": "^(?!a)[a-c]$"}
SET = {"type": "array", "items": INTEGER, "uniqueItems": True}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def mapping(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER, **more}


def validator(schema):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)


@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        (mapping(STRING), [{}, {"any": 1}], [{"any": "x"}]),
        (mapping({"type": "string", "enum": ["a", "b"]}), [{"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "x"}]),
        (mapping({"enum": ["a", "b"]}, required=["a", "b"]), [{"a": 1, "b": 2}], [{"a": 1}]),
        (mapping({"pattern": "^x"}), [{"x1": 1}], [{"y": 1}, {"x": None}]),
        (mapping({"minLength": 2, "maxLength": 3}), [{"abc": 1}], [{"a": 1}, {"abcd": 1}]),
        (mapping({"pattern": "^x"}, properties={"xa": NULL, "y": NULL}), [{"xa": None, "xb": 1}], [{"y": None}]),
        (mapping(False), [{}], [{"a": 1}]),
        (mapping({"const": "a"}, additionalProperties={"$ref": "#"}), [{"a": {"a": {}}}], [{"a": {"b": {}}}]),
        ({"type": "string", "format": "path", "deprecated": True, "x-unknown": {"not": 1}}, ["any"], [1]),
        ({"anyOf": [{"type": "number"}, LOOK_AHEAD, NULL]}, [1.5, None], ["b"]),
        ({"anyOf": [INTEGER, {"$ref": "#/$defs/a"}], "$defs": {"a": record(x=SET)}}, [1], [{"x": []}]),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        ({"type": "object", "properties": {"a": {"not": {}}}}, [{}, {"b": 1}], [{"a": 1}]),
        ({"oneOf": [{"const": 1}, {"const": 2, "title": "two"}, STRING]}, [1, 2, "a"], [3]),
        ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        ({"oneOf": [{"const": 1}, {"const": 2}], "anyOf": [{"const": 2}, {"const": 3}]}, [2], [1, 3]),
        ({"type": "string", "pattern": r"^\d\w$"}, ["1a"], ["\u0661a", "1é"]),
        ({"type": "string", "pattern": "a/b"}, ["xa/by"], ["ab"]),
        (
            {"$schema": DRAFT_7, "type": "array", "items": [INTEGER, STRING], "additionalItems": False},
            [[1, "a"]],
            [["a"], [1, "a", 2]],
        ),
        ({"$schema": DRAFT_7, "type": "object", "dependentRequired": {"a": ["b"]}}, [{"a": 1}], [1]),
        ({"type": "array", "uniqueItems": False, "maxItems": 10**30}, [[1, 1]], [1]),
        ({"type": "string", "maxLength": 2**53, "minLength": 1.0}, ["a"], [""]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(2**53) + 1], [2**63]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [0.5], ["a"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "$schema": DRAFT_7.replace("7", "4")}, [1], [0]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[1]]),
        (record(a=INTEGER, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": "x"}]),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": INTEGER}}, [1], ["a"]),
        ({"$ref": "#x", "$defs": {"a": {"$anchor": "x", **INTEGER}}}, [1], ["a"]),
        ({"$id": "urn:a", "$ref": "urn:a#/$defs/a", "$defs": {"a": INTEGER}}, [1], ["a"]),
        (
            {"$id": "schema://a/b", "$ref": "schema://a/c", "$defs": {"a": {"$id": "schema://a/c", **INTEGER}}},
            [1],
            ["a"],
        ),
        (record(**{"not": INTEGER, "$ref": {"const": {"$ref": "x"}}}), [{"not": 1, "$ref": {"$ref": "x"}}], [{}]),
        (
            {"allOf": [{"properties": {"b": NULL}}], "properties": {"a": NULL}},
            [{"b": None, "a": None}],
            [{"a": None, "b": None}],
        ),
        (
            {**record(a=INTEGER), "patternProperties": {"^x": {"$ref": "#"}}},
            [{"a": 1, "x": {"a": 2}}],
            [{"a": 1, "x": 2}],
        ),
        ({}, [None, [1], {"a": "b"}], []),
    ],
)
def test_a_rewritten_schema_admits_only_valid_replies(schema, admitted, refused):
    original = copy.deepcopy(schema)
    grammar, unenforced = schema_grammar(schema, strict=True)
    assert (unenforced, schema) == ([], original)
    assert [value for value in admitted + refused if admits(grammar, json.dumps(value, ensure_ascii=False))] == admitted
    for value in [*admitted, *map(json.loads, random_replies(grammar))]:
        validator(schema).validate(value)


def test_nullable_adds_null_as_in_openapi():
    grammar, _ = schema_grammar({"type": "string", "enum": ["a"], "nullable": True})
    assert set(random_replies(grammar, 20)) == {'"a"', "null"}


def test_a_union_keeps_an_option_whose_keyword_may_be_ignored():
    grammar, unenforced = schema_grammar({"anyOf": [INTEGER, record(x=SET)]}, None)
    assert (admits(grammar, '{"x": [1]}'), unenforced) == (True, ["uniqueItems"])


def test_a_client_cannot_change_the_layout():
    schema = {**record(a=INTEGER), "x-guidance": {"whitespace_flexible": True, "key_separator": "=", "lenient": True}}
    for grammar in (schema_grammar(schema)[0], f"start: {json_rule(schema)}"):
        assert [admits(grammar, text) for text in ('{"a": 1}', '{"a"=1}', '{ "a": 1}')] == [True, False, False]


@pytest.mark.parametrize(
    ("schema", "keyword", "is_ignored_by_default", "admitted"),
    [
        (SET, "uniqueItems", True, [1, 1]),
        ({"anyOf": [SET, NULL]}, "uniqueItems", True, [1]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", True, 1),
        ({"oneOf": [{"anyOf": [LOOK_AHEAD, INTEGER]}, STRING]}, "oneOf", True, "b"),
        (LOOK_AHEAD, "pattern", True, "anything"),
        ({"type": "string", "pattern": r"^(\w{1,100}\s?){1,100}$"}, "pattern", True, "?"),
        ({"patternProperties": {"(?=a)": INTEGER}, "additionalProperties": False}, "pattern", True, {"a": 1}),
        ({"type": "integer", "not": {"const": 1}}, "not", False, 1),
        ({"type": "integer", "if": {"const": 1}, "then": False}, "if", False, 1),
        ({"type": "array", "contains": INTEGER}, "contains", False, []),
        (mapping({"pattern": "^a", "maxLength": 2}), "propertyNames", False, {"b": 1}),
        ({"properties": {"a": NULL, "b": NULL, "c": NULL}, "minProperties": 2}, "minProperties", False, {}),
        (
            {"patternProperties": {"a": NULL, "b": NULL}, "additionalProperties": False},
            "patternProperties",
            False,
            {"a": None},
        ),
        ({"type": "integer", "multipleOf": 999_999_937}, "multipleOf", False, 1),
        ({"type": "integer", "const": 2**53 + 1}, "const", False, 2**53 + 1),
    ],
)
def test_strict_decides_about_a_keyword_that_cannot_be_enforced(schema, keyword, is_ignored_by_default, admitted):
    for strict in (True, None, False):
        if strict or (strict is None and not is_ignored_by_default):
            with pytest.raises(InvalidRequestError, match=f"because of its {keyword}\\. .*strict"):
                schema_grammar(schema, strict)
        else:
            grammar, unenforced = schema_grammar(schema, strict)
            assert unenforced == [keyword]
            assert admits(grammar, json.dumps(admitted))


@pytest.mark.parametrize("strict", [True, None, False])
@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "banana"}, "type has a wrong value.*banana"),
        ({"properties": {"a": "string"}}, "str where a schema must be"),
        ({"required": True}, "required has a wrong value"),
        ({"minItems": -1}, "minItems has a wrong value"),
        ({"multipleOf": 0}, "multipleOf has a wrong value"),
        ({"pattern": "(a"}, "no regex.*unclosed group"),
        ({"$ref": "other.json"}, "another document"),
        ({"$ref": "#/$defs/missing"}, "leads nowhere"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        ({"not": {}}, "no value fits"),
        ({"$ref": "#"}, "no way out"),
        (record(a={"$ref": "#"}), "no way out"),
        ({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": record(a={"$ref": "#/$defs/a"})}}, "no way out"),
        ({"anyOf": [{"type": "string", "pattern": "^ab$", "maxLength": 1}, record(a={"$ref": "#"})]}, "no way out"),
        ({"type": "object", "allOf": [{"required": ["a"]}, {"properties": {"a": {"$ref": "#"}}}]}, "no way out"),
    ],
)
def test_a_wrong_or_unsatisfiable_schema_is_always_refused(schema, words, strict):
    with pytest.raises(InvalidRequestError, match=f"schema cannot be enforced.*{words}"):
        schema_grammar(schema, strict)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf", "bud"] = "leaf"


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, Field(discriminator='kind')]"


@pytest.mark.parametrize(
    "annotation",
    [
        Decimal | None,
        pathlib.Path,
        uuid.UUID,
        datetime.date | None,
        tuple[int, Colour],
        dict[Colour, bool],
        dict[uuid.UUID, bool],
        dict[Annotated[str, Field(max_length=2)], bool],
        Annotated[int, Field(gt=3, le=30, multiple_of=3)],
        Annotated[Leaf | Branch, Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_accepts_every_reply_to_its_schema(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    replies = random_replies(schema_grammar(schema, strict=True)[0], 12)
    assert len(set(replies)) > 1
    for reply in replies:
        validator(schema).validate(json.loads(reply))
        if "string" not in str(schema.get("anyOf")):  # the schema does not say which strings are decimals or dates
            adapter.validate_json(reply)


def test_what_pydantic_and_zod_write_for_ordinary_types_works_by_default():
    email = {"type": "string", "format": "email", "pattern": r"^(?!\.)[\w.]+@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"}
    tags = pydantic.TypeAdapter(frozenset[Colour] | None).json_schema()
    schema = {"$schema": DRAFT_7, "$defs": tags.pop("$defs"), **record(email=email, tags=tags)}
    grammar, unenforced = schema_grammar(schema, strict=None)
    assert unenforced == ["pattern", "uniqueItems"]
    assert admits(grammar, '{"email": "a@b.org", "tags": ["red"]}')
    assert not admits(grammar, '{"email": "nobody", "tags": null}')


NAMES = st.sampled_from(["a", "b", "ab"])
VALUES = st.sampled_from([None, True, 0, 1, 2.5, -3, "", "a", "ab", [], [1], {}, {"a": 1}])
PATTERNS = st.sampled_from(["^a", "b$", "^[ab]{2}$", "^(ab)+$", r"^\d*$", "(?=a)", "^$"])
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PLAIN_KEYWORDS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
    "enum": st.lists(VALUES, max_size=3),
    "const": VALUES,
    "pattern": PATTERNS,
    "required": st.lists(NAMES, max_size=2, unique=True),
    "uniqueItems": st.booleans(),
    "multipleOf": st.sampled_from([2, 3, 0.5]),
    "$ref": st.sampled_from(["#", "#/$defs/a"]),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], st.integers(-3, 12)),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"], st.integers(0, 3)),
    "minProperties": st.integers(0, 1),  # llguidance may repeat an unlisted name, which then counts once
}


def schemas_with(keywords):
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def nested_schemas(inner):
    keywords = {
        **dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3)),
        "properties": st.dictionaries(NAMES, inner, max_size=2),
        "patternProperties": st.dictionaries(PATTERNS, inner, max_size=2),
    }
    return st.builds(dict.__or__, schemas_with(keywords), st.just({}) | schemas_with(PLAIN_KEYWORDS))


SCHEMAS = st.recursive(schemas_with(PLAIN_KEYWORDS) | st.booleans(), nested_schemas, max_leaves=6)


@given(nested_schemas(SCHEMAS), SCHEMAS, st.booleans())
@settings(max_examples=100)
def test_any_schema_is_refused_at_the_call_or_gives_valid_replies(schema, definition, strict):
    schema = {**schema, "$defs": {"a": definition}}
    try:
        grammar, unenforced = schema_grammar(schema, strict)
    except InvalidRequestError:
        return
    assert not (strict and unenforced)
    for value in map(json.loads, random_replies(grammar, 4, 60)):
        try:
            assert unenforced or validator(schema).is_valid(value), value
        except RecursionError:  # a schema that refers to itself for the same value has no meaning
            return


JSON = st.recursive(
    VALUES | st.sampled_from(["#", "#/items", "#/items/0", "#/enum/x", "//[", "object", "\ud800", 1e300, 10**400]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    *PLAIN_KEYWORDS,
                    "items",
                    "oneOf",
                    "properties",
                    "propertyNames",
                    "$id",
                    "$schema",
                    "format",
                    "nullable",
                    "not",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


@given(JSON.filter(lambda value: isinstance(value, dict)))
@settings(max_examples=100)
def test_any_json_is_refused_at_the_call_or_gives_json(schema):
    try:
        grammar, _ = schema_grammar(schema, strict=False)
    except InvalidRequestError:
        return
    assert all(json.loads(reply) is not ... for reply in random_replies(grammar, 2, 40))
