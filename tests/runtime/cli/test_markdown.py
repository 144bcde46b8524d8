import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from treespec import Event
from treespec.cli.markdown import MarkdownView

PIECES = [
    "word",
    "42",
    ". ",
    "\n",
    "\n\n",
    "- ",
    "  ",
    "> ",
    "# ",
    "*",
    "**",
    "_",
    "`",
    "|",
    "|-|-|",
    "[",
    "](",
    ")",
    "\\",
]


def shown(*pieces, width=40):
    console = Console(file=io.StringIO(), width=width, height=8)
    with MarkdownView(console) as view:
        for piece in pieces:
            view._next_draw = 0
            view.show(Event(piece, [0], answer=piece))
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text", ["42.", "3. a\n2. b\n1. c", "2*3*4 is in __init__.py", r"C:\Users\_x\*.txt", "2**3**4"]
)
def test_text_that_only_looks_like_markup_is_shown_as_it_is(text):
    assert shown(*text).split() == text.split()


def test_markup_is_drawn():
    assert shown("a **b** *c* `d`\n- e").split() == ["a", "b", "c", "d", "•", "e"]


@given(st.lists(st.sampled_from(PIECES), max_size=60), st.sampled_from([8, 40]))
def test_no_letter_or_digit_is_lost(pieces, width):
    missing = Counter("".join(pieces).replace("```", "")) - Counter(shown(*pieces, width=width))
    assert "```" in "".join(pieces) or not any(map(str.isalnum, missing))


@pytest.mark.parametrize(
    "text", ["|a|b|\n|-|-|\n|" + "x" * 70 + "|`y|z`|", "".join(f"{'  ' * depth}- x\n" for depth in range(20))]
)
def test_wide_tables_and_deep_lists_are_shown_whole(text):
    assert not any(map(str.isalnum, Counter(text) - Counter(shown(*text))))
