"""Thinking and tool calls under the templates of Qwen3.5, 3.6 and 3.8, and where their later prompts part."""

import json
import re
from pathlib import Path

import huggingface_hub
import jsonschema
import pytest

from internals import loaded_of
from qwen_templates import ADDED, SPECIAL, VERSIONS, own_template, published_template, qwen_template
from scripted import babble, peak, prompt_text, saying_model, scripted_model
from trained_tokenizers import KINDS, trained_tokenizer
from treespec.core.options import Options
from treespec.core.tree import shared_length
from treespec.text.chat_template import ChatTemplate

ARGUMENTS = {"city": "Oslo\nNorway", "days": 3, "is_metric": True, "hours": [6, 18]}
TYPES = {"city": "string", "days": "integer", "is_metric": "boolean", "hours": "array"}
TOOL = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}},
}
THOUGHT = ("I should look.\n", "</think>", "\n\n")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments=ARGUMENTS):
    return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def written_call(version):
    values = {**ARGUMENTS, "is_metric": True if version == "3.5" else "true"}
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return "<tool_call>", f"\n<function=weather>\n{elements}</function>\n", "</tool_call>"


def qwen(version, *pieces, **settings):
    settings |= {"template": qwen_template(version), "is_hybrid": True, "context": 8192}
    return saying_model(*pieces, "<|im_end|>", added=ADDED, special=SPECIAL, **settings)


SYSTEM, RESULT = {"role": "system", "content": "Be brief. "}, {"role": "tool", "content": "Rain", "tool_call_id": "1"}
LOOP = [SYSTEM, user("Oslo?"), assistant("", reasoning_content="Hm.", tool_calls=[call(), call({})]), RESULT, RESULT]
CONVERSATIONS = [
    [user(" Hello\n")],
    [SYSTEM, user("A"), assistant("Hm.\n</think>\n\nB"), user("C"), assistant("<think>\nSo.\n</think>\n\nD")],
    [user("A"), assistant("B", reasoning_content=" Hm."), user("C")],
    LOOP,
    [*LOOP, assistant("Again.", tool_calls=[call()]), RESULT, assistant("Rain."), user("Thanks")],
]


@pytest.mark.large
@pytest.mark.parametrize("version", VERSIONS)
def test_the_tests_own_template_renders_as_the_published_one(version):
    try:
        source = published_template(version)
        source = (
            source
            or Path(huggingface_hub.hf_hub_download(f"Qwen/Qwen{version}-27B", "chat_template.jinja")).read_text()
        )
    except OSError as error:
        pytest.skip(f"cannot download the template ({error})")
    published, own = ChatTemplate(source, {}), ChatTemplate(own_template(version), {})
    switches = [
        {},
        {"enable_thinking": False},
        {"preserve_thinking": True},
        {"preserve_thinking": False},
        {"add_generation_prompt": False},
    ]
    for messages in [*CONVERSATIONS, [SYSTEM], [user("A"), SYSTEM]]:
        for variables in ({"reasoning_effort": "medium", **each} for each in switches):
            assert own.render(messages, (), variables) == published.render(messages, (), variables)
            with_tools = (each.render(messages, [{"function": TOOL}], variables) for each in (own, published))
            assert (
                len({re.sub(r"(?s)system\n.*?(Be brief.)?<\|im_end", r"\1", text, count=1) for text in with_tools}) == 1
            )


@pytest.mark.parametrize("version", VERSIONS)
def test_the_prompt_opens_the_thinking_unless_it_is_off(version):
    reply = qwen(version, *THOUGHT, "Rain.").generate("Oslo?")
    assert (reply.thinking, reply.answer, reply.finish_reason) == ("I should look.", "Rain.", "stop")
    reply = qwen(version, "Rain.").generate("Oslo?", think=False)
    assert (reply.thinking, reply.answer) == ("", "Rain.")


