"""The templates that files of Gemma 4 and gpt-oss get if they have none."""

import os
from importlib import import_module
from pathlib import Path

import pytest

from channel_models import ANALYSIS, GEMMA_TAGS, HARMONY_TAGS, NEXT, gemma_model, harmony_model
from scripted import prompt_text
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.chat_templates import infer_template

PROPERTIES = {"city": {"type": "string", "description": "Its name"}, "days": {"type": "integer"}}
TOOLS = [
    {"name": "weather", "description": "Look", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "now", "description": "The time"},
]
CALL = {"id": "1", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "thinking": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Cold"},
    {"role": "assistant", "content": "Brr."},
    {"role": "user", "content": "So?"},
]
GEMMA, HARMONY = (infer_template(Config({}, "file"), [], tags) for tags in (["<turn|>", *GEMMA_TAGS], HARMONY_TAGS))


@pytest.mark.parametrize(
    ("new_model", "template", "said", "result"),
    [
        (
            gemma_model,
            GEMMA,
            '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
            '<|tool_response>response:weather{value:<|"|>Cold<|"|>}<tool_response|>',
        ),
        (
            harmony_model,
            HARMONY,
            f"{ANALYSIS}Hm.{NEXT} to=functions.weather<|channel|>commentary json<|message|>"
            '{"city": "Oslo", "days": 2}<|call|>',
            f'<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Cold"{NEXT}',
        ),
    ],
    ids=["gemma", "harmony"],
)
def test_a_call_is_written_back_as_the_model_wrote_it(new_model, template, said, result):
    model, options = new_model(said, template), {"tools": TOOLS, "think": True}
    (chat := model.chat(**options)).send("Hi")
    after = prompt_text(model, [*chat.messages, {"role": "tool", "content": "Cold"}], **options)
    assert after == prompt_text(model, "Hi", **options) + said + result


def test_only_the_larger_sizes_of_gemma_get_an_empty_thought():
    small = infer_template(
        Config({"gemma4.embedding_length_per_layer_input": 256}, "file"), [], ["<turn|>", *GEMMA_TAGS]
    )
    endings = [prompt_text(gemma_model("", each), "Hi").rpartition("model\n")[2] for each in (small, GEMMA)]
    assert endings == ["", "<|channel>thought\n<channel|>"]


@pytest.mark.large
@pytest.mark.parametrize(
    ("new_model", "own", "name"),
    [(gemma_model, GEMMA, "google-gemma-4-31B-it"), (harmony_model, HARMONY, "openai-gpt-oss-120b")],
    ids=["gemma", "harmony"],
)
def test_they_give_the_prompts_of_the_published_templates(new_model, own, name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    source = import_module("peers.llama").source_folder(Path(os.environ.get("TREESPEC_PEERS") or tmp_path))
    ours, theirs = new_model("", own), new_model("", (source / "models" / "templates" / f"{name}.jinja").read_text())
    for length in (2, 4, 6):
        for options in ({"think": False}, {"reasoning_effort": "high", "tools": TOOLS}):
            assert prompt_text(ours, CONVERSATION[:length], **options) == prompt_text(
                theirs, CONVERSATION[:length], **options
            )
