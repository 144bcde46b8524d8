"""Tokens as bytes, against the tokenizers themselves."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from trained_tokenizers import KINDS, TEXTS, trained_tokenizer
from treespec.text.vocabulary import Vocabulary

for_each_kind = pytest.mark.parametrize("kind", KINDS)
PIECES = st.one_of(st.binary(max_size=5), st.sampled_from([b"\n", b"  ", b" lamp", b"12", "灯".encode()[:2], b"<s>"]))


@cache
def vocabulary_of(kind):
    tokenizer = trained_tokenizer(kind)
    return Vocabulary(tokenizer, tokenizer.get_vocab_size())


@for_each_kind
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_the_bytes_of_a_texts_tokens_are_the_text(kind, text):
    prefix = b" " * (kind == "sentencepiece")
    assert vocabulary_of(kind).join(trained_tokenizer(kind).encode(text).ids) == prefix + text.encode()


@for_each_kind
@given(pieces=st.lists(PIECES, max_size=12))
def test_appending_any_bytes_keeps_them_all(kind, pieces):
    vocabulary, tokens = vocabulary_of(kind), ()
    for piece in pieces:
        tokens = tokens[:-2] + vocabulary.append(tokens[-2:], piece)
    assert vocabulary.join(tokens) == b"".join(pieces)


@for_each_kind
@pytest.mark.parametrize("name", ["prose", "numbers", "spaces"])
def test_a_text_that_comes_in_another_tokenizers_pieces_is_spelled_as_a_whole_one(kind, name):
    other = KINDS[kind == "digits apart"]
    expected = tuple(trained_tokenizer(kind).encode(text := "The\n" + TEXTS[name] + "The").ids)
    vocabulary = vocabulary_of(kind)
    tokens = vocabulary.encode(b" " * (kind == "sentencepiece"))
    for piece in trained_tokenizer(other).encode(text).ids:
        tokens = tokens[:-2] + vocabulary.append(tokens[-2:], vocabulary_of(other).bytes_of[piece])
    assert len(set(tokens) ^ set(expected)) <= 2 and abs(len(tokens) - len(expected)) <= 1


def test_a_byte_that_no_token_has_is_left_out():
    vocabulary = Vocabulary(Tokenizer(models.WordLevel({"a": 0, "ab": 1})), 2)
    assert vocabulary.encode("ab灯a".encode()) == (1, 0)
