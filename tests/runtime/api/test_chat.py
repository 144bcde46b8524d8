"""Conversations: prefix reuse, and a context that fills up."""

import shutil

import pytest

import treespec
from byte_text import EOS, byte_tokenizer
from checkpoints import quick_export
from internals import last_cache_of
from scripted import babble, peak, scripted_model
from treespec import ContextOverflowError

# Like Qwen3's, it renders old replies without their thinking, and closes the block at once when thinking is off.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('.')[-1] if m.role == 'assistant' else m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}Ada.{% endif %}"
)


def test_a_second_turn_prefills_only_its_new_tokens(storyteller, stories):
    chat = storyteller.chat(max_tokens=120)
    first, second = chat.send(stories[0]["prompt"]), chat.send(stories[1]["prompt"])
    assert first.cached_tokens == 0
    assert second.cached_tokens >= first.prompt_tokens + len(first.token_ids) - 1
    assert [message["content"] for message in chat.messages[1::2]] == [first.text, second.text]
    storyteller.reset()
    assert storyteller.generate(chat.messages[:-1], max_tokens=120, tree="off").token_ids == second.token_ids


def test_a_stop_inside_an_accepted_run_leaves_no_trace_in_the_next_turn(storyteller, stories):
    storyteller.generate(stories[0]["prompt"], budget=15)  # so that the drafter knows the story
    chat = storyteller.chat(budget=15, temperature=0.3, seed=5)
    first = chat.send(stories[0]["prompt"], stop=" the")
    assert first.text == "Ada and"
    assert len(first.token_ids) == 4 == 1 + sum(first.accepted)
    assert len(last_cache_of(storyteller).tokens) > first.prompt_tokens + 4  # the run went past the stop
    second = chat.send(stories[1]["prompt"], max_tokens=40)
    storyteller.reset()
    fresh = storyteller.generate(chat.messages[:-1], max_tokens=40, tree="off", temperature=0.3, seed=5)
    assert second.token_ids == fresh.token_ids
    assert second.cached_tokens == first.prompt_tokens + 3


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("tree", ["auto", "goose"])
def test_a_template_that_rewrites_old_turns_rewinds_to_the_shared_ids(data, tmp_path, stories, tree, think):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "model")
    (checkpoint / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    bundle = quick_export(checkpoint).folder
    with treespec.load(bundle) as model, treespec.load(bundle) as cold:
        chat, previous = model.chat(tree=tree, budget=15, think=think, max_tokens=30), []
        for story in stories[:3]:
            reply = chat.send(story["prompt"])
            cold.reset()
            assert (
                reply.token_ids == cold.generate(chat.messages[:-1], tree="off", think=think, max_tokens=30).token_ids
            )
            prompt = model.tokenize(chat.messages[:-1], think=think)
            shared = next(index for index, token in enumerate([*previous, None]) if token != prompt[index])
            assert reply.cached_tokens == shared
            assert not previous or 0 < shared < len(previous)
            previous = prompt + reply.token_ids


def says_ok(text):
    return peak({"]": 78, "o": 74}.get(byte_tokenizer().decode(text[-1:]), EOS))


def test_a_full_context_drops_whole_old_turns_keeps_the_system_text_and_says_so(caplog):
    chat = scripted_model(says_ok, context=128).chat(system="Be brief.", tree="off")
    for turn in range(10):
        assert chat.send(f"turn {turn}").text == "ok"
    assert [message["content"] for message in chat.messages] == [
        "Be brief.",
        "turn 8",
        "ok",
        "turn 9",
        "ok",
    ]
    assert chat.dropped_turns == 8
    assert "oldest 2 turns were dropped" in caplog.text

    before = list(chat.messages)
    with pytest.raises(ContextOverflowError, match=r"has 2\d\d tokens.*context of 128"):
        chat.send("x" * 200)
    assert chat.messages == before

    chat.clear()
    assert chat.messages == before[:1]


def test_an_abandoned_reply_stays_in_the_history_as_far_as_it_came():
    chat = scripted_model(says_ok).chat(tree="off")
    next(chat.stream("Hi"))
    chat.send("Again")
    assert [message["content"] for message in chat.messages] == ["Hi", "o", "Again", "ok"]


def test_a_turns_options_overrule_the_chats():
    chat = scripted_model(babble(200)).chat(max_tokens=2)
    assert [len(chat.send("Hi", **options).token_ids) for options in ({"max_tokens": 4}, {"max_tokens": None})] == [
        4,
        2,
    ]


@pytest.mark.parametrize("change", [lambda chat: chat.send("Later"), lambda chat: chat.clear()])
def test_a_stream_that_is_read_too_late_does_not_rewrite_the_history(change):
    chat = scripted_model(says_ok).chat(tree="off")
    chat.send("Hi")
    stream = chat.stream("Again")
    change(chat)
    expected = list(chat.messages)
    with pytest.raises(treespec.TreespecError, match="chat changed"):
        next(stream)
    assert chat.messages == expected
