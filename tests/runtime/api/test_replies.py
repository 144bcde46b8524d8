"""Where a reply ends, and what its text is, when a round accepts several tokens at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from byte_text import EOS, byte_tokenizer
from scripted import ScriptedDrafter, peak, scripted_model
from treespec.core.tree import Tree
from treespec.text.detokenizer import Detokenizer
from treespec.text.output_parser import ReasoningAndToolParser
from treespec.text.reply_reader import ReplyReader
from treespec.text.stop_checker import StopChecker
from treespec.text.tags import THINKING_TAGS, Tags

BYTES = byte_tokenizer()


def ids_of(text):
    return BYTES.encode(text).ids


def reciter(tokens, depth, sibling=None):
    """A model that continues the prompt ">" with `tokens`, and a drafter that knows them `depth` ahead."""
    script = [*ids_of(">"), *tokens, *ids_of("z" * 99)]

    def draft(text, limits):
        tree = Tree.root(text[-1])
        for node, token in enumerate(script[len(text) : len(text) + depth]):
            tree.add(node, token, 1)
        if sibling is not None and tree.child(0, sibling) is None:
            tree.add(0, sibling, 0)
        return tree

    return scripted_model(lambda text: peak(script[len(text)]), ScriptedDrafter(draft))


def streamed(model, **options):
    events = list(model.stream(">", raw=True, **options))
    reply = events[-1].reply
    assert "".join(event.text for event in events) == reply.text
    assert [token for event in events for token in event.token_ids] == reply.token_ids
    assert sum(reply.accepted) == len(reply.token_ids) - 1
    assert not any(event.reply for event in events[:-1])
    return reply


@pytest.mark.parametrize("length", range(8))
def test_an_accepted_end_token_ends_the_reply_at_any_depth_and_a_rejected_one_does_not(length):
    text = "abcdefgh"[:length]
    reply = streamed(reciter([*ids_of(text), EOS], depth=4, sibling=EOS))
    assert (reply.text, reply.token_ids, reply.finish_reason) == (text, [*ids_of(text), EOS], "stop")


@pytest.mark.parametrize("limit", range(1, 7))
def test_a_reply_has_exactly_its_limit(limit):
    reply = streamed(reciter(ids_of("abcdefgh"), depth=4), max_tokens=limit)
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == ("abcdefgh"[:limit], limit, "length")


@pytest.mark.parametrize(("limit", "text", "reason"), [(6, "abc", "stop"), (4, "abc", "stop"), (2, "ab", "length")])
def test_the_earlier_of_a_stop_string_and_the_limit_decides(limit, text, reason):
    reply = streamed(reciter(ids_of("abcdefgh"), depth=6), stop="d", max_tokens=limit)
    assert (reply.text, reply.finish_reason, len(reply.token_ids)) == (text, reason, min(limit, 4))


@pytest.mark.parametrize("depth", range(9))
def test_characters_are_never_split_across_events(depth):
    events = list(reciter([*ids_of("é日🦙"), EOS], depth).stream(">", raw=True))
    assert "".join(event.text for event in events) == "é日🦙"


def test_either_end_token_stops_and_neither_is_printed():
    (bang,) = ids_of("!")
    for end in (EOS, bang):
        model = scripted_model(lambda text, end=end: peak(end if len(text) == 3 else 64), end_ids=[bang, EOS])
        reply = streamed(model)
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("aa", [64, 64, end], "stop")


def test_a_special_token_can_be_a_stop_string():
    model = reciter([*ids_of("ab<s>cd"), EOS], depth=4)
    assert [streamed(model, stop=stop).text for stop in ([], ["<s>"])] == ["abcd", "ab"]


def pieces_tokenizer(pieces, decoder):
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, pieces[0]))
    tokenizer.decoder = decoder
    return tokenizer


@pytest.mark.parametrize(
    ("pieces", "text"), [(["okE", "ND"], "ok"), (["!END"], "!"), (["EN"], "EN"), (["E", "EN", "D."], "E")]
)
def test_stop_strings_across_tokens(pieces, text):
    detokenizer = Detokenizer(pieces_tokenizer(pieces, decoders.Fuse()))
    parser = ReasoningAndToolParser(Tags({}), THINKING_TAGS[0], "answer")
    reader = ReplyReader(detokenizer, Tags({}), parser, StopChecker(["END"]), [99], None, 100)
    written = ""
    for token in [*range(len(pieces)), 99]:
        written += "" if reader.finish_reason else reader.add([token]).text
    assert (written, reader.finish_reason) == (text, "stop")


@given(text=st.text("ab日", max_size=20), stops=st.lists(st.text("ab日", min_size=1, max_size=4), max_size=3))
def test_streamed_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    expected = text
    for end in range(len(text) + 1):
        if found := [text[:end].find(stop) for stop in stops if stop in text[:end]]:
            expected = text[: min(found)]
            break
    assert streamed(reciter([*ids_of(text), EOS], depth=3), stop=stops).text == expected


@given(ids=st.lists(st.integers(0, 257), max_size=30))
def test_any_bytes_stream_to_what_they_decode_to_at_once(ids):
    detokenizer = Detokenizer(BYTES)
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == BYTES.decode(ids)


SENTENCE_PIECES = pieces_tokenizer(
    ["▁", "▁a", "b", "▁▁", "<0xC3>", "<0xA9>", "<0x0A>"],
    decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]),
)
WORDS = st.lists(st.sampled_from([[0], [1], [2], [3], [4, 5], [6]]), max_size=12)


@given(before=WORDS, words=WORDS)
def test_sentencepiece_spaces_survive_streaming(before, words):
    preceding, ids = ([token for word in part for token in word] for part in (before, words))
    detokenizer = Detokenizer(SENTENCE_PIECES, preceding)
    text = "".join(map(detokenizer.add, ids)) + detokenizer.flush()
    assert SENTENCE_PIECES.decode(preceding) + text == SENTENCE_PIECES.decode(preceding + ids)
