"""The fields of OpenAI, llama.cpp, vLLM and Ollama: each is obeyed, refused or named in a warning."""

import json
import threading
from contextlib import closing

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from byte_text import EOS, TEMPLATE, byte_tokenizer
from scripted import peak, reciting_model, saying_model, scripted_model
from servers import answered, client_of, sent, serving
from treespec.server import fields, generation
from treespec.server.generation import WARNING_HEADER

HI = [{"role": "user", "content": "Hi"}]
H, E, L, X = byte_tokenizer().encode("Helx").ids
YES = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
THINK = ["<think>", "</think>"]
TOOL = {"type": "function", "function": {"name": "f"}}


def post(url, route="chat/completions", **asked):
    body = ({"messages": HI} if route.startswith("chat") else {"prompt": "Hi"}) | asked
    status, answer, headers = answered(url, f"/v1/{route}", json.dumps(body))
    return status, answer, headers[WARNING_HEADER]


def message_of(url, **asked):
    status, answer, warning = post(url, **asked)
    assert (status, warning) == (200, None), answer
    return answer["choices"][0]["message"]


@pytest.fixture(scope="module")
def url():
    """A model that says "Hello", and would rather end than go astray. Next to that it likes x."""
    model = saying_model("Hello", otherwise=lambda text: peak(EOS) / 2 + peak(X) / 3, context=512)
    with serving(model, max_body=4 << 20, tree="off") as url:
        yield url


@pytest.mark.parametrize(
    ("asked", "content"),
    [
        *(
            (asked, '{"a": 1}')
            for asked in [
                {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": YES}}},
                {"response_format": {"type": "json_schema", "json_schema": YES}},
                {"response_format": {"type": "json_schema", "schema": YES}},
                {"response_format": {"type": "json_object", "schema": YES}},
                {"json_schema": YES},
                {"guided_json": json.dumps(YES)},
                {"structured_outputs": {"json": YES}},
                {"format": YES},
            ]
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}, "max_tokens": 1}, "{"),
        ({"format": "json", "max_tokens": 1}, "{"),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
        ({"grammar": 'root ::= "A" "B"+'}, "AB"),
        ({"grammar": 'root ::= "A"', "tools": [TOOL]}, "A"),
        ({"guided_grammar": 'root ::= "A"'}, "A"),
        ({"grammar": {"type": "regex", "value": "a"}}, "a"),
        ({"regex": "", "ignore_eos": "false", "add_generation_prompt": 1, "options": {"stop": ""}}, "Hello"),
        ({"guided_regex": "a{2}"}, "aa"),
        ({"guided_choice": ["x (a+b)", "no"]}, "x (a+b)"),
        ({"structured_outputs": {"choice": ["He.", "no"]}}, "He."),
        ({"logit_bias": {str(L): -100}}, "He"),
        ({"logit_bias": [[E, False]]}, "H"),
        ({"logit_bias": [["lo", -100]]}, "He"),
        ({"bad_words": ["ll"]}, "Hel"),
        ({"allowed_token_ids": [H, E, EOS]}, "He"),
        ({"stop_token_ids": [L]}, "He"),
        ({"min_tokens": 7}, "Helloxx"),
        ({"ignore_eos": True, "max_tokens": 8}, "Helloxxx"),
        ({"stop": "el", "include_stop_str_in_output": True}, "Hel"),
        ({"n_predict": 2}, "He"),
        ({"options": {"num_predict": 2, "num_ctx": 128}}, "He"),
        ({"options": {"stop": ["l"], "seed": -1}}, "He"),
        ({"repeat_penalty": 100}, ""),
        # The ways to say "off", and fields that change nothing
        (
            {"max_tokens": -1, "top_k": -1, "seed": -1, "stop": "", "grammar": "", "format": "", "logit_bias": []},
            "Hello",
        ),
        ({"n_predict": -1, "repeat_penalty": 1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5}, "Hello"),
        ({"user": "me", "store": False, "cache_prompt": True, "n": 1, "thinking_budget_tokens": -1}, "Hello"),
        ({"reasoning_effort": "none", "think": False}, "Hello"),
    ],
    ids=str,
)
def test_a_field_that_constrains_the_reply_is_obeyed(url, asked, content):
    assert message_of(url, **asked)["content"] == content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"typical_p": 0.5, "mirostat": 2}, "typical_p, mirostat"),
        ({"options": {"repeat_last_n": 64}}, "options.repeat_last_n"),
        ({"do_sample": False, "schema": "public"}, "do_sample, schema"),
        ({"stop_token_ids": 2}, "stop_token_ids is ignored"),
        ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
        ({"options": {"stop": ["z"] * 17}}, "options.stop"),
        ({"messages": [{**HI[0], "images": ["AAAA"]}]}, "images and audio"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"new\r\nknob é": 1}, "new??knob??"),
        ({"repeat_penalty": "high"}, "repeat_penalty is ignored"),
        ({"grammar": 'root ::= "A"', "grammar_lazy": True}, "grammar, grammar_lazy"),
        ({"regex": "Hello", "guided_choice": ["a"]}, "guided_choice is ignored"),
        ({"reasoning_effort": "high"}, "cannot think"),
    ],
    ids=str,
)
def test_a_field_that_is_not_obeyed_is_named_in_a_header_and_once_in_the_log(asked, named, stream, caplog):
    with serving(saying_model("Hello"), tree="off") as url:
        for _ in range(2):
            status, answer, warning = post(url, stream=stream, **asked)
            assert (status, named in warning) == (200, True)
    assert stream or answer["choices"][0]["message"]["content"] == "Hello"
    assert [named in message for message in caplog.messages] == [True]


