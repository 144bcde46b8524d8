"""Feeds texts to a compiled format, and writes random replies with it, byte by byte."""

import random
from functools import cache

import numpy as np
from llguidance import LLTokenizer

from byte_text import EOS, byte_tokenizer
from treespec.sampling.json_schema import check_schema_limits, enforceable_schema, json_rule
from treespec.sampling.matcher import compile_matcher


@cache
def vocabulary():
    return LLTokenizer(byte_tokenizer().to_str(), eos_token=EOS, slices=[])


def schema_grammar(schema, strict=True):
    """Return a schema's Lark grammar, and the keywords that it leaves unenforced."""
    check_schema_limits([schema])
    enforceable, unenforced = enforceable_schema(schema, strict)
    return f"start: {json_rule(enforceable)}", unenforced


def admits(grammar, text):
    """Tell whether a text is a whole reply in a Lark grammar."""
    matcher, tokens = compile_matcher(vocabulary(), grammar, "format"), vocabulary().tokenize_str(text)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def random_replies(grammar, count=8, steps=150):
    """Return those of some random replies that end in time. None may fail or meet a dead end."""
    likely = vocabulary().tokenize_str('""]],,}}ab 019-')
    replies = []
    for seed in range(count):
        matcher, chooser, tokens = compile_matcher(vocabulary(), grammar, "format"), random.Random(seed), []
        for _ in range(steps):
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            allowed = np.flatnonzero(bits).tolist()
            if allowed == [EOS] or (bits[EOS] and chooser.random() < 0.3):
                assert matcher.is_accepting()
                replies.append(vocabulary().decode_bytes(tokens).decode())
                break
            usual = [token for token in likely if bits[token] and chooser.random() < 0.5]
            tokens.append(chooser.choice(usual or [token for token in allowed if token != EOS]))
            assert matcher.consume_token(tokens[-1])
    return replies
