"""Formats past a limit are refused before llguidance sees them, and those below the limits work."""

import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

import format_walks
from format_walks import admits, schema_grammar
from treespec.errors import InvalidRequestError
from treespec.sampling.json_schema import check_schema_limits

INTEGER = {"type": "integer"}


def fields(count):
    return {"type": "object", "properties": {f"f{index}": INTEGER for index in range(count)}}


def required(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(length, link):
    """Return a schema of definitions, each of which `link` makes from a reference to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$defs": {**definitions, str(length): INTEGER}, "$ref": "#/$defs/0"}


def nested(depth, wrap):
    return reduce(lambda inner, _: wrap(inner), range(depth), INTEGER)


def either(count):
    return {"anyOf": [{"required": [f"a{index}"]} for index in range(count)]}


PAST_THE_LIMITS = {
    "1,000, which is the limit": lambda: [{}] * 1001,
    "20,000 subschemas": lambda: [{"prefixItems": [True] * 100}] * 200,
    "10,000 properties": lambda: [fields(50)] * 201,
    "2,000 optional properties": lambda: [fields(2001)],
    "all large objects share": lambda: [fields(1500)] * 2,
    "objects in an anyOf": lambda: [either(2001)],
    "64 levels": lambda: [nested(5000, lambda inner: {"allOf": [inner]})],
    "64 levels. Flatten": lambda: [{"const": nested(5000, lambda inner: [inner])}],
    "1,000 levels through": lambda: [chain(1000, lambda reference: required(x=reference))],
    "Shorten the chain": lambda: [chain(10_000, lambda reference: reference)],
    "40,000 subschemas": lambda: [chain(40, lambda reference: {"allOf": [reference, reference]})],
    "once they are merged": lambda: [{"allOf": [{"anyOf": [INTEGER, INTEGER]}] * 30}],
    "128 levels": lambda: [{"type": "array", "items": {"$ref": "#", "minItems": 0}}],
    "4,000,000 bytes": lambda: [{"properties": {"a": {"const": "x" * 100_000}}, **either(50)}],
    "50,000 enum": lambda: [{"enum": list(range(50_001))}],
    "List fewer values": lambda: [{"allOf": [{"enum": list(range(1000))}] * 2}],
    "50,000 parts": lambda: [{"patternProperties": {f"^{index}_": INTEGER for index in range(100)}}],
    "Unicode classes": lambda: [{"pattern": r"\p{L}" * 2000}],
    "shorter patterns": lambda: [{"type": ["null"], "multipleOf": 999_999_937}] * 100,
    "fewer properties": lambda: [
        {"propertyNames": {"enum": list(map(str, range(200)))}, "additionalProperties": fields(200)}
    ],
    "150,000 bytes": lambda: [{"properties": {"late": {"type": "array", "minItems": 10**9}}}],
    "Ask for less": lambda: [chain(40, lambda reference: required(a=reference, b=reference))],
}


@pytest.mark.parametrize("words", PAST_THE_LIMITS)
def test_schemas_past_a_limit_are_refused(words):
    with pytest.raises(InvalidRequestError, match=words):
        check_schema_limits(PAST_THE_LIMITS[words]())


def test_long_forced_text_cannot_hide_behind_an_option_that_nothing_fits():
    item = {"anyOf": [{"type": "integer", "minimum": 2, "maximum": 1}, {"const": "x" * 10_000}]}
    with pytest.raises(InvalidRequestError, match="150,000 bytes"):
        schema_grammar({"type": "array", "items": item, "minItems": 100})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (fields(600), {"f0": 1, "f599": 2}),
        ({"type": "string", "enum": [f"v{index}" for index in range(10_000)]}, "v9999"),
        ({"const": "xy" * 50_000}, "xy" * 50_000),
        (chain(40, lambda reference: {"properties": {"a": reference, "b": reference}}), {"b": {"a": {}}}),
        ({"type": "integer", "description": "x" * 1_000_000}, 1),
    ],
    ids=["optional properties", "enum", "const", "shared definitions", "description"],
)
def test_a_large_schema_below_the_limits_works(schema, value):
    assert admits(schema_grammar(schema)[0], json.dumps(value))


ON_A_SMALL_STACK = """
import json, sys, threading
from format_walks import random_replies, schema_grammar
from treespec.sampling.gbnf import gbnf_to_lark
from treespec.sampling.matcher import regex_grammar

def walk(schemas, regex, grammars):
    for lark in [*(schema_grammar(each)[0] for each in schemas), regex_grammar(regex), *map(gbnf_to_lark, grammars)]:
        random_replies(lark, 1, 300)
        print("walked")

threading.stack_size(256 * 1024)
(thread := threading.Thread(target=walk, args=json.load(sys.stdin))).start()
thread.join()
"""


def test_the_deepest_formats_work_on_a_small_stack():
    def rules(count):
        links = "".join(f'r{index} ::= "a" r{index + 1} "b"\n' for index in range(count))
        return f'root ::= r0\n{links}r{count} ::= "c"'

    schemas = [
        chain(490, lambda reference: required(x=reference)),
        nested(60, lambda inner: required(x=inner)),
        required(**fields(2000)["properties"]),
    ]
    formats = json.dumps([schemas, "(a" * 64 + ")+" * 64, [rules(98), rules(2000)]])
    folder = Path(format_walks.__file__).parent
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(folder)!r})\n{ON_A_SMALL_STACK}"]
    result = subprocess.run(command, input=formats, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["walked"] * 6, "")
