"""What a reply leaves on the screen of an emulated terminal, and which bytes it sends there."""

import ast
import io
import re
import unicodedata
from difflib import SequenceMatcher
from urllib.parse import quote

import pyte
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax

from treespec import Event
from treespec.cli.draft_diff import describe_corrections
from treespec.cli.highlighting import LANGUAGES, highlight
from treespec.cli.markdown import MarkdownView
from treespec.cli.markdown_parser import parse
from treespec.cli.rendering import render_markdown

HEIGHT = 8
OWN_SEQUENCES = re.compile(r"\x1b\[(?:[\d;]*m|2K|1A|\?25[hl])|\r(?=\x1b\[(?:2K|1A))")  # styles, and redrawing
BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def sent(events, width=80):
    settings = {"force_terminal": True, "color_system": "standard", "legacy_windows": False, "_environ": {}}
    console = Console(file=io.StringIO(), width=width, height=HEIGHT, **settings)
    with MarkdownView(console) as view:
        for event in events:
            view._next_draw = 0
            view.show(event)
    return console.file.getvalue()


def answer(text, step=10**9):
    return [Event(text[at : at + step], [0], answer=text[at : at + step]) for at in range(0, len(text), step)]


def screen_of(text, step=10**9, width=80):
    screen = pyte.HistoryScreen(width, HEIGHT, history=1000)
    pyte.Stream(screen).feed(sent(answer(text, step), width).replace("\n", "\r\n"))
    rows = [*screen.history.top, *(screen.buffer[row] for row in range(HEIGHT))]
    return "\n".join("".join(row[column].data for column in range(width)).rstrip() for row in rows).rstrip()


def controls_in(output):
    text = OWN_SEQUENCES.sub("", output).replace("\n", "").replace("\t", "")
    return [
        each for each in text if unicodedata.category(each) == "Cc" or unicodedata.bidirectional(each) in BIDI_CONTROLS
    ]


SPELLINGS = [
    str,
    quote,
    lambda text: "".join(f"&#{ord(each)};" for each in text),
    lambda text: "xn--" + f"é{text}".encode("punycode").decode(),
]
PLACES = [
    "{}",
    "<http://a.b/{}>",
    "<http://{}.b/>",
    "<a@{}.b>",
    "[a](http://a.b/{})",
    "![a]({})",
    "\n```{0}\n{0}\n```\n",
    "\n```python\n'{}'\n```\n",
    "\n|a|\n|-|\n|<http://a.b/{}>|\n",
    "\n# <http://a.b/{}>\n",
    "\n> - <http://a.b/{}>\n",
    "\nx = '{}'\n",
]
CONTROLS = ["\x1b[2J", "\x1b]8;;x\x1b\\", "\x07", "\x08", "\x0e", "\x7f", "\x9b2J", "\x9d0;x\x9c", "\u202e", "\u2067"]
hostile = st.builds(
    lambda place, spell, control: place.format(spell(control)), *map(st.sampled_from, (PLACES, SPELLINGS, CONTROLS))
)


@given(st.lists(hostile, min_size=1, max_size=5).map(" ".join), st.sampled_from([5, 80]), st.sampled_from([13, 999]))
@example("See <http://a.b/%1B[2J%1B]0;TITLE%1B%5C> ok", 80, 999)
@example("<http://xn--a-ffa.b/%C2%9B%E2%80%AE> <http://xn--a.b>", 80, 999)
def test_no_part_of_a_reply_sends_a_control_character(text, width, step):
    drafts = [Event("", [], provisional=text), Event("", [], provisional=text, draft=text[::-1])]
    assert controls_in(sent([*drafts, Event(text, [0], thinking=text), *answer(text, step)], width)) == []


def test_whatever_rendering_gives_is_cleaned(monkeypatch):
    line = [Segment("a\x1b[2J", Style(link="http://a.b/\x07")), Segment("\x07b", None, [(1,)])]
    monkeypatch.setattr("treespec.cli.markdown.render_markdown", lambda text, console: [line])
    output = sent(answer("x"))
    assert controls_in(output) == []
    assert "a[2Jb" in OWN_SEQUENCES.sub("", output)


