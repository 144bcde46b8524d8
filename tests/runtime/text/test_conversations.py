"""Every conversation that OpenAI's API allows reaches the model, whatever its template refuses or drops."""

import json
import re
from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

import templates
import treespec
from byte_text import TEMPLATE
from checkpoints import edit_json, make_checkpoint, quick_export
from scripted import prompt_text, saying_model
from treespec import TreespecError

TOOL = {"type": "function", "function": {"name": "weather"}}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(*ids, arguments='{"city": "Oslo"}'):
    return assistant(
        None, tool_calls=[{"id": each, "function": {"name": "weather", "arguments": arguments}} for each in ids]
    )


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@cache
def model_with(template):
    return saying_model("ok", template=template)


def shown(template, messages, **options):
    return prompt_text(model_with(template), messages, **options)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("GEMMA_2", [system("S"), user("A")], "[user]S\n\nA\n"),
        ("GEMMA_2", [user("A"), user("B")], "[user]A\n\nB\n"),
        ("GEMMA_2", [assistant("Hi"), user("A")], "[user]\n[assistant]Hi\n[user]A\n"),
        ("GEMMA_2", [system("S"), assistant("Hi"), user("A")], "[user]S\n[assistant]Hi\n[user]A\n"),
        ("GEMMA_3", [system("S"), {"role": "developer", "content": "D"}, user("A")], "S\n\nD[user]A\n"),
        ("FIRST_SYSTEM_ONLY", [system("S"), system("T"), user("A")], "[system]S\n\nT[user]A\n"),
        (
            "FIRST_SYSTEM_ONLY",
            [system("S"), user("A"), assistant("B"), system("T"), user("C")],
            "[system]S[user]A\n[assistant]B\n[user]T\n\nC\n",
        ),
        ("LAST_SYSTEM_ONLY", [system("S"), system("T"), user("A")], "[system]S\n\nT[user]A\n"),
        ("FIRST_SYSTEM_ONLY", [system("A"), system("A"), user("A")], "[system]A\n\nA[user]A\n"),
        ("NEMO", [user("A"), assistant(None), user("B")], "[user]A[assistant] [user]B"),
        (
            "HERMES",
            [user("A"), assistant([{"type": "refusal", "refusal": "No"}]), user("B")],
            "[user]A[assistant]No[user]B",
        ),
        ("HERMES", [user("A"), {"role": "assistant", "refusal": "No"}, user("B")], "[user]A[assistant]No[user]B"),
        ("HERMES", [user("A"), assistant("B", function_call={"name": None}, reasoning={})], "[user]A[assistant]B"),
        ("HERMES", [user("A"), {"role": "function", "name": "f", "content": "9"}], "[user]A[tool]9"),
    ],
)
def test_a_conversation_is_rewritten_as_little_as_its_template_needs(template, messages, expected):
    assert shown(templates.ALL[template], messages) == f"{expected}[assistant]"


def test_nemo_keeps_the_system_prompt_after_a_result_and_takes_foreign_ids():
    ids = "call_0123456789abcdef", "call_0123456789abcdeg"
    messages = [system("S"), user("A"), calls(*ids), result(ids[0], "cold"), result(ids[1], "wet")]
    text = shown(templates.NEMO, messages, tools=[TOOL])
    assert "[user]S\n\nA[assistant][TOOL_CALLS][" in text
    assert len(set(re.findall(r"\[tool ([0-9a-z]{9})\]", text))) == 2


def test_llama_gets_each_of_several_calls_with_its_own_result():
    text = shown(templates.LLAMA, [user("A"), calls("1", "2"), result("2", "second"), result("1", "first")])
    call = '[assistant]{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert text == f"[user]A{call}[tool]first{call}[tool]second[assistant]"


@pytest.mark.parametrize("template", templates.ALL)
def test_arguments_that_were_cut_short_stay_text(template):
    messages = [user("A"), calls("1", arguments='{"city": "Osl'), result("1", "error")]
    assert "Osl" in shown(templates.ALL[template], messages, tools=[TOOL])


def test_phi_gets_its_tools_in_the_system_message_and_its_calls_in_its_own_syntax():
    text = shown(templates.PHI, [system("S"), user("A"), calls("1"), result("1", "9")], tools=[TOOL])
    assert text.startswith('[system]S<|tool|>[{"name": "weather"}]<|/tool|>[user]A[assistant]<|tool_call|>[{"name"')


TURNS = st.lists(
    st.sampled_from(["system", "developer", "user", "assistant", "empty", "call", "calls", "result"]),
    min_size=1,
    max_size=7,
)


