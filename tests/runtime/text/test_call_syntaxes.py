"""Thinking and tool calls in each model's own syntax: reading them, and enforcing them."""

import json
from itertools import pairwise

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import templates
from byte_text import EOS, byte_tokenizer
from scripted import babble, peak, prompt_text, saying_model
from treespec import TreespecError
from treespec.text.call_parser import CallParser
from treespec.text.call_syntax import CALL_TAGS
from treespec.text.output_parser import ReasoningAndToolParser
from treespec.text.tags import THINKING_TAGS, Tags

THINK = THINKING_TAGS[0]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "f", "parameters": CITY}, {"name": "get-time"}]
OSLO, TIME = ("f", {"city": "Oslo"}), ("get-time", {})
CALL, CLOCK = '{"name": "f", "arguments": {"city": "Oslo"}}', '{"name": "get-time"}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
XML = "<function=f>\n<parameter=city>\nOslo\n</parameter>\n</function>"


def parse(text, cuts=(), tools=TOOLS):
    parser = ReasoningAndToolParser(Tags({}), THINK, "opening", CallParser(tools, Tags({})))
    spans = [span for start, stop in pairwise([0, *sorted(cuts), None]) for span in parser.add(text[start:stop])]
    spans += parser.add("", "stop")
    assert "".join(span.text for span in spans) == text
    thinking, answer = ("".join(span.text for span in spans if span.kind == kind) for kind in ("thinking", "answer"))
    return thinking, answer, [(call.name, call.arguments) for span in spans for call in span.calls]


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("text", "thinking", "answer", "calls"),
    [
        ("Hello <think>", "", "Hello <think>", []),
        ("<think>\nHm.\n</think>\n\nHello", "Hm.", "Hello", []),
        ("<think>Never done </thi", "Never done </thi", "", []),
        ("<thin", "", "<thin", []),
        # Hermes
        (f"<think>Look.</think>\nI will look.\n{TAGGED}\n{TAGGED}", "Look.", "I will look.", [OSLO, OSLO]),
        (f"[Looking] now\n{TAGGED}\nDone.\n", "", "[Looking] now\nDone.", [OSLO]),
        (f"<tool_call>{CALL}", "", "", [OSLO]),
        (f"<tool_call>[{CALL}, {CLOCK}]</tool_call>", "", "", [OSLO, TIME]),
        (r'<tool_call>{"name": "f", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>', "", "", [OSLO]),
        (TAGGED.replace("Oslo", "Os\nlo</tool_call>"), "", "", [("f", {"city": "Os\nlo</tool_call>"})]),
        (f"<think>So.\n{TAGGED}", "So.", "", [OSLO]),
        (f"<think>Say {TAGGED}</think>No.", f"Say {TAGGED}", "No.", []),
        (f"<think>Say {TAGGED} or not", f"Say {TAGGED} or not", "", []),
        # Qwen's XML
        (
            f"Wait.\n\n<tool_call>\n{XML}\n</tool_call>\n<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
            "",
            "Wait.",
            [OSLO, TIME],
        ),
        ("<tool_call><function=f><parameter=city>Oslo</parameter></function></tool_call>", "", "", [OSLO]),
        (f"{XML}\n</tool_call>", "", "", [OSLO]),
        (XML.replace("Oslo", "\n  a</parameter>b\n"), "", "", [("f", {"city": "\n  a</parameter>b\n"})]),
        # Mistral
        ('[TOOL_CALLS]f[ARGS]{"city": "Oslo"}[TOOL_CALLS]get-time[ARGS]{}', "", "", [OSLO, TIME]),
        ('[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}', "", "", [OSLO]),
        (f"I will look.[TOOL_CALLS] [{CALL}, {CLOCK}]", "", "I will look.", [OSLO, TIME]),
        # Llama
        ('{"name": "f", "parameters": {"city": "Oslo"}}', "", "", [OSLO]),
        (f"<|python_tag|>{CALL}; {CLOCK}", "", "", [OSLO, TIME]),
        (f"{CALL}; {CLOCK}", "", "", [OSLO, TIME]),
        (f"[{CALL}, {CALL}]", "", "", [OSLO, OSLO]),
        ("[f(city='Oslo',), get-time()]", "", "", [OSLO, TIME]),
        ('<function=f>{"city": "Oslo"}</function>', "", "", [OSLO]),
        # Phi
        (f"functools[{CALL}, {CLOCK}]", "", "", [OSLO, TIME]),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", "", "", [OSLO]),
        # Models without tags
        (f"```json\n{CALL}\n```\n", "", "", [OSLO]),
        ('```tool_code\nprint(default_api.f(city="Oslo"))\n```', "", "", [OSLO]),
        ('```tool_code\nf(city="Oslo")\nget-time()\n```', "", "", [OSLO, TIME]),
        (f"Use functools[0] or <function=x>. {TAGGED}", "", "Use functools[0] or <function=x>.", [OSLO]),
        *(
            (text, "", text, [])
            for text in [
                '{"city": "Oslo"}',
                TAGGED.replace('"f"', '"launch"'),
                TAGGED + TAGGED[:30],
                TAGGED.replace('"Oslo"', "NaN"),
                TAGGED.replace("Oslo", r"\ud800"),
                TAGGED.replace('"Oslo"', "[" * 2000 + "]" * 2000),
                XML[:-5],
                "[f(city=open('x'))]",
                f"```json\n{CALL}\n```\nLike that.",
                f"{CALL} is a call.",
            ]
        ),
    ],
    ids=lambda value: str(value)[:40],
)
@given(cuts=st.lists(st.integers(0, 200), max_size=30))
@settings(max_examples=5)
def test_each_syntax_is_read_however_the_text_arrives(text, thinking, answer, calls, cuts):
    assert parse(text, cuts) == parse(text, range(min(len(text), 300))) == (thinking, answer, calls)


