"""Rendering a reply as Markdown on a terminal, while it is being generated.

A terminal can redraw only what is still on its screen. So finished blocks, and the early lines of a long block, are
printed permanently, and only the rest is redrawn.
"""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.style import Style

from treespec import Event
from treespec.cli.draft_diff import highlight_corrections
from treespec.cli.rendering import PARSER, Lines, render_markdown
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
        if not self._is_thinking:
            whole_lines = self._text.split("\n")[:-1]  # an unfinished line may yet continue the block above
            starts = [each.map[0] for each in PARSER.parse("\n".join(whole_lines)) if each.level == 0 and each.map]
            if len(starts) > 1:
                self._print_permanently(sum(len(line) + 1 for line in whole_lines[: starts[-1]]))
        lines = self._render(self._text)
        settled = max(len(lines) - max(self._console.height - 4, 1), self._printed)
        self._print(lines[self._printed : settled])
        self._printed = settled
        speed = f"{self._tokens / (now - self._first_at):.1f} tokens/s" if self._rounds and now > self._first_at else ""
        status = [Segment(f"[{speed}, {self._tokens / self._rounds:.2f} per round]" if speed else "", _DIM)]
        lines = lines[settled:]
        if event.provisional:
            text = highlight_corrections(self._whole_text, event.provisional, event.draft)
            provisional, room = (
                self._console.render_lines(text, pad=False),
                max(self._console.height - 2 - len(lines), 1),
            )
            lines += provisional[-room:] if event.draft is None else provisional[:room]
            status = [Segment("[drafting]" if event.draft is None else "[correcting]", _DIM)]
        self._live.update(SegmentLines([*lines, status], new_lines=True), refresh=True)

    def _print_permanently(self, length: int) -> None:
        """Print the first `length` characters of the text, which are then never redrawn."""
        lines = self._render(self._text[:length])
        self._print(lines[self._printed :])
        self._text, self._printed, self._is_first = self._text[length:], 0, self._is_first and not lines

    def _print(self, lines: Lines) -> None:
        self._live.update("")
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True), end="")

    def _render(self, text: str) -> Lines:
        console = self._console
        if not text.strip():
            return []
        if self._is_thinking:
            plain = console.render_str(text, markup=False, emoji=False, highlight=False, style="dim italic")
            lines = console.render_lines(plain, console.options.update_width(max(console.width - 2, 1)), pad=False)
            lines = [[_THINKING_MARGIN, *line] for line in lines]
        else:
            lines, is_verbatim = render_markdown(text, console)
            if is_verbatim != self._is_verbatim:  # the lines have changed, so print them all again
                self._is_verbatim, self._printed = is_verbatim, 0
        return lines if self._is_first else [[], *lines]