def test_joiners_and_directional_marks_stay():
    text = "👩\u200d💻 \u05d0\u200f \u0645\u200c\u0646"
    assert text in sent(answer(text))


PYTHON = '''\
# shapes.py
# Areas, and no more.

import math


class Box:
\t"""A box.

\t- with *sides*
\t"""

\tdef __init__(self, *args, **kwargs):
\t\tself._size_ = args[0] * args[1] ** 2*math.pi*3

\t\t# a comment
\t\tself.total = (1
\t\t\t- 2
\t\t\t+ 3)


# Try it
handlers = {"a": print}
handlers["a"](Box(1, 2), "`x` ~~y~~ **z** <http://a.b>")
TEXT = """
It has a title
===

- and **items**
"""
if __name__ == "__main__":
\tprint(*[1], *[2])

# Output: 1 2'''


@pytest.mark.parametrize("indent", ["\t", "    ", "  ", " "])
@pytest.mark.parametrize("step", [3, 10**9])
def test_unfenced_python_can_be_copied_and_run(indent, step):
    code = PYTHON.replace("\t", indent)
    shown = screen_of(f"Here is **the** code:\n{code}\n\nIt *works*.", step)
    assert shown == f"Here is the code:\n\n{code.expandtabs()}\n\nIt works."
    assert ast.dump(ast.parse(shown.split("\n", 1)[1].rpartition("\n")[0])) == ast.dump(ast.parse(code.expandtabs()))


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n\tif x:\n\t\treturn 1\n\n\treturn 2",
        "def f(x):\n\n    return x",
        "/*\n * Adds.\n */\nint add(int *a, int *b) {\n  return *a + *b;\n}",
        "const greet = (name) => `Hi ${name}`;",
        "#!/bin/sh\n# Tidy up\nfor f in *.o */*; do\n  echo `date` \\\n    > log\ndone",
        "steps:\n  - name: a\n    run: b\n\n  # the last\n  - name: c",
        "all: main.o\n\tcc *.o\n\n\tstrip a.out",
        "SELECT COUNT(*), SUM(*)\nFROM t\n    WHERE `a` > 1",
        "Then call handlers[name](event) on *.py and src/*",
        "Roses are red and so on,\n  violets are blue,\n\n  and that is all of it\n  for you.",
    ],
)
@pytest.mark.parametrize("step", [1, 10**9])
def test_other_unfenced_text_is_shown_as_written(text, step):
    assert screen_of(text, step) == text.expandtabs()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "1. Define:\ndef f():\n\treturn 1\n2. Call **it**.",
            " 1. Define:\n\ndef f():\n        return 1\n\n 2. Call it.",
        ),
        (
            "- Define:\n  def f():\n      # one\n      return 1",
            " • Define:\n   def f():\n       # one\n       return 1",
        ),
        ("Write it like this:\n    a *b* c\n        d", "Write it like this:\n\n    a *b* c\n        d"),
        ("Write:\n\n    def f():\n        pass", "Write:\n\ndef f():\n    pass"),
        ("## Step 1\nx = 5\nSo x is **5**.\n```\ny\n```", "Step 1\n\nx = 5\n\nSo x is 5.\n\ny"),
        ("- x = 1, the `width`\n  - *Total* = **4**", " • x = 1, the width\n    • Total = 4"),
        ("Items:\n  - **a**\n\nTotal = **42**", "Items:\n\n • a\n\nTotal = 42"),
    ],
)
@pytest.mark.parametrize("step", [1, 10**9])
def test_markdown_around_code_is_still_drawn(text, expected, step):
    assert screen_of(text, step) == expected


