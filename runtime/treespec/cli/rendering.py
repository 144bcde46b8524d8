"""Turning Markdown into lines for a terminal. Whatever the markup, no letter or digit of it is lost."""

import re
from collections import Counter
from typing import ClassVar, Self

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, ListItem, Markdown, MarkdownElement, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

Lines = list[list[Segment]]

# The rules that could hide text or produce a control character are disabled.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
PARSER.disable(["entity", "escape", "image", "reference"])

_OPERAND = re.compile(r"[A-Za-z0-9)\]/\\.]\Z")  # a star after one of these is a product or a wildcard


def render_markdown(text: str, console: Console) -> tuple[Lines, bool]:
    """Return the lines, and whether they show the text verbatim because rendering would have lost some of it."""
    markdown = _Markdown(text)
    lines = console.render_lines(markdown, pad=False)
    shown = Counter("".join([*markdown.languages, *(segment.text for line in lines for segment in line)]))
    is_verbatim = any(character.isalnum() for character in Counter(text) - shown)
    lines = list(map(_strip_trailing_spaces, console.render_lines(Text(text), pad=False) if is_verbatim else lines))
    filled = [at for at, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else [], is_verbatim


class _Code(CodeBlock):
    """A code block without padding or background, so that it can be copied and suits any colour scheme."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax("", self.lexer_name, theme="ansi_dark").highlight(str(self.text))
        code.rstrip()
        code.no_wrap, code.overflow, code.justify = False, "fold", "default"
        yield code


class _Item(ListItem):
    """A list item that keeps the number that the model wrote, and shows it even if the item has no text."""

    number = 0

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> Self:
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        numeral = f" {self.number}. "
        lines = console.render_lines(self.elements, options.update_width(options.max_width - len(numeral)))
        for at, line in enumerate(lines or [[]]):
            yield from (Segment(" " * len(numeral) if at else numeral), *line, Segment.line())


class _Table(TableElement):
    """A table whose cells wrap instead of being cut off."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "list_item_open": _Item,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = PARSER.parse(text)
        self.languages = [block.info for block in self.parsed if block.type == "fence"]
        for block in self.parsed:
            _fix_inline_markup(block.children or [])


def _fix_inline_markup(tokens: list[Token]) -> None:
    """Read inline markup as models mean it: a line end is a break, and `2*3*4` and `__init__` have no emphasis."""
    are_text = []  # for each open emphasis, whether its markers are plain text
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting > 0:
                are_text.append("_" in token.markup or bool(before and _OPERAND.search(before.content)))
            if are_text[-1] if token.nesting > 0 else are_text.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup


def _strip_trailing_spaces(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip(" "):
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []
