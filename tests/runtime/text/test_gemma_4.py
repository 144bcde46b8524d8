"""Gemma 4's thinking and calls: reading them, enforcing them, and writing them back."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving import utils as serving
from transformers.utils.chat_parsing import parse_response

from channel_models import FIRST_GEMMA, GEMMA_TAGS, gemma_model
from scripted import babble, prompt_text
from treespec.text.call_parser import CallParser
from treespec.text.call_syntax import GEMMA
from treespec.text.tags import Tags

Q = '<|"|>'
CITY = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}, {"name": "get-time"}]
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
CALL, OSLO = f"<|tool_call>call:weather{{city:{Q}Oslo{Q}}}<tool_call|>", ("weather", {"city": "Oslo"})


def parts(reply):
    return reply.thinking, reply.answer, [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize(
    ("said", "wanted"),
    [
        (f"{THOUGHT}Hi.<turn|>more", ("Hm.", "Hi.", [])),
        (f"{THOUGHT}Wait.{CALL}{CALL}<|tool_response>more", ("Hm.", "Wait.", [OSLO, OSLO])),
        (f"<|channel>thought\nHm.{CALL}<|tool_response>", ("Hm.", "", [OSLO])),
        (f"<|channel>thought\n{THOUGHT}Hi.", ("Hm.", "Hi.", [])),
        (f"So. {THOUGHT}Hi.<channel|>", ("Hm.", "So. Hi.", [])),
        (f"<|channel>thought\n<channel|>{THOUGHT}Hi.", ("Hm.", "Hi.", [])),
        ('<|tool_call>call:weather{ "city": "Oslo", n: None, }', ("", "", [("weather", {"city": "Oslo", "n": None})])),
        (CALL.replace("weather", "google:mcp:weather"), ("", "", [OSLO])),
        (r"""<|tool_call>call:weather{city:'O\'s, "lo"}'}""", ("", "", [("weather", {"city": """O's, "lo"}"""})])),
        (f"<|tool_call>call:weather{{city:{Q}Oslo}}", ("", f"<|tool_call>call:weather{{city:{Q}Oslo}}", [])),
    ],
)
def test_a_reply_is_split_at_its_tags(said, wanted, are_special):
    events = list(gemma_model(said, are_special=are_special).stream("Hi", tools=TOOLS, think=True, tree="off"))
    assert parts(events[-1].reply) == wanted
    assert tuple("".join(getattr(event, part) for event in events) for part in ("thinking", "answer")) == wanted[:2]


TEXT = st.lists(st.sampled_from([*'a \n"\\é{}[,:', "null"]), max_size=6).map("".join)
KEYS = st.sampled_from(["a", "city", "x_1"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES))
@settings(max_examples=40)
def test_arguments_are_read_as_transformers_reads_them(arguments):
    text, tags = GEMMA.write([{"function": {"name": "weather", "arguments": arguments}}]), Tags({})
    (ours,) = [call.arguments for piece in CallParser(TOOLS, tags).read_tagged(text) for call in piece.calls]
    theirs = parse_response(text, serving._RESPONSE_TEMPLATE_FALLBACKS["gemma4",], prefix="")
    assert ours == arguments == theirs["tool_calls"][0]["function"]["arguments"]


NOISE = [*GEMMA_TAGS[:4], Q, CALL, THOUGHT, "<|tool_call>call:weather{", "thought", *"a:{}[, \n"]


@given(st.lists(st.sampled_from(NOISE), max_size=7).map("".join))
@settings(max_examples=40)
def test_no_word_of_a_malformed_reply_is_lost(said):
    reply = gemma_model(said + "!").generate("Hi", tools=TOOLS, tree="off", stop="never")
    assert reply.text == said + "!" and "!" in reply.thinking + reply.answer


@pytest.mark.parametrize("form", [{"regex": '"Oslo"'}, {"schema": {"const": "Oslo"}}])
@pytest.mark.parametrize("think", [True, None])
def test_a_format_applies_after_the_thought(form, think):
    assert parts(gemma_model(f"{THOUGHT}Paris").generate("Hi", think=think, **form)) == (
        "Hm." * bool(think),
        '"Oslo"',
        [],
    )


def test_thinking_ends_at_its_budget():
    reply = gemma_model("<|channel>thought\nOne two").generate("Hi", think=True, thinking_budget=4, regex="Yes")
    assert parts(reply) == ("One", "Yes", [])


SHORT = {"type": "string", "maxLength": 3}
NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, "Name": SHORT},
    "additionalProperties": False,
}
SCHEMA = {
    "$defs": {"node": NODE},
    "properties": {
        "z": {"type": "integer", "minimum": 3, "maximum": 5},
        "list": {"type": "array", "items": {**SHORT, "minLength": 1}, "minItems": 1, "maxItems": 3},
        "a:b": {"enum": ["", "x", 1, None]},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "flag": {"type": ["boolean", "null"]},
        "tree": {"$ref": "#/$defs/node"},
        "pair": {"type": "array", "prefixItems": [{"$ref": "#/$defs/node"}, {"const": 2}], "items": False},
    },
    "required": ["z", "list", "tree"],
}