@pytest.mark.parametrize("fence", ["", "```python\n"])
@pytest.mark.parametrize("step", [7, 10**9])
def test_the_terminal_wraps_a_long_line_of_code_so_that_it_is_copied_as_one(fence, step):
    lines = [f"x={'1' * 200}", "if x:", f"\ty={'2' * 30}", "z=3"]
    text = fence + "\n".join(lines)
    output = OWN_SEQUENCES.sub("", sent(answer(text, step), 20))
    assert [line for line in lines if f"{line}\n" not in output] == []
    rows = [line[at : at + 20] for line in map(str.expandtabs, lines) for at in range(0, len(line), 20)]
    assert screen_of(text, step, 20).split("\n") == rows


LINES = [
    "Some **bold** text.",
    "",
    "",
    "# note",
    "## Title",
    "x = f(1)",
    "def f():",
    "\ty",
    "  z",
    "- item",
    "> q",
    "```",
]


@given(st.lists(st.sampled_from(LINES), max_size=14).map("\n".join))
def test_a_reply_looks_the_same_however_it_is_streamed(text):
    assert screen_of(text, 3, 40) == screen_of(text, width=40)


def test_a_paragraph_taller_than_the_screen_appears_once():
    text = "First.\n\n" + " ".join(f"w{number}" for number in range(60)) + "\n\nLast."
    assert screen_of(text, 5, 20).split() == text.split()


def test_no_word_is_skipped_when_later_text_changes_lines_that_are_printed():
    words = [f"w{number}" for number in range(25)]
    shown = "".join(screen_of(" ".join(["first\n", *words]) + "\n   so that was code", 5, 10).split())
    assert [word for word in words if word not in shown] == []


MARKUP = [*'a1 \t\n\n\n*_`~|->#[]()<:=\\"日\u0301\u2028\xa0', "```", "1. ", "|-|\n", "    ", "x = 1\n", "http://a"]


@given(st.lists(st.sampled_from(MARKUP), max_size=80).map("".join), st.sampled_from([1, 2, 9, 80]))
def test_no_markup_or_width_breaks_drawing(text, width):
    assert "end" in "".join(OWN_SEQUENCES.sub("", sent(answer(f"{text}\n\nend", 9), width)).split())


def test_a_table_costs_no_more_cells_than_it_has_characters():
    def table(columns):
        return "|a" * columns + "\n" + "|-" * columns + "\n" + "b\n" * 300

    assert len(parse(table(300))) == 3  # one paragraph
    assert render_markdown(table(30), Console(width=200)) is None
    assert screen_of(table(30)) == table(30).rstrip()


@pytest.mark.parametrize("tail", ["\n" * 5000 + "!", "a " * 5000, "int b;\n" * 9000])
def test_a_lexer_gets_a_bounded_amount_of_ordinary_code(monkeypatch, tail):
    lexed, original = [], Syntax.highlight
    monkeypatch.setattr(Syntax, "highlight", lambda self, code: lexed.append(code) or original(self, code))
    text = highlight(code := f"int a;\n{tail}", "c")
    assert (text.plain, text.spans[0][:2]) == (code, (0, 3))
    assert len(lexed[0]) <= (16_000 if tail.startswith("int") else 7)


def test_only_the_listed_languages_are_coloured():
    assert [name for name in LANGUAGES if Syntax("", name).lexer is None] == []
    assert highlight("+[-]", "brainfuck").spans == []


def test_a_block_that_keeps_changing_between_drawn_and_verbatim_is_printed_at_most_twice():
    text = "first\n" + "".join(f"[a](b 'title{number}')\n" + "title " * 2 + "\n" for number in range(20))
    assert 1 <= screen_of(text, 5).count("first") <= 2


def test_a_long_draft_is_compared_in_windows(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "treespec.cli.draft_diff.SequenceMatcher",
        lambda junk, old, new: sizes.append(len(old)) or SequenceMatcher(junk, old, new),
    )
    draft = ",".join(f"w{number}" for number in range(3000))
    text = draft.replace("w7,", "w7,new,").replace(",w2500,", ",other,")
    assert describe_corrections(draft, text) in [
        f"[corrected '' -> {new!r}, 'w2500' -> 'other']" for new in (",new", "new,")
    ]
    assert max(sizes) <= 1000