@pytest.mark.parametrize("template", templates.ALL)
@given(turns=TURNS, has_tools=st.booleans())
@settings(max_examples=40)
def test_no_order_of_roles_is_refused_or_loses_text(template, turns, has_tools):
    messages = []
    for at, turn in enumerate(turns):
        ids = [f"call_{at}_{each}" for each in range({"call": 1, "calls": 3}.get(turn, 0))]
        if ids:
            messages += [calls(*ids), *(result(each, f"<{each}>") for each in ids)]
        elif turn == "result":
            messages.append(result("unknown", f"<{at}>"))
        else:
            messages.append(assistant(None) if turn == "empty" else {"role": turn, "content": f"<{at}>"})
    source, tools = templates.ALL[template], [TOOL] if has_tools else None
    text = shown(source, messages, tools=tools)
    assert [text.count(each["content"]) for each in messages if each["content"]] == [1] * sum(
        bool(each["content"]) for each in messages
    )
    assert text.count("Oslo") == sum(len(each.get("tool_calls", ())) for each in messages)
    assert "weather" in text or not has_tools
    if set(turns) <= {"system", "user", "assistant"} and not tools:  # what transformers shows whole is left as it is
        try:
            (expected,), _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True)
        except Exception:
            return
        assert text == expected or not all(each["content"] in expected for each in messages)


@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("sent", ["reasoning_content", "thinking", "reasoning"])
def test_past_thinking_reaches_the_template_under_any_name(read, sent):
    template = f"{{% for m in messages %}}{{{{ m.{read} }}}}|{{% endfor %}}"
    assert shown(template, [user("A"), assistant("B", **{sent: "hm"}), user("C")]) == "|hm||"


@pytest.mark.parametrize("place", ["list", "files"])
def test_the_tool_use_template_is_chosen_as_in_transformers(tmp_path, place):
    for_tools = "{% for tool in tools %}OWN {{ tool.function.name }}{% endfor %}" + templates.HERMES
    folder = make_checkpoint(tmp_path / "model", max_position_embeddings=512)
    if place == "list":
        named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": for_tools}]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    loop = [user("A"), {**calls("1", arguments={"city": "Oslo"}), "content": ""}, result("1", "9")]
    with treespec.load(quick_export(folder).folder) as model:
        for messages, tools in [(loop, [TOOL]), (loop[:1], None)]:
            expected = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
            assert model.tokenize(messages, tools=tools) == expected["input_ids"]


def test_tools_that_their_own_template_fails_on_are_described():
    model = saying_model("ok", tool_use="{{ tools[0].function.parameters.missing.field }}")
    assert json.dumps(TOOL["function"]) in prompt_text(model, "Hi", tools=[TOOL])


@pytest.mark.parametrize("template", ["HERMES", "GEMMA_3", "NEMO"])
@pytest.mark.parametrize("begun", ["Monday,", "Monday, ", "Monday,\n"])
def test_a_last_message_is_continued_as_in_transformers(template, begun):
    messages, source = [user("Days?"), assistant(begun)], templates.ALL[template]
    (expected,), _ = render_jinja_template([messages], chat_template=source, continue_final_message=True)
    assert shown(source, messages, continue_final_message=True) == expected


def test_a_chat_extends_the_message_that_it_continues():
    chat = saying_model(" Tuesday").chat()
    assert chat.send([user("Days?"), assistant("Monday,")], continue_final_message=True).answer == " Tuesday"
    assert chat.messages == [user("Days?"), assistant("Monday, Tuesday")]


def test_a_continued_thought_is_thinking():
    model = saying_model(" so.", "</think>", "Yes", added=["<think>", "</think>"])
    reply = model.generate([user("?"), assistant("<think>Hm,")], continue_final_message=True)
    assert (reply.thinking, reply.answer) == ("so.", "Yes")


def test_a_reply_ends_at_the_token_that_closes_a_turn():
    template = "{% for m in messages %}<|go|>{{ m.role }}:{{ m.content }}<|stop|>\n{% endfor %}<|go|>assistant:"
    model = saying_model("Oslo", "<|stop|>", "user: more", special=["<|go|>", "<|stop|>"], template=template)
    assert model.generate("?").text == model.generate("?", regex="Oslo.*").text == "Oslo"
    assert model.generate("?", raw=True).text == "Oslouser: more"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([{**user("A"), "extra": nested(600)}], "Message 1 is nested deeper than the limit of 100"),
        ([{**user("A"), "extra": [0] * 300_000}], "Message 1 has more than the limit of 250,000"),
        ([user([{"type": "image_url"}])], "reads text alone"),
        ([user("A"), assistant("", tool_calls=[{"function": {}}])], "tool_calls of message 2"),
        ([user("A"), calls("1", arguments=7)], "tool_calls of message 2"),
        ([user("\ud800")], "not valid Unicode"),
        ([user("\ud800<s>")], "not valid Unicode"),
        ([calls(*range(5000))], "at least 5001 tokens"),
        ([calls(1, 2, arguments=json.dumps({"a": [[]] * 130_000}))], "arguments have more than the limit of 250,000"),
        ([user("A")] * 5000, "at least 5000 tokens"),
    ],
)
def test_bad_messages_are_refused_with_the_cause(messages, words):
    with pytest.raises(TreespecError, match=words):
        model_with(TEMPLATE).tokenize(messages)
