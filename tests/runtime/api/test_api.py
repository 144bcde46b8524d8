import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import zip_longest

import pytest

import treespec
from scripted import babble, peak, reciting_model, scripted_model
from treespec import TreespecError
from treespec.core.options import OptionArguments, Options
from treespec.text.prompts import PromptEncoder


def test_generate_and_stream_agree(storyteller, stories):
    story = stories[0]
    reply = storyteller.generate([{"role": "user", "content": story["prompt"]}])
    assert (reply.token_ids, reply.text) == (story["greedy_ids"], story["greedy_text"].removesuffix("<|im_end|>"))
    assert (reply.finish_reason, reply.prompt_tokens, reply.backend) == ("stop", len(story["prompt_ids"]), "cpu")
    assert "".join(event.text for event in storyteller.stream(story["prompt"])) == reply.text


def test_a_seed_repeats_and_no_seed_does_not(storyteller):
    def sample(seed):
        return tuple(storyteller.generate("Hi", temperature=5, max_tokens=20, seed=seed).token_ids)

    assert sample(1) == sample(1)
    assert len({sample(1), sample(2), sample(None), sample(None)}) == 4


def test_streams_that_overlap_each_get_their_own_text(storyteller, stories):
    options = {"temperature": 1.5, "seed": 3, "presence_penalty": 0.5, "max_tokens": 30}
    rules = list(zip(stories, ["auto", "goose", "off"], strict=False))
    alone = [storyteller.generate(story["prompt"], tree="off", **options).token_ids for story, _ in rules]
    turns = list(zip_longest(*(storyteller.stream(story["prompt"], tree=tree, **options) for story, tree in rules)))
    assert [
        [token for event in events if event for token in event.token_ids] for events in zip(*turns, strict=True)
    ] == alone


def test_threads_share_a_model(storyteller, stories):
    def tell(story):
        return [token for event in storyteller.stream(story["prompt"]) for token in event.token_ids]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tell, stories)) == [story["greedy_ids"] for story in stories]


def test_a_cancelled_stream_ends_with_what_it_has():
    stream = scripted_model(lambda text: peak(64)).stream(">", raw=True, tree="off", stop="aaaaaa")
    assert [next(stream).text for _ in range(3)] == ["", "", ""]
    stream.cancel()
    (last,) = stream
    assert (last.text, last.reply.text, last.reply.token_ids, last.reply.finish_reason) == (
        "aaa",
        "aaa",
        [64] * 3,
        "cancelled",
    )


def test_a_prefill_is_cancelled_within_a_chunk():
    lengths = []

    def script(text):
        lengths.append(len(text))
        stream.cancel()
        return babble(200)(text)

    model = scripted_model(script)
    stream = model.stream("x" * 100, raw=True)
    reply = list(stream)[-1].reply
    assert (reply.token_ids, reply.finish_reason, max(lengths)) == ([], "cancelled", 16)
    assert model.generate("x" * 100, raw=True, max_tokens=1).cached_tokens == 16


def test_a_closed_model_says_so(story_bundle):
    with treespec.load(story_bundle) as model:
        stream = model.stream("Hi", budget=1)
        next(stream)
    model.close()
    for action in (lambda: next(stream), lambda: model.generate("Hi"), model.chat, model.reset):
        with pytest.raises(TreespecError, match="closed"):
            action()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": -1}, "temperature must be a number from 0 to 100, not -1"),
        ({"temperature": float("nan")}, "not nan"),
        ({"top_p": 1.5}, "top-p"),
        ({"top_k": 2.5}, "top-k must be a whole number"),
        ({"min_p": "0.1"}, "min-p"),
        ({"budget": 128}, "from 0 to 127"),
        ({"budget": True}, "budget"),
        ({"max_tokens": -2}, "max-tokens"),
        ({"repetition_penalty": 0}, "repetition-penalty"),
        ({"presence_penalty": 3}, "presence-penalty"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stop": 3}, "stop"),
        ({"think": "yes"}, "True or False"),
        ({"tree": "oak"}, "'oak' is unknown.*goose"),
        ({"tree": "dartree"}, "needs a neural drafter"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"max_new_tokens": 5}, "no option 'max_new_tokens'"),
    ],
)
def test_bad_options_are_refused_at_the_call(storyteller, options, words):
    with pytest.raises(TreespecError, match=words):
        storyteller.stream("Hi", **options)


@pytest.mark.parametrize(
    "prompt", [None, [], 7, [1, 2], [{"role": "user"}], {"role": "user", "content": "a"}, "\ud800"]
)
def test_bad_prompts_are_refused_at_the_call(storyteller, prompt):
    with pytest.raises(TreespecError, match=r"prompt|Message 1"):
        storyteller.stream(prompt)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"context": 513}, "to 512, not 513"),
        ({"context": 0}, "context"),
        ({"threads": 0}, "threads"),
        ({"backend": "tpu"}, "tpu"),
    ],
)
def test_bad_settings_are_refused_at_loading(story_bundle, settings, words):
    with pytest.raises(TreespecError, match=words):
        treespec.load(story_bundle, **settings)


@pytest.mark.parametrize(
    ("layers", "think"),
    [
        ([{"chat_template_kwargs": {"enable_thinking": False}}, {"think": True}], True),
        ([{"think": True}, {"chat_template_kwargs": {"enable_thinking": False}}], False),
        ([{"think": True, "chat_template_kwargs": {"enable_thinking": False}}], False),
        ([{"chat_template_kwargs": {"enable_thinking": False}}, {"think": None}], False),
        ([{"chat_template_kwargs": {"enable_thinking": False}}, {"chat_template_kwargs": {"other": 1}}], None),
    ],
)
def test_the_latest_choice_of_thinking_wins_however_it_is_spelled(layers, think):
    assert Options.of(*layers).think is think


def test_a_turns_think_wins_over_the_chats_template_variable():
    model = reciting_model(lambda prompt: prompt[:5], template="{{ enable_thinking }} [assistant]")
    chat = model.chat(chat_template_kwargs={"enable_thinking": False})
    assert [chat.send("Hi", **options).text for options in ({"think": True}, {})] == ["True ", "False"]


def test_a_chat_turn_is_tokenized_once(monkeypatch):
    chat, encode, prompts = scripted_model(babble()).chat(max_tokens=2), PromptEncoder.prepare, []
    monkeypatch.setattr(PromptEncoder, "prepare", lambda *given: prompts.append(given[1]) or encode(*given))
    chat.send("Hi")
    assert len(prompts) == 1


def test_the_typed_keywords_are_the_options():
    assert set(OptionArguments.__annotations__) == {field.name for field in fields(Options)}


@pytest.mark.parametrize(
    ("script", "unwanted"),
    [
        (
            "treespec.load(sys.argv[1]).generate('Hi', max_tokens=3)",
            "torch transformers onnx huggingface_hub treespec_export",
        ),
        ("import treespec.cli", "numpy onnxruntime rich prompt_toolkit"),
    ],
)
def test_what_is_not_needed_is_not_imported_and_nothing_is_printed(data, script, unwanted):
    check = f"import sys, treespec; {script}; sys.exit(', '.join(sys.modules.keys() & {unwanted.split()}) or 0)"
    result = subprocess.run([sys.executable, "-c", check, data / "storyteller"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