FRAGMENTS = [*CALL_TAGS, *THINK, CALL, CLOCK, XML, "<function=", "<parameter=", "</parameter>", "</function>", "f"]
FRAGMENTS += ["functools[", "```", "```json", "f(", "city=", "null", "1e999", *"[]{}()<>\"'\\;,: \n"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.lists(st.integers(0, 200), max_size=20))
@settings(max_examples=400)
def test_any_text_is_read_without_error_and_alike_in_any_pieces(text, cuts):
    thinking, answer, calls = parse(text, cuts)
    assert (thinking, answer, calls) == parse(text)
    json.dumps(calls, allow_nan=False)
    assert calls or thinking or THINK[0] in text or answer == text


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("a '\"\\\n\t)=,é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["a", "b_c"]), VALUES))
def test_pythons_literals_are_read_as_python_reads_them(arguments):
    text = f"[f({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"
    assert parse(text)[2] == [("f", arguments)]


class Stop(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)


class Trip(pydantic.BaseModel):
    code: str = pydantic.Field(max_length=4)
    days: int = pydantic.Field(ge=1, le=9)
    note: str | None = pydantic.Field(None, max_length=3)
    zip: str = pydantic.Field("", pattern="^[0-9]{2}$")
    is_paid: bool
    stops: list[Stop] = pydantic.Field(max_length=1)


TRIP = {"name": "trip", "parameters": Trip.model_json_schema(), "strict": True}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("code", "007", "007"),
        ("code", '"a"', '"a"'),
        ("code", "null", "null"),
        ("days", "3", 3),
        ("days", "three", "three"),
        ("note", "None", None),
        ("note", "12", "12"),
        ("zip", "12", "12"),
        ("is_paid", "True", True),
        ("stops", '[{"name": "a"}]', [{"name": "a"}]),
        ("unlisted", "1.5", 1.5),
    ],
)
def test_an_xml_value_gets_its_type_from_the_schema(key, text, value):
    xml = f"<function=trip>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    assert parse(xml, tools=[TRIP])[2] == [("trip", {key: value})]


@pytest.mark.parametrize("kind", ["added", "special"])
def test_tags_that_are_tokens_are_read_by_their_ids(kind):
    tags = {kind: ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]}
    pieces = [
        "[THINK]",
        "hm, [/THINK] ends it",
        "[/THINK]",
        "Yo [TOOL_CALLS]f{}",
        "[TOOL_CALLS]",
        "f",
        "[ARGS]",
        '{"city": "',
        "[ARGS]",
        '"}',
    ]
    events = list(saying_model(*pieces, **tags).stream("Hi", tools=TOOLS))
    reply = events[-1].reply
    assert (reply.thinking, reply.answer, called(reply)) == (pieces[1], pieces[3], [("f", {"city": "[ARGS]"})])
    assert reply.text == "".join(event.text for event in events) == "".join(pieces)
    assert reply.thinking_tokens == len(pieces[1]) + 2


def test_thinking_may_lack_its_opening_tag():
    model = saying_model("hm\n", "</think>", "\nYo", added=THINK)
    assert ((reply := model.generate("Hi")).thinking, reply.answer) == ("hm", "Yo")
    switched_off = saying_model("Use ", "</think>", added=THINK, template="{{ messages[0].content }}<think></think>")
    assert switched_off.generate("Hi").answer == "Use </think>"
    assert saying_model('Split at "', THINK[1], '".', added=THINK).generate("Hi").answer == 'Split at "</think>".'
    assert saying_model("a ", *THINK, added=THINK).generate("Hi").answer == "a <think></think>"