def test_a_schema_is_promised_only_with_strict(url):
    schema = {"type": "array", "not": {"const": []}, "items": {"const": 1}, "maxItems": 1}
    status, _, warning = post(url, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert (status, "not cannot be enforced" in warning) == (200, True)
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    assert post(url, response_format=strict)[0] == 400


def test_off_overrides_the_servers_defaults():
    with serving(saying_model("A reply of more than sixteen tokens"), max_tokens=2) as url:
        assert message_of(url)["content"] == "A "
        assert message_of(url, max_tokens=-1)["content"].endswith("tokens")
        assert post(url, "completions", max_tokens=-1)[1]["choices"][0]["text"].endswith("tokens")


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, "False"),
        ({"reasoning_effort": "low"}, "Truelow"),
        ({"reasoning": {"effort": "high"}}, "Truehigh"),
        ({"reasoning": {"enabled": False}}, "False"),
        ({"think": False}, "False"),
        ({"think": True}, "True"),
        ({"think": "false"}, "False"),
        ({"enable_thinking": 0}, "False"),
        ({"options": {"think": False}}, "False"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": None}}, "False"),
        ({"thinking": {"type": "disabled"}}, "False"),
        ({"enable_thinking": False}, "False"),
    ],
    ids=str,
)
def test_each_spelling_of_thinking_reaches_the_template(asked, shown):
    with serving(reciting_model(str, template="{{ enable_thinking }}{{ reasoning_effort }}[assistant]")) as url:
        assert message_of(url, **asked)["content"] == shown


@pytest.mark.parametrize(("asked", "taken"), [("high", "xhigh"), ("minimal", "low"), ("medium", "medium")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(asked, taken):
    check = "{{ raise_exception('?') if reasoning_effort | default('low') not in ('xhigh', 'medium', 'low') }}"
    with serving(reciting_model(str, template=check + "{{ reasoning_effort }}[assistant]")) as url:
        _, answer, warning = post(url, reasoning_effort=asked)
    assert answer["choices"][0]["message"]["content"] == taken and ("no level" in (warning or "")) == (asked != taken)


def test_a_model_that_always_thinks_is_stopped_by_no_effort():
    model = saying_model(
        "hm", THINK[1], "Yo", added=THINK, template=TEMPLATE + THINK[0], otherwise=lambda _: peak(X, 260) / 2
    )
    with serving(model) as url:
        _, answer, _ = post(url)
        assert answer["choices"][0]["message"]["reasoning_content"] == "hm"
        assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}
        assert "reasoning_content" not in message_of(url, include_reasoning=False)
        assert message_of(url, reasoning_effort="none", max_tokens=3) == {
            "role": "assistant",
            "content": "xx",
            "refusal": None,
        }


def test_the_last_message_is_continued():
    with serving(reciting_model(lambda prompt: "Monday, Tuesday")) as url:
        messages = [*HI, {"role": "assistant", "content": "Monday,"}]
        assert message_of(url, messages=messages, continue_final_message=True)["content"] == " Tuesday"
        assert message_of(url, messages=[*HI, {**messages[1], "prefix": True}])["content"] == " Tuesday"
        assert message_of(url, messages=messages)["content"] == "Monday, Tuesday"


def test_several_prompts_and_token_ids_are_completed():
    prompts = ["a", "bb", [5, 6, 7]]
    with serving(scripted_model(lambda text: peak(text[-1]))) as url, client_of(url) as client:
        whole = client.completions.create(model="", prompt=prompts, max_tokens=2)
        assert [(each.index, each.text) for each in whole.choices] == [(0, "aa"), (1, "bb"), (2, "((")]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 6)
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.completions.create(model="", prompt=prompts, max_tokens=2, **usage)
        texts = ["".join(each.choices[0].text for each in chunks if each.choices[0].index == at) for at in range(3)]
        assert (texts, last.usage.total_tokens) == (["aa", "bb", "(("], 12)
        assert client.completions.create(model="", prompt=[7], max_tokens=1).choices[0].text == "("
        with pytest.raises(openai.BadRequestError, match="below 258"):
            client.completions.create(model="", prompt=[258])