@pytest.mark.parametrize("seed", range(12))
def test_a_required_call_of_random_tokens_fits_its_schema(seed):
    model = gemma_model("", are_special=seed % 2, otherwise=babble(268))
    tools = [{"name": "f", "parameters": SCHEMA}]
    reply = model.generate(f"Hi {seed}", tools=tools, tool_choice="required", tree="off")
    jsonschema.validate(reply.tool_calls[0].arguments, {**SCHEMA, "additionalProperties": False})
    assert re.search(rf"list:\[{re.escape(Q)}.*,tree:\{{.*,z:\d\}}<tool_call\|>$", reply.text, re.DOTALL)


@pytest.mark.parametrize(
    "part",
    [
        {"type": ["string", "null"], "minLength": 5, "maxLength": 2},
        {"type": ["array", "null"], "minItems": 1, "items": False},
        {"type": ["object", "null"], "properties": {"x": False}, "required": ["x"]},
    ],
)
def test_a_type_that_nothing_fits_is_never_chosen(part):
    tools = [{"name": "f", "parameters": {"properties": {"a": part}, "required": ["a"]}}]
    assert parts(gemma_model("").generate("Hi", tools=tools, tool_choice="f"))[2] == [("f", {"a": None})]


def test_a_strict_tool_leaves_the_model_its_own_syntax():
    arguments = {"free": {"a b": [1.5, 'say "hi"\n', None, {}], "": True}, "note": "<b>"}
    tools = [{"name": "f", "parameters": {"properties": {"note": {"type": "string"}, "free": {}}}, "strict": True}]
    calls = [{"function": {"name": name, "arguments": arguments}} for name in ("f", "get-time")]
    said = THOUGHT + "Wait." + GEMMA.write(calls)
    reply = gemma_model(said + "<|tool_response>").generate("Hi", tools=[*tools, TOOLS[1]], think=True)
    assert (reply.text, *parts(reply)) == (said, "Hm.", "Wait.", [("f", arguments), ("get-time", arguments)])


def test_a_strict_tool_corrects_a_call():
    reply = gemma_model(CALL.replace("Oslo", "Os")).generate("Hi", tools=[{**TOOLS[0], "strict": True}], max_tokens=28)
    assert parts(reply)[2] == [OSLO]


def loop_with(*later):
    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(OSLO[1])}}
    asked = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]}
    return [{"role": "user", "content": "Hi"}, asked, {"role": "tool", "tool_call_id": "1", "content": "Cold"}, *later]


RESULT = "<|tool_response>weather=Cold<tool_response|>"


def test_text_beside_a_call_does_not_close_the_turn():
    assert prompt_text(gemma_model(""), loop_with()).endswith(f"thought\nHm.\n\nWait.<channel|>{CALL}{RESULT}")


def test_results_without_ids_are_paired_by_name_or_order():
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "abc"]}
    results = [{"role": "tool", "content": "3", "name": "c"}, *({"role": "tool", "content": each} for each in "12")]
    text = prompt_text(gemma_model(""), [loop_with()[0], asked, *results])
    assert re.findall(r"\w=\d", text) == ["a=1", "b=2", "c=3"]


def test_the_first_template_gets_results_in_its_own_field():
    model, turn = gemma_model("", FIRST_GEMMA), f"Wait.<turn|><|turn>assistant:{CALL}{RESULT}"
    assert prompt_text(model, loop_with()).endswith(turn)
    later = [{"role": "assistant", "content": "Brr."}, {"role": "user", "content": "So?"}]
    assert f"{turn}Brr.<turn|><|turn>user:So?" in prompt_text(model, loop_with(*later))


def test_a_chat_keeps_apart_a_thought_that_the_prompt_opened():
    chat = gemma_model("Cold, then.<channel|>Brr.").chat(think=True, tools=TOOLS)
    assert parts(chat.send(loop_with())) == ("Cold, then.", "Brr.", [])
    assert chat.messages[-1] == {"role": "assistant", "content": "Brr.", "reasoning_content": "Cold, then."}


@pytest.mark.parametrize("are_special", [True, False])
def test_no_question_or_result_can_hold_a_tag(are_special):
    def tags_in_prompt(text):
        messages = loop_with({"role": "user", "content": text})
        messages[2]["content"] = text
        return [token for token in model.tokenize(messages) if token > 257]

    model = gemma_model("", are_special=are_special)
    assert tags_in_prompt("".join(GEMMA_TAGS)) == tags_in_prompt("Hi")