def test_an_answer_with_tools_streams_unless_it_may_be_a_call():
    events = list(saying_model("```python\nx = [1]\n```").stream("Hi", tools=TOOLS, tree="off"))
    assert "".join(event.answer for event in events[:5]) == "```py"


@pytest.mark.parametrize("tags", [THINK, ()])
def test_stop_strings_apply_to_the_answer_alone(tags):
    model = saying_model("<think>", "Q: hm", "</think>", "\n\n42\nQ: more", added=tags)
    events = list(model.stream("Hi", stop=["Q:", "\n\n"]))
    reply = events[-1].reply
    assert (reply.thinking, reply.answer, reply.finish_reason) == ("Q: hm", "42\n", "stop")
    assert reply.text == "".join(event.text for event in events) == "<think>Q: hm</think>\n\n42\n"
    assert model.generate("Hi", stop="Q:", include_stop_str_in_output=True).answer == "42\nQ:"


def test_a_stop_string_does_not_cut_a_call():
    reply = saying_model(f"So\n{TAGGED} Oslo {TAGGED}").generate("Hi", tools=TOOLS, stop="Oslo")
    assert (called(reply), reply.text) == ([OSLO], f"So\n{TAGGED} ")


def test_a_stop_string_that_is_a_tag_ends_the_reply_at_its_token():
    reply = saying_model("<think>", "hm", "</think>", "Yo", added=THINK).generate("Hi", stop="</think>")
    assert (reply.thinking, reply.answer) == ("hm", "")


STARTS = {
    "HERMES": '<tool_call>\n{"name": "trip", "arguments": {',
    "GEMMA_2": '<tool_call>\n{"name": "trip", "arguments": {',
    "QWEN_XML": "<tool_call>\n<function=trip>\n<parameter=code>\n",
    "NEMO": '[TOOL_CALLS][{"name": "trip", "arguments": {',
    "MISTRAL": "[TOOL_CALLS]trip[ARGS]{",
    "MISTRAL_WITH_IDS": "[TOOL_CALLS]trip[CALL_ID]",
    "LLAMA": '{"name": "trip", "parameters": {',
    "LLAMA_FUNCTION": "<function=trip>{",
    "PHI": '<|tool_call|>[{"name": "trip", "arguments": {',
    "PHI_FUNCTOOLS": 'functools[{"name": "trip", "arguments": {',
}
(BRACKET,) = byte_tokenizer().encode("]").ids
TOKEN_KINDS = {"text": {}, "added": {"added": CALL_TAGS}, "special": {"special": CALL_TAGS}}


def eager_to_end(size):
    """Logits that are random but for a liking for the end of a list or of the reply."""
    return lambda text: babble(size)(text) + (peak(EOS, size) + peak(BRACKET, size)) / 2


def model_for(template, kind, *pieces):
    size = 258 + len(CALL_TAGS) * (kind != "text")
    return saying_model(*pieces, template=templates.ALL[template], otherwise=eager_to_end(size), **TOKEN_KINDS[kind])


@pytest.mark.parametrize("kind", TOKEN_KINDS)
@pytest.mark.parametrize("template", STARTS)
def test_a_required_call_is_enforced_in_the_models_own_syntax(template, kind):
    model = model_for(template, kind, "No.")
    for seed in range(2):
        options = {"tools": [TOOLS[1], TRIP], "tool_choice": "trip", "temperature": 1, "seed": seed}
        reply = model.generate("Hi", **options)
        assert reply.text.startswith(STARTS[template])
        ((name, arguments),) = called(reply)
        jsonschema.validate(arguments, TRIP["parameters"])
        assert (name, reply.answer) == ("trip", "")
    assert reply.token_ids == model.generate("Hi", tree="off", **options).token_ids
    assert "trip" in prompt_text(
        model,
        [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
        ],
    )


def split_at_tags(text):
    for tag in CALL_TAGS:
        text = text.replace(tag, f"\0{tag}\0")
    return list(filter(None, text.split("\0")))


@pytest.mark.parametrize("kind", TOKEN_KINDS)
@pytest.mark.parametrize("template", STARTS)
def test_a_strict_tool_is_enforced_from_the_opening_tag_on(template, kind):
    before = "" if template == "LLAMA" else "I will look. "
    wrong = before + STARTS[template].replace("trip", "tour") + '"town": 5}'
    reply = model_for(template, kind, *split_at_tags(wrong)).generate("Hi", tools=[TRIP], max_tokens=400)
    ((name, arguments),) = called(reply)
    jsonschema.validate(arguments, TRIP["parameters"])
    assert (name, reply.answer.rstrip("]")) == ("trip", before.strip())
    assert model_for(template, kind, '{"a": 1} is all').generate("Hi", tools=[TRIP]).answer == '{"a": 1} is all'


