"""A reply on a terminal, as Markdown, while it is written.

A terminal can redraw only what is still on its screen. So whole blocks, and the early lines of a long one, are printed
for good, and only the rest is drawn again.
"""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.style import Style

from treespec import Event
from treespec.cli.draft_diff import highlighted
from treespec.cli.rendering import PARSER, Lines, rendered
from treespec.cli.terminal import printable

_DIM = Style(dim=True)
_THINKING_MARGIN = Segment("\N{BOX DRAWINGS LIGHT VERTICAL} ", _DIM)
_SHORTEST_PAUSE_S, _DRAWING_SHARE = 0.04, 0.05  # drawing competes with decoding


class MarkdownView:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console()
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._is_thinking = self._is_verbatim = False
        self._text = ""  # from the start of the last block
        self._printed = 0  # lines of it
        self._is_first = True  # so no blank line leads it
        self._tokens = self._rounds = 0
        self._first_at = self._next_draw = 0.0
        self._whole_text = ""

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(len(self._text))
        self._live.stop()

    def show(self, event: Event) -> None:
        for is_thinking, text in ((True, event.thinking), (False, event.answer)):
            if text and is_thinking != self._is_thinking:
                self._finish(len(self._text))
                self._is_thinking = is_thinking
            self._text += printable(text)
        self._whole_text += event.text
        now = time.perf_counter()
        if self._first_at:
            self._tokens, self._rounds = self._tokens + len(event.token_ids), self._rounds + 1
        self._first_at = self._first_at or now
        if event.reply:
            self._finish(len(self._text))
        elif now >= self._next_draw or event.draft is not None:  # a refinement has few passes, and each is shown
            self._draw(now, event)
            self._next_draw = now + max(_SHORTEST_PAUSE_S, (time.perf_counter() - now) / _DRAWING_SHARE)

    def _draw(self, now: float, event: Event) -> None:
        if not self._is_thinking:
            whole_lines = self._text.split("\n")[:-1]  # half a line may yet turn out to go on with the block above
            starts = [each.map[0] for each in PARSER.parse("\n".join(whole_lines)) if each.level == 0 and each.map]
            if len(starts) > 1:
                self._finish(sum(len(line) + 1 for line in whole_lines[: starts[-1]]))
        lines = self._lines(self._text)
        settled = max(len(lines) - max(self._console.height - 4, 1), self._printed)
        self._print(lines[self._printed : settled])
        self._printed = settled
        speed = f"{self._tokens / (now - self._first_at):.1f} tokens/s" if self._rounds and now > self._first_at else ""
        status = [Segment(f"[{speed}, {self._tokens / self._rounds:.2f} per round]" if speed else "", _DIM)]
        lines = lines[settled:]
        if event.provisional:
            text = highlighted(self._whole_text, event.provisional, event.draft)
            guess, room = self._console.render_lines(text, pad=False), max(self._console.height - 2 - len(lines), 1)
            lines += guess[-room:] if event.draft is None else guess[:room]
            status = [Segment("[drafting]" if event.draft is None else "[correcting]", _DIM)]
        self._live.update(SegmentLines([*lines, status], new_lines=True), refresh=True)

    def _finish(self, length: int) -> None:
        """Print that much of the text for good."""
        lines = self._lines(self._text[:length])
        self._print(lines[self._printed :])
        self._text, self._printed, self._is_first = self._text[length:], 0, self._is_first and not lines

    def _print(self, lines: Lines) -> None:
        self._live.update("")
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True), end="")

    def _lines(self, text: str) -> Lines:
        console = self._console
        if not text.strip():
            return []
        if self._is_thinking:
            plain = console.render_str(text, markup=False, emoji=False, highlight=False, style="dim italic")
            lines = console.render_lines(plain, console.options.update_width(max(console.width - 2, 1)), pad=False)
            lines = [[_THINKING_MARGIN, *line] for line in lines]
        else:
            lines, is_verbatim = rendered(text, console)
            if is_verbatim != self._is_verbatim:  # its lines have changed, and twice is better than never
                self._is_verbatim, self._printed = is_verbatim, 0
        return lines if self._is_first else [[], *lines]
