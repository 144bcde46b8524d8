"""Rendering a reply as Markdown on a terminal, while it is being generated.

A terminal can redraw only what is still on its screen. So finished blocks, and the early lines of a long block, are
printed permanently, and only the rest is redrawn.
"""

import time
from bisect import bisect_right
from itertools import accumulate
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.text import Text

from treespec import Event
from treespec.cli.draft_diff import highlight_corrections
from treespec.cli.markdown_parser import find_unfinished_block, may_become_code
from treespec.cli.rendering import Lines, render_markdown, render_verbatim
from treespec.cli.terminal import printable

_DIM = Style(dim=True)
_THINKING_MARGIN = Segment("\N{BOX DRAWINGS LIGHT VERTICAL} ", _DIM)
_SHORTEST_PAUSE_S, _DRAWING_SHARE = 0.04, 0.05  # limits on redrawing, which takes time from decoding


class MarkdownView:
    """Draws the events of one reply, with its speed below. Use it as a context manager."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console()
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._is_thinking = self._is_verbatim = False
        self._text = ""  # the text from the start of the unfinished block
        self._printed = 0  # how many of that block's lines are printed permanently
        self._printed_letters = 0  # how many letters and digits those lines had
        self._is_first = True  # the first block has no blank line before it
        self._tokens = self._rounds = 0
        self._first_at = self._next_draw = 0.0
        self._whole_text = ""

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._print_permanently(len(self._text))
        self._live.stop()

    def show(self, event: Event) -> None:
        for is_thinking, text in ((True, event.thinking), (False, event.answer)):
            if text and is_thinking != self._is_thinking:
                self._print_permanently(len(self._text))
                self._is_thinking = is_thinking
            self._text += printable(text)
        self._whole_text += event.text
        now = time.perf_counter()
        if self._first_at:
            self._tokens, self._rounds = self._tokens + len(event.token_ids), self._rounds + 1
        self._first_at = self._first_at or now
        if event.reply:
            self._print_permanently(len(self._text))
        elif now >= self._next_draw or event.draft is not None:  # a refinement has few passes, and each is shown
            self._draw(now, event)
            self._next_draw = now + max(_SHORTEST_PAUSE_S, (time.perf_counter() - now) / _DRAWING_SHARE)

    def _draw(self, now: float, event: Event) -> None:
        """Print permanently what can no longer change or stay on the screen, and redraw the rest."""
        if not self._is_thinking and (finished := find_unfinished_block(self._text)):
            self._print_permanently(finished)
        lines = self._render(self._text)
        settled, rows = self._fit(lines)
        if self._is_thinking or not may_become_code(self._text):
            self._print(lines[self._printed : settled])
            self._printed, self._printed_letters = settled, _count_letters(lines[:settled])
        speed = f"{self._tokens / (now - self._first_at):.1f} tokens/s" if self._rounds and now > self._first_at else ""
        status = [Segment(f"[{speed}, {self._tokens / self._rounds:.2f} per round]" if speed else "", _DIM)]
        if event.provisional:
            text = highlight_corrections(self._whole_text, event.provisional, event.draft)
            provisional, room = (
                self._console.render_lines(text, pad=False),
                max(self._console.height - 2 - len(rows), 1),
            )
            rows += provisional[-room:] if event.draft is None else provisional[:room]
            status = [Segment("[drafting]" if event.draft is None else "[correcting]", _DIM)]
        self._live.update(_without_controls([*rows, status]), refresh=True)

    def _print_permanently(self, length: int) -> None:
        """Print the first `length` characters of the text, which are then never redrawn."""
        lines = self._render(self._text[:length])
        self._print(lines[self._printed :])
        self._text, self._is_first = self._text[length:], self._is_first and not lines
        self._printed = max(self._printed - len(lines), 0) if self._text else 0  # the next block may be printed in part
        self._printed_letters = max(self._printed_letters - _count_letters(lines), 0) if self._printed else 0

    def _print(self, lines: Lines) -> None:
        self._live.update("")
        if lines:
            self._console.print(_without_controls(lines), end="", crop=False)

    def _fit(self, lines: Lines) -> tuple[int, Lines]:
        """Return the index of the first unprinted line that fits on the screen with all after it, and their rows."""
        height, start, rows = max(self._console.height - 4, 1), len(lines), Lines()
        while start > self._printed:
            folded = self._fold(lines[start - 1])
            if rows and len(rows) + len(folded) > height:
                break
            start, rows = start - 1, folded[-height:] + rows  # a line that is taller than the screen shows its end
        return start, rows

    def _fold(self, line: list[Segment]) -> Lines:
        """Break a line into rows of the screen, since redrawing must know how many there are."""
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line), overflow="fold")
        return self._console.render_lines(text, pad=False) or [[]]

    def _render(self, text: str) -> Lines:
        console = self._console
        if not text.strip():
            return []
        if self._is_thinking:
            plain = console.render_str(text, markup=False, emoji=False, highlight=False, style="dim italic")
            lines = console.render_lines(plain, console.options.update_width(max(console.width - 2, 1)), pad=False)
            lines = [[_THINKING_MARGIN, *line] for line in lines]
        else:
            # Text that is verbatim and partly printed stays so, or it could be printed again at every line.
            rendered = None if self._is_verbatim and self._printed else render_markdown(text, console)
            if rendered is None and not self._is_verbatim:  # the lines have changed, so print them all again
                self._printed = self._printed_letters = 0
            self._is_verbatim, lines = rendered is None, render_verbatim(text) if rendered is None else rendered
        lines = lines if self._is_first or not lines else [[], *lines]
        # Later text can change how printed lines are laid out. A line may then be repeated, but none may be skipped.
        has_moved = _count_letters(lines[: self._printed]) != self._printed_letters
        if has_moved and self._printed_letters <= _count_letters(lines):
            totals = list(accumulate(_count_letters([line]) for line in lines))
            self._printed = bisect_right(totals, self._printed_letters)
        return lines


def _count_letters(lines: Lines) -> int:
    return sum(character.isalnum() for line in lines for segment in line for character in segment.text)


def _without_controls(lines: Lines) -> SegmentLines:
    """Make lines safe to write. Markdown decodes text, as in `<http://a/%1B>`, so cleaning its input is not enough.

    Links are removed too, since a terminal gets their targets inside an escape sequence.
    """
    cleaned = ([Segment(printable(text), style) for text, style, _ in Segment.strip_links(line)] for line in lines)
    return SegmentLines(cleaned, new_lines=True)
