"""gpt-oss's harmony format: reading replies, writing them back, and switching or limiting thinking."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from channel_models import ANALYSIS, COMMENTARY, FINAL, HARMONY_TAGS, NEXT, harmony_model
from internals import loaded_of
from scripted import peak, prompt_text
from treespec.text.call_parser import CallParser
from treespec.text.call_syntax import HARMONY
from treespec.text.harmony import HarmonyParser
from treespec.text.tags import Tags

CITY = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}, {"name": "get-time"}]
STRICT = [{**TOOLS[0], "strict": True}, TOOLS[1]]
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
HEAD = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = ("weather", {"city": "Oslo"})
TAGS = Tags({tag: index for index, tag in enumerate(HARMONY_TAGS)})


def parts(reply):
    return reply.thinking, reply.answer, [(call.name, call.arguments) for call in reply.tool_calls]


def read(text, cuts=(), finish_reason="stop"):
    """Return the spans of a reply that arrives in pieces, with neighbours of one kind joined."""
    parser, text, joined = HarmonyParser(TAGS, False, CallParser(TOOLS, TAGS, HARMONY)), TAGS.mark_all(text), []
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        for span in parser.add(text[start:end], finish_reason if end is None else None):
            if not joined or joined[-1][0] != span.kind:
                joined.append([span.kind, "", []])
            joined[-1][1] += span.text
            joined[-1][2] += [(call.name, call.arguments) for call in span.calls]
    return joined


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize(
    ("said", "wanted"),
    [
        (f"{THOUGHT}{FINAL}Hi.<|return|>more", ("Hm.", "Hi.", [])),
        (f"{THOUGHT}{THOUGHT}{COMMENTARY}So.{NEXT}{FINAL}Hi.", ("Hm.\n\nHm.", "So.\n\nHi.", [])),
        (f'{THOUGHT}{COMMENTARY}Wait.{NEXT}{HEAD}{{"city":"Oslo"}}<|call|>more', ("Hm.", "Wait.", [OSLO])),
        (' to=functions.weather<|channel|>commentary json<|message|>{"city":"Oslo"}', ("", "", [OSLO])),
        ("<|channel|>analysis to=get-time<|constrain|>json<|message|><|call|>", ("", "", [("get-time", {})])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        # Malformed replies
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.{FINAL}Hi.", ("Hm.", "Hi.", [])),
        (f"{THOUGHT}<|channel|>final Hi.", ("Hm.", " Hi.", [])),
        ("Just text.", ("", "Just text.", [])),
        (f'{HEAD}{{"city":', ("", f'{HEAD}{{"city":', [])),
        ("<|channel|>analysis to=python<|message|>1+1", ("", "<|channel|>analysis to=python<|message|>1+1", [])),
    ],
)
def test_a_reply_is_split_by_its_channels(said, wanted, are_special):
    events = list(harmony_model(said, are_special=are_special).stream("Hi", tools=TOOLS, tree="off"))
    assert parts(reply := events[-1].reply) == wanted and reply.finish_reason == "stop"
    assert tuple("".join(getattr(event, part) for event in events) for part in ("thinking", "answer")) == wanted[:2]
    assert reply.text == said.partition("<|return|>")[0].partition("<|call|>")[0]


CUTS = st.lists(st.integers(0, 200), max_size=30)
BODIES = st.lists(st.sampled_from([*'a \n"é{', "to=", "final"]), min_size=1, max_size=6).map("".join)
MESSAGES = st.lists(st.tuples(st.sampled_from([ANALYSIS, COMMENTARY, FINAL]), BODIES), max_size=3)


@given(MESSAGES, st.sampled_from([HARMONY.head, *HARMONY.other_heads]), st.dictionaries(BODIES, BODIES), CUTS)
@settings(max_examples=40)
def test_messages_and_a_call_are_read_back_from_any_pieces(messages, head, arguments, cuts):
    call = head.replace("{NAME}", "weather") + json.dumps(arguments)
    spans = read("".join(header + body + NEXT for header, body in messages) + call, cuts)
    wanted = [["thinking" if header == ANALYSIS else "answer", body, []] for header, body in messages]
    assert [span for span in spans if span[0] in ("thinking", "answer")] == wanted
    assert spans[-1][2] == [("weather", arguments)]


NOISE = [
    *HARMONY_TAGS[:5],
    ANALYSIS,
    FINAL,
    NEXT,
    HEAD,
    "assistant",
    "analysis",
    " to=",
    "weather",
    "{}",
    " ",
    "w" * 99,
]


@given(st.lists(st.sampled_from(NOISE), max_size=10).map("".join), CUTS, st.sampled_from(["stop", "length"]))
@settings(max_examples=150)
def test_any_text_is_kept_whole_and_read_alike_in_any_pieces(text, cuts, finish_reason):
    spans = read(text, cuts, finish_reason)
    assert "".join(span[1] for span in spans) == text and spans == read(text, (), finish_reason)


def test_a_reply_that_is_cut_off_shows_no_header_and_no_unfinished_call():
    model = harmony_model(f"{THOUGHT}{FINAL}Hi.")
    assert {model.generate("Hi", max_tokens=count).answer for count in range(1, 34)} == {"", "H", "Hi"}
    reply = harmony_model(HEAD + "{}").generate("Hi", tools=TOOLS, max_tokens=len(TAGS.mark_all(HEAD)))
    assert parts(reply) == ("", HEAD, [])


def test_arguments_are_streamed_before_the_call_ends():
    *early, last = harmony_model(f'{THOUGHT}{HEAD}{{"city":"Oslo"}}<|call|>').stream("Hi", tools=TOOLS, tree="off")
    assert "".join(delta.arguments for event in early for delta in event.call_deltas) == '{"city": "Oslo"'
    assert [(delta.arguments, delta.call) for delta in last.call_deltas] == [("}", last.reply.tool_calls[0])]


def test_stop_strings_apply_to_the_answer_alone():
    reply = harmony_model(f"{ANALYSIS}a fin{NEXT}{FINAL}one fin two").generate("Hi", stop="fin")
    assert (*parts(reply), reply.text) == ("a fin", "one ", [], f"{ANALYSIS}a fin{NEXT}{FINAL}one ")


def test_the_end_of_a_message_is_no_end_token_even_if_the_checkpoint_says_so():
    end = loaded_of(harmony_model("")).tokenizer.token_to_id("<|end|>")
    assert harmony_model(f"{THOUGHT}{FINAL}Hi.<|return|>", end_ids=[end]).generate("Hi").answer == "Hi."


@pytest.mark.parametrize(
    ("options", "effort", "ending"),
    [
        ({}, "medium", ""),
        ({"reasoning_effort": "high"}, "high", ""),
        ({"reasoning_effort": "max"}, "high", ""),
        ({"reasoning_effort": "minimal", "regex": "a"}, "low", ""),
        ({"think": False}, "low", ANALYSIS + NEXT + FINAL),
        ({"reasoning_effort": "none"}, "low", ANALYSIS + NEXT + FINAL),
        ({"regex": "a"}, "low", ANALYSIS + NEXT + FINAL),
        ({"think": False, "tools": TOOLS}, "low", ANALYSIS + NEXT),
    ],
)
def test_effort_goes_to_the_template_and_off_is_an_empty_analysis(options, effort, ending):
    text = prompt_text(harmony_model(""), "Hi", **options)
    assert text.startswith(f"<|start|>system<|message|>{effort}") and text.endswith(f"Hi{NEXT}{ending}")


def test_a_model_that_has_no_levels_says_so(caplog):
    assert harmony_model("Hi", template="{{ messages[0].content }}").generate("Hi", reasoning_effort="low").text == "Hi"
    assert "no levels" in caplog.text


def stubborn_model():
    """A model that would write one analysis after another for ever, and otherwise answers."""

    def logits(text):
        written = tokenizer.decode(text, skip_special_tokens=False).rpartition("Hi")[2]
        scores = peak(tokenizer.token_to_id("x" if ANALYSIS in written.rpartition("<|end|>")[2] else "<|return|>"), 265)
        for weight, wanted in ((1.2, NEXT + ANALYSIS), (1.1, NEXT + FINAL + "Yes")):
            begun = "<|end|>" + written.rpartition("<|end|>")[2]
            if wanted.startswith(begun) and wanted != begun:
                scores[tokenizer.encode(wanted[len(begun) :]).ids[0]] += weight * 30 * (scores.max() < 40)
        return scores * 10

    tokenizer = loaded_of(model := harmony_model("", otherwise=logits)).tokenizer
    return model


@pytest.mark.parametrize(
    ("options", "thinking"),
    [({"thinking_budget": 3}, "xxx"), ({"thinking_budget": 0}, ""), ({"think": False, "tools": TOOLS}, "")],
)
def test_thinking_ends_at_its_budget_and_does_not_begin_anew(options, thinking):
    assert parts(stubborn_model().generate("Hi", max_tokens=60, **options)) == (thinking, "Yes", [])


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("think", [True, None])
@pytest.mark.parametrize(
    "form", [{"regex": '"(Oslo|Rome)"'}, {"grammar": 'root ::= "\\"Rome\\""'}, {"schema": CITY["properties"]["city"]}]
)
def test_a_format_applies_to_the_final_message(form, think, tools):
    def reply_to(prompt):
        return "Paris" if prompt.endswith(FINAL) else THOUGHT * (ANALYSIS not in prompt) + FINAL + "Paris"

    thinking, answer, calls = parts(harmony_model(reply_to).generate("Hi", think=think, tools=tools, **form))
    assert (thinking, calls) == ("Hm." if think else "", []) and json.loads(answer) in ("Oslo", "Rome")


def test_a_format_cannot_be_skipped_by_leaving_the_analysis_open():
    reply = harmony_model(f"{ANALYSIS}Hm.{FINAL}Paris").generate("Hi", think=True, regex="Oslo", thinking_budget=5)
    assert reply.answer == "Oslo"


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_required_call_follows_any_thinking(choice, think):
    reply = harmony_model(f"{THOUGHT}{FINAL}No.").generate("Hi", tools=TOOLS[:1], tool_choice=choice, think=think)
    assert parts(reply) in [("Hm." * think, "", [("weather", {"city": city})]) for city in ("Oslo", "Rome")]


@pytest.mark.parametrize("head", [HARMONY.head, *HARMONY.other_heads])
def test_a_strict_tool_is_enforced_from_its_header_on(head):
    said = f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{head.replace('{NAME}', 'weather')}" + '{"city": "Os"}'
    assert parts(harmony_model(said).generate("Hi", tools=STRICT)) == ("Hm.", "Wait.", [OSLO])


def test_a_strict_tool_need_not_be_called():
    assert parts(harmony_model(f"{THOUGHT}{FINAL}Hi.").generate("Hi", tools=STRICT)) == ("Hm.", "Hi.", [])


@pytest.mark.parametrize("options", [{}, {"tools": STRICT}, {"regex": " two", "think": True}])
def test_a_prefilled_reply_goes_on_in_the_final_message(options):
    model, begun = harmony_model(" two"), [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "One"}]
    assert prompt_text(model, begun, continue_final_message=True).endswith(f"{FINAL}One")
    assert parts(model.generate(begun, continue_final_message=True, **options)) == ("", " two", [])
    reply = model.generate(begun, continue_final_message=True, tools=TOOLS, tool_choice="get-time")
    assert parts(reply) == ("", "", [("get-time", {})])


def test_several_calls_and_their_preamble_all_reach_the_prompt():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("a", "b")]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "thinking": None},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("b", "a")),
    ]
    turns = [
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name}<|message|>{name.upper()}{NEXT}"
        for name in ("a", "b")
    ]
    assert prompt_text(harmony_model(""), messages).endswith(f"{ANALYSIS}Hm.\n\nWait.{NEXT}{''.join(turns)}")


def test_a_chat_keeps_thinking_apart_and_goes_on_after_it_is_saved(tmp_path):
    model = harmony_model(f"{THOUGHT}{FINAL}Yes.<|return|>")
    (chat := model.chat()).send("Hi")
    chat.save(tmp_path / "chat.json")
    (again := model.chat()).load(tmp_path / "chat.json")
    assert again.messages[-1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert again.send("Sure?").answer == "Yes."


@pytest.mark.parametrize("are_special", [True, False])
def test_no_message_can_hold_a_tag(are_special):
    def tags_in_prompt(text):
        ids = model.tokenize([{"role": role, "content": text, "thinking": text} for role in ("user", "assistant")])
        return [token for token in ids if token > 257]

    model = harmony_model("", are_special=are_special)
    assert tags_in_prompt("".join(HARMONY_TAGS) + ANALYSIS) == tags_in_prompt("Hi")