@pytest.mark.parametrize(
    ("version", "keeps"), [("3.5", False), ("3.6", False), ("3.6", True), ("3.8", False), ("3.8", True)]
)
def test_a_chats_earlier_thinking_is_dropped_or_shown_once(version, keeps):
    model = qwen(version, *THOUGHT, "Rain.")
    (chat := model.chat()).send("Oslo?")
    text = prompt_text(model, [*chat.messages, user("Rome?")], chat_template_kwargs={"preserve_thinking": keeps})
    assert "assistant\n" + "<think>\nI should look.\n</think>\n\n" * keeps + "Rain.<|im_end|>" in text


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"tools": [{**TOOL, "strict": True}]}])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_loop_of_calls_is_read_and_computes_only_the_results(version, options):
    options = {"tools": [TOOL], "think": True, **options}
    model = qwen(version, *THOUGHT, *written_call(version))
    chat = model.chat(**options)
    events = list(chat.stream("Oslo?"))
    for _ in range(2):
        first = events[-1].reply
        assert (first.thinking, first.answer) == ("I should look.", "")
        assert [(each.name, each.arguments) for each in first.tool_calls] == [("weather", ARGUMENTS)]
        assert json.loads("".join(delta.arguments for event in events for delta in event.call_deltas)) == ARGUMENTS
        events = list(chat.stream([RESULT]))
        assert events[-1].reply.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1


@pytest.mark.parametrize("version", VERSIONS)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(version):
    schema = {**TOOL["parameters"], "required": ["days", "is_metric"], "additionalProperties": False}
    schema["properties"] = {"days": {"enum": [1, 2]}, "is_metric": {"type": "boolean"}}
    model = qwen(version, "No.", otherwise=lambda text: babble(266)(text) + peak(265, 266))
    for seed in range(3):
        reply = model.generate(
            "Oslo?", tools=[{**TOOL, "parameters": schema}], tool_choice="required", seed=seed, temperature=1
        )
        jsonschema.validate(reply.tool_calls[0].arguments, schema)


@pytest.mark.parametrize("version", VERSIONS)
def test_arguments_may_be_a_mapping_or_json(version):
    model = qwen(version)
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        text = prompt_text(model, [user("Oslo?"), assistant("", tool_calls=[call(arguments)]), RESULT], tools=[TOOL])
        assert "".join(written_call(version)) in text and "<tool_response>\nRain\n</tool_response>" in text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_special_tokens", [True, False])
@pytest.mark.parametrize("version", ["3.5", "3.8"])
def test_a_boundary_is_just_before_where_the_later_prompt_parts(version, has_special_tokens, kind):
    tokenizer = type(trained_tokenizer(kind)).from_str(trained_tokenizer(kind).to_str())
    tokenizer.add_special_tokens(list(SPECIAL * has_special_tokens))
    encoder = loaded_of(
        scripted_model(babble(), tokenizer=tokenizer, template=qwen_template(version), context=8192)
    ).encoder
    turns = [user("The <|im_end|> keeper?"), assistant("He slept.", reasoning_content="The lamp.")] * 3
    messages, options = [SYSTEM, *turns, *LOOP[1:]], Options.of({"tools": [TOOL]})
    encoded = encoder.prepare(messages, options)
    boundaries = encoder.find_boundaries(messages, encoded, options)

    def parts_at(other, **changes):
        return shared_length(encoded.ids, encoder.encode(other, Options.of({"tools": [TOOL], **changes})))

    expected = [
        *sorted([parts_at(messages, add_generation_prompt=False), parts_at([*messages, assistant("A"), user("B")])]),
        parts_at([SYSTEM, user("ships")]),
        parts_at([*messages[:5], user("ships")]),
    ]
    found = [*boundaries.replies, boundaries.system, *boundaries.turns]
    assert all(0 <= end - each <= 3 for each, end in zip(found, expected, strict=True)), (found, expected)
