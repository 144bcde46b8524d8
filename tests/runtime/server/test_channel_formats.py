"""Gemma 4 and gpt-oss through each SDK: a tool loop, and the levels of thinking."""

import json

import pytest

from channel_models import ANALYSIS, COMMENTARY, FINAL, NEXT, gemma_model, harmony_model
from servers import ADD, anthropic_client_of, client_of, ollama_client_of, serving

HI = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "add", "parameters": ADD}


def gemma_reply(prompt):
    if prompt.endswith("<tool_call|><|tool_response>add=4<tool_response|><|channel>thought\n") and "Sum." in prompt:
        return "Done.<channel|>Four.<turn|>"
    return "<|channel>thought\nSum.<channel|>Wait.<|tool_call>call:add{a:2,b:2}<tool_call|><|tool_response>"


def harmony_reply(prompt):
    if prompt.endswith(f'{{"a": 2, "b": 2}}<|call|><|start|>functions.add<|message|>4{NEXT}') and "Sum." in prompt:
        return f"{ANALYSIS}Done.{NEXT}{FINAL}Four.<|return|>"
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2,"b":2}<|call|>'
    return f"{ANALYSIS}Sum.{NEXT}{COMMENTARY}Wait.{NEXT}{call}"


@pytest.fixture(scope="module", params=["gemma", "harmony"])
def url(request):
    with serving(gemma_model(gemma_reply) if request.param == "gemma" else harmony_model(harmony_reply)) as url:
        yield url


def test_a_tool_loop_through_chat_completions(url):
    asked = {"model": "m", "tools": [{"type": "function", "function": FUNCTION}], "reasoning_effort": "low"}
    with client_of(url) as client:
        with client.chat.completions.stream(messages=[HI], **asked) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": str(sum(json.loads(call.function.arguments).values())),
        }
        message = client.chat.completions.create(messages=[HI, choice.message, result], **asked).choices[0].message
    assert (message.reasoning_content, message.content) == ("Done.", "Four.")


def test_a_tool_loop_through_responses(url):
    asked = {"model": "m", "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "high"}}
    with client_of(url) as client:
        output = client.responses.create(input=[HI], **asked).output
        assert [item.type for item in output] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "4"}
        with client.responses.stream(input=[HI, *output, result], **asked) as stream:
            assert stream.get_final_response().output_text == "Four."


def test_a_tool_loop_through_messages(url):
    asked = {"model": "m", "max_tokens": 999, "tools": [{"name": "add", "input_schema": ADD}]}
    asked["thinking"] = {"type": "adaptive"}
    with anthropic_client_of(url) as client:
        with client.messages.stream(messages=[HI], **asked) as stream:
            blocks = stream.get_final_message().content
        assert [block.type for block in blocks] == ["thinking", "text", "tool_use"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": str(sum(blocks[-1].input.values()))}
        messages = [HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        assert client.messages.create(messages=messages, **asked).content[-1].text == "Four."


def test_a_tool_loop_through_ollama(url):
    asked = {"tools": [{"type": "function", "function": FUNCTION}], "think": True}
    with ollama_client_of(url) as client:
        message = client.chat("m", [HI], **asked).message
        result = {
            "role": "tool",
            "tool_name": "add",
            "content": str(sum(message.tool_calls[0].function.arguments.values())),
        }
        chunks = [chunk.message for chunk in client.chat("m", [HI, message, result], stream=True, **asked)]
    assert ["".join(getattr(each, part) or "" for each in chunks) for part in ("thinking", "content")] == [
        "Done.",
        "Four.",
    ]


def test_each_protocol_sets_the_effort():
    def tell_effort(prompt):
        effort = prompt.partition("<|end|>")[0].rpartition(">")[2]
        return f"{effort}, off" if prompt.endswith(FINAL) else FINAL + effort

    with (
        serving(harmony_model(tell_effort), reasoning_effort="high") as url,
        client_of(url) as openai,
        anthropic_client_of(url) as anthropic,
        ollama_client_of(url) as ollama,
    ):
        for asked, taken in [(None, "high"), ("minimal", "low"), ("medium", "medium"), ("none", "low, off")]:
            reply = openai.chat.completions.create(model="m", messages=[HI], reasoning_effort=asked)
            assert reply.choices[0].message.content == taken
            assert openai.responses.create(model="m", input="Hi", reasoning={"effort": asked}).output_text == taken
        for asked, taken in [(True, "high"), ("low", "low"), (False, "low, off")]:
            assert ollama.chat("m", [HI], think=asked).message.content == taken
        for asked, taken in [
            ({}, "high"),
            ({"output_config": {"effort": "medium"}}, "medium"),
            ({"thinking": {"type": "disabled"}}, "low, off"),
        ]:
            assert anthropic.messages.create(model="m", max_tokens=99, messages=[HI], **asked).content[0].text == taken