def test_strict_tools_leave_thinking_and_other_tools_free():
    loose = '\n{"name": "f", "arguments": {"town": 5}}\n'
    model = saying_model(
        THINK[0], "hm", THINK[1], *["<tool_call>", loose, "</tool_call>", "\n"] * 2, added=[*THINK, *CALL_TAGS]
    )
    reply = model.generate("Hi", tools=[TRIP, *TOOLS])
    assert (reply.thinking, called(reply)) == ("hm", [("f", {"town": 5})] * 2)


@pytest.mark.parametrize(("arguments", "calls"), [('{"city": "Oslo"}', [OSLO]), ('{"town": 5}', [])])
def test_a_strict_call_in_another_syntax_counts_only_if_it_fits(arguments, calls):
    model = saying_model(f'```json\n{{"name": "f", "arguments": {arguments}}}\n```')
    assert called(model.generate("Hi", tools=[{**TOOLS[0], "strict": True}])) == calls


@pytest.mark.parametrize("template", ["HERMES", "QWEN_XML"])
def test_a_strict_schema_that_cannot_be_enforced_is_refused_at_the_call(template, caplog):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    model = model_for(template, "text", "No.")
    with pytest.raises(TreespecError, match=r"In the tool f: .*uniqueItems"):
        model.stream("Hi", tools=[{**tool, "strict": True}], tool_choice="required")
    model.stream("Hi", tools=[tool], tool_choice="required").close()
    model.stream("Hi", tools=[{**tool, "strict": True}]).close()
    assert caplog.text.count("uniqueItems cannot be enforced") == 2
    negated = {
        "name": "f",
        "strict": True,
        "parameters": {"properties": {"a": {"type": "string", "not": {"const": ""}}}},
    }
    for options in ({}, {"regex": "a"}):
        with pytest.raises(TreespecError, match="because of its not"):
            model.stream("Hi", tools=[negated], **options)


def test_an_xml_argument_is_free_text_up_to_its_closing_tag():
    code = 'if a < b:\n\tprint("</p>")\n'
    model = model_for("QWEN_XML", "text", f"<tool_call>\n{XML.replace('Oslo', code)}\n</tool_call>")
    assert called(model.generate("Hi", tools=TOOLS, tool_choice="required")) == [("f", {"city": code})]


@pytest.mark.parametrize(
    ("schema", "wanted", "value"),
    [
        ({"type": "string", "enum": ["a", "bbbb"], "maxLength": 2}, "bbbb", "a"),
        ({"type": "string", "enum": ["a", None]}, "null", "a"),
        ({"type": "array", "items": {"type": "string"}}, '["</parameter></function>"]', ["</parameter></function>"]),
    ],
)
def test_an_xml_argument_fits_all_of_its_schema(schema, wanted, value):
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"city": schema}, "required": ["city"]}}
    model = model_for("QWEN_XML", "text", f"<tool_call>\n{XML.replace('Oslo', wanted)}\n</tool_call>")
    assert called(model.generate("Hi", tools=[tool], tool_choice="required")) == [("f", {"city": value})]


def test_an_enforced_call_without_tags_counts_however_python_would_write_its_numbers():
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"x": {"type": "number", "maximum": 1}}}}
    model = model_for("LLAMA", "text", '{"name": "f", "parameters": {"x": 0.00001}}')
    assert called(model.generate("Hi", tools=[tool])) == [("f", {"x": 1e-5})]


@pytest.mark.parametrize("stop", ["\nSeen: ", "\n\n"])
@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (CALL, [OSLO]),
        (TAGGED, [OSLO]),
        (f"{TAGGED}\n\n{TAGGED}", [OSLO, OSLO]),
        (f"```json\n{CALL}\n```", [OSLO]),
        ('[f(city="Oslo")]', [OSLO]),
        (CALL.replace("Oslo", "a\n\nSeen: b"), [("f", {"city": "a\n\nSeen: b"})]),
        ('{"a": 1}', []),
        ("```json\n[1]\n```", []),
        ("{{ no JSON }}", []),
    ],
)
def test_a_stop_string_after_what_may_be_a_call_ends_the_reply_at_once(text, calls, stop):
    reply = saying_model(f"{text}{stop}made up" + " and on" * 20).generate("Hi", tools=TOOLS, stop=stop, tree="off")
    assert (called(reply), reply.text, reply.answer) == (calls, text, "" if calls else text)
    assert len(reply.token_ids) <= len(text + stop) + 5
