"""Tools: what reaches the template, and what may be called."""

import json

import pytest

from byte_text import byte_tokenizer
from scripted import babble, reciting_model, scripted_model
from treespec import TreespecError

WEATHER = {
    "name": "weather",
    "description": "Looks outside",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Köln"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CALL = '{"name": "weather", "arguments": {"city": "Köln"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
# Like Llama 3's, it knows tools, and spells a call as bare JSON with "parameters".
BARE_TEMPLATE = (
    "{% for tool in tools or [] %}[has]{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}{% endfor %}{{ mood }}[assistant]"
)


def shown(model, prompt, **options):
    return byte_tokenizer().decode(model.tokenize(prompt, **options))


def test_a_chat_calls_a_tool_and_reads_its_result():
    model = reciting_model(lambda prompt: "It rains." if "9 degrees" in prompt else TAGGED, context=2048)
    chat = model.chat(tools=[WEATHER], system="Be brief.")
    (call,) = (reply := chat.send("Weather?")).tool_calls
    assert (call.name, call.arguments, reply.answer) == ("weather", {"city": "Köln"}, "")
    second = chat.send([{"role": "tool", "tool_call_id": call.id, "content": "9 degrees"}])
    assert (second.answer, second.tool_calls) == ("It rains.", [])
    assert second.cached_tokens >= reply.prompt_tokens + len(reply.token_ids) - 1
    prompt = shown(model, chat.messages[:-1], tools=[WEATHER])
    assert prompt.index("Be brief.") < prompt.index(json.dumps(WEATHER, ensure_ascii=False)) < prompt.index(TAGGED)
    assert prompt.endswith("[user]<tool_response>\n9 degrees\n</tool_response>\n[assistant]")


def test_a_template_that_knows_tools_spells_them_itself():
    model = scripted_model(babble(), template=BARE_TEMPLATE)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    assert shown(model, messages, tools=[WEATHER], chat_template_kwargs={"mood": "calm"}) == (
        '[has]weather[user]Hi[assistant]{"name": "weather", "parameters": {"city": "Oslo"}}[tool]9calm[assistant]'
    )


@pytest.mark.parametrize(
    ("template", "start"),
    [({}, '<tool_call>\n{"name": "weather", "arguments'), ({"template": BARE_TEMPLATE}, '{"name": "weather", "param')],
)
def test_a_required_call_is_enforced_in_the_templates_own_form(template, start):
    model, tools = scripted_model(babble(), context=2048, **template), [WEATHER, {"name": "clock"}]
    reply = model.generate("Hi", tools=tools, tool_choice="weather")
    assert reply.text.startswith(start)
    assert [call.arguments["city"] in ("Oslo", "Köln") for call in reply.tool_calls] == [True]
    assert reply.token_ids == model.generate("Hi", tools=tools, tool_choice="weather", tree="off").token_ids
    chosen = (model.generate("Hi", tools=tools, tool_choice="required", temperature=9, seed=seed) for seed in range(8))
    assert {reply.tool_calls[0].name for reply in chosen} == {"weather", "clock"}


@pytest.mark.parametrize("options", [{}, {"tools": [WEATHER], "tool_choice": "none"}])
def test_a_call_stays_text_when_no_tool_may_be_called(options):
    reply = reciting_model(lambda prompt: TAGGED, context=2048).generate("Hi", **options)
    assert (reply.answer, reply.tool_calls) == (TAGGED, [])


def test_a_required_call_has_just_the_listed_arguments_whatever_they_spell():
    tool = {"name": "echo", "parameters": {"properties": {"text": {"const": TAGGED}}, "required": ["text"]}}
    model = scripted_model(babble(), context=2048)
    for seed in range(4):
        (call,) = model.generate("Hi", tools=[tool], tool_choice="required", temperature=9, seed=seed).tool_calls
        assert call.arguments == {"text": TAGGED}


def test_a_prompt_may_open_the_thinking():
    template = "{{ messages[-1].content }}[assistant]<think>"
    reply = reciting_model(lambda prompt: "<think>\nHm.</think>Yes.", template=template).generate("Hi")
    assert (reply.text, reply.thinking, reply.answer) == ("\nHm.</think>Yes.", "Hm.", "Yes.")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [{"description": "nameless"}]}, "needs a name"),
        ({"tools": [{"name": 'a"b'}]}, "needs a name"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "schema of an object"),
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [WEATHER], "tool_choice": "clock"}, "no such tool"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tools": [WEATHER], "raw": True}, "raw prompt"),
    ],
)
def test_bad_tools_are_refused_at_the_call(storyteller, options, words):
    with pytest.raises(TreespecError, match=words):
        storyteller.stream("Hi", **options)