def test_parts_of_characters_have_log_probabilities_of_their_own():
    first, second = (byte_tokenizer().encode(text).ids[0] for text in "日é")
    with serving(scripted_model(lambda text: peak(first) + peak(second) / 2)) as url:
        logprobs = post(url, "completions", logprobs=2, max_tokens=1)[1]["choices"][0]["logprobs"]
    assert (logprobs["tokens"], set(logprobs["top_logprobs"][0])) == ([r"bytes:\xe6"], {r"bytes:\xe6", r"bytes:\xc3"})


def test_allowed_and_custom_tools_can_be_called():
    custom = {"name": "sql", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT 1"}}}
    tools = [TOOL, {"type": "custom", "custom": custom}]
    choice = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [{"type": "custom", "custom": {"name": "sql"}}]},
    }
    with serving(saying_model("No.")) as url, client_of(url) as client:
        reply = client.chat.completions.create(model="", messages=HI, tools=tools, tool_choice=choice)
        message = type(reply).model_validate(reply.to_dict()).choices[0].message
        assert [(call.custom.name, call.custom.input) for call in message.tool_calls] == [("sql", "SELECT 1")]
        messages = [*HI, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}]
        assert (
            client.chat.completions.create(model="", messages=messages, tools=tools).choices[0].message.content == "No."
        )


def test_a_full_context_is_reported_in_the_words_that_clients_look_for(url):
    error = post(url, messages=[{"role": "user", "content": "x" * 600}])[1]["error"]
    assert error["message"].startswith("This model's maximum context length is 512 tokens, as set by --context.")


def test_a_stream_is_kept_alive_during_a_long_prefill(monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    may_run = threading.Event()
    model = scripted_model(lambda text: may_run.wait(30) and peak(EOS))
    with serving(model) as url, closing(sent(url, body=json.dumps({"messages": HI, "stream": True}))) as connection:
        response = connection.getresponse()
        assert response.status == 200
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        may_run.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


NAMES = [*fields._OPTIONS, *fields._CHAT_OPTIONS, *fields._SPELLINGS, *fields._FORMATS, *fields._REFUSED]
NAMES += ["messages", "prompt", "tools", "tool_choice", "response_format", "logit_bias", "logprobs", "top_logprobs"]
NAMES += ["options", "structured_outputs", "reasoning", "reasoning_effort", "think", "thinking", "chat_template_kwargs"]
NAMES += ["stop", "regex", "ignore_eos", "stream", "documents", "include_reasoning"]
KEYS = ["role", "content", "type", "text", "function", "custom", "name", "arguments", "parameters", "tool_calls", "id"]
KEYS += ["json", "choice", "schema", "strict", "effort", "max_tokens", "enable_thinking", "stop", "1", "function_call"]
WORDS = ["", "user", "assistant", "tool", "text", "json", "json_schema", "none", "required", "f", "{", "\ud800", "<s>"]
JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 0.5, 10**400, 1e308, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(
    st.builds(
        lambda role, more: {"content": "a", **more, "role": role},
        st.sampled_from(["system", "user", "assistant", "tool", "function"]),
        st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2),
    ),
    min_size=1,
    max_size=3,
)


@given(st.dictionaries(st.sampled_from(NAMES), JSON, max_size=2), st.just(HI) | MESSAGES, st.booleans())
@settings(max_examples=300, suppress_health_check=[HealthCheck.too_slow])
def test_no_request_makes_the_server_fail(url, asked, messages, is_chat):
    asked = ({"messages": messages} if is_chat else {}) | asked | {"max_tokens": 2}
    status, answer, _ = post(url, "chat/completions" if is_chat else "completions", **asked)
    assert status in (200, 400), answer
    assert isinstance(answer, dict) or b'"error"' not in answer
