"""What the tests of GGUF tokenizers share."""

import re

from hypothesis import strategies as st

from treespec.core.options import Options
from treespec.sampling.grammar import Grammars
from treespec.text.prompts import EncodedPrompt
from treespec.text.tags import THINKING_TAGS
from treespec_export.checkpoint.gguf.header import read_header

PIECES = [" ", "  ", "\t", "\n", "\r\n", "\n\n    ", "\u00a0", "\u3000", "'s", "'LL", "1234567", "3.14", "٣٤½²", "word"]
PIECES += [
    "camelCase",
    "x->y[0] != 'z';",
    "e\u0301",
    "é",
    "किसी",
    "น้ำ",
    "привет",
    "مرحبا",
    "灯台の光",
    "한국어",
    " Việt",
]
PIECES += ["🦙", "👩\u200d👩\u200d👧", "🇫🇷"]


def metadata_of(path):
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size, path.name).metadata


def varied_text(tokens):
    """A strategy for texts that mix any characters with scripts, numbers, white space, code and these tokens."""
    pieces = st.one_of(st.text(st.characters(codec="utf-8"), max_size=4), *map(st.sampled_from, (PIECES, tokens)))
    return st.lists(pieces, max_size=30).map("".join)


def check_formats(tokenizer, settings):
    """Follow a pattern to its end with the last token that is allowed each time, and check the text."""
    pattern = r"\{ {3}[a-z]{5}\n\n[0-9]{4}é灯\}"
    grammars = Grammars(tokenizer, settings.token_count, settings.end_ids, THINKING_TAGS[0])
    constraint, ids = grammars.compile(Options.of({"regex": pattern}), EncodedPrompt([0])).constraint, []
    while not ids or ids[-1] not in settings.end_ids:
        ids.append(constraint.forced[0] if constraint.forced else int(constraint.allowed().nonzero()[0][-1]))
        constraint.accept(ids[-1])
    assert re.fullmatch(pattern, tokenizer.decode(ids))
