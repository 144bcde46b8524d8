"""Parsing Markdown as models mean it, which is not always as CommonMark reads it."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from treespec.cli.unfenced_code import is_comment, unfenced_code_plugin

_MAX_COLUMNS = 32
_OPERAND = re.compile(r"[A-Za-z0-9)\]/\\.]")  # a star after one of these is a product or a wildcard
_INDEXED = re.compile(r"[A-Za-z0-9_)\]]")  # a bracket after one of these is an index


def parse(text: str) -> list[Token]:
    """Return markdown-it's tokens for a text."""
    tokens = _PARSER.parse(text)
    for block in tokens:
        _restore_operators(block.children or [])
    return tokens


def find_unfinished_block(text: str) -> int:
    """Return the index at which the text begins that may still be parsed differently as more is written."""
    lines = text.split("\n")[:-1]  # an unfinished line may yet continue the block above
    start, is_after_heading = 0, False
    for block in _PARSER.parse("\n".join(lines)):
        if block.level == 0 and block.map:
            # A heading may turn out to be a comment on the code below, and an indented line parses differently alone.
            if not is_after_heading and not lines[block.map[0]][:1].isspace():
                start = block.map[0]
            is_after_heading = block.markup == "#"
    return sum(len(line) + 1 for line in lines[:start])


def may_become_code(text: str) -> bool:
    """Tell whether the text has only headings so far, which would be comments if code came next."""
    return all(is_comment(line.strip()) for line in text.split("\n")[:-1] if line.strip())


def _narrow_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a table, unless it has too many columns. Short rows are padded, so those would take quadratic time."""
    is_too_wide = (
        start + 1 < end and state.src.count("|", state.bMarks[start + 1], state.eMarks[start + 1]) > _MAX_COLUMNS + 1
    )
    return not is_too_wide and table(state, start, end, silent)


def _line_break(state: StateInline, silent: bool) -> bool:
    """Read every line end as a break, and keep the next line's indentation."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos += 1
    return True


def _index(state: StateInline, silent: bool) -> bool:
    """Read the bracket in `handlers[name](event)` as text, and not as the start of a link."""
    if state.src[state.pos] != "[" or not state.pos or not _INDEXED.match(state.src[state.pos - 1]):
        return False
    if not silent:
        state.pending += "["
    state.pos += 1
    return True


def _restore_operators(tokens: list[Token]) -> None:
    """Turn the emphasis in `2*3*4`, `__init__`, `*.py src/*` and `COUNT(*), SUM(*)` back into text."""
    are_text = []  # for each open emphasis, whether its markers are plain text
    for at, token in enumerate(tokens):
        if token.tag in ("em", "strong"):
            if token.nesting > 0:
                is_operator = bool(at and _OPERAND.match(tokens[at - 1].content[-1:]))
                is_wildcard = token.tag == "em" and tokens[at + 1].content.startswith((".", ")", ",", "/"))
                are_text.append("_" in token.markup or is_operator or is_wildcard)
            if are_text[-1] if token.nesting > 0 else are_text.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup


def _make_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).use(unfenced_code_plugin)
    parser.disable(["entity", "escape", "image", "reference"])  # these would hide text
    parser.block.ruler.at("table", _narrow_table, {"alt": ["paragraph"]})
    parser.inline.ruler.at("newline", _line_break)
    parser.inline.ruler.before("link", "index", _index)
    return parser


_PARSER = _make_parser()
