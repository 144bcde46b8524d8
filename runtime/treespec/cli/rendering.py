"""Turning Markdown into lines for a terminal. Whatever the markup, no letter or digit of it is lost.

Prose is wrapped to the terminal's width. Code is not: the terminal wraps it, so that a long line is copied as one.
"""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Self

from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, ListItem, Markdown, MarkdownElement, TableElement
from rich.segment import Segment
from rich.table import Table

from treespec.cli.highlighting import highlight
from treespec.cli.markdown_parser import parse

Lines = list[list[Segment]]

_MAX_NESTING = 12  # a quote is one level, and a list two


def render_markdown(text: str, console: Console) -> Lines | None:
    """Return the lines, or None if rendering would lose some of the text or take too long."""
    tokens = parse(text)
    cells = sum(token.type == "td_open" for token in tokens)  # short rows are padded with empty ones
    if cells > len(text) or any(token.level > _MAX_NESTING for token in tokens):
        return None
    lines: Lines = []
    for block in _split_blocks(tokens):
        if rendered := _trim(_render_block(block, console)):
            lines += [[], *rendered] if lines else rendered
    languages = [token.info for token in tokens if token.type == "fence"]
    shown = Counter("".join([*languages, *(segment.text for line in lines for segment in line)]))
    return None if any(character.isalnum() for character in Counter(text) - shown) else lines


def render_verbatim(text: str) -> Lines:
    """Return the lines of a text as they are."""
    return _trim([[Segment(line)] for line in text.split("\n")])


def _split_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    """Yield the tokens of each top-level block."""
    start = 0
    for at, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start : at + 1]
            start = at + 1


def _render_block(tokens: list[Token], console: Console) -> Lines:
    if tokens[0].type in ("fence", "code_block"):
        code = highlight(tokens[0].content, tokens[0].info.strip().partition(" ")[0])
        return list(Segment.split_lines(code.render(console)))
    return console.render_lines(_Markdown(tokens), pad=False)


class _Code(CodeBlock):
    """A code block in a list or a quote, without padding or background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = highlight(str(self.text).rstrip(), self.lexer_name)
        code.overflow, code.tab_size = "fold", 4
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

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = tokens


def _trim(lines: Lines) -> Lines:
    """Remove the spaces at the end of each line, and the blank lines at both ends."""
    lines = list(map(_strip_trailing_spaces, lines))
    filled = [at for at, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _strip_trailing_spaces(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip(" "):
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []
