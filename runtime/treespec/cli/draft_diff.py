"""Showing a diffusion model's provisional text, and what its refinement has changed in the draft."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate

from rich.text import Text

from treespec.cli.terminal import printable

_WORDS = re.compile(r"[A-Za-z0-9]+|\s+|.", re.DOTALL)
_MOST_LISTED = 8
_WINDOW = 1000  # words that are compared at once, since SequenceMatcher can take cubic time


def highlight_corrections(final: str, provisional: str, draft: str | None) -> Text:
    """Return the provisional text, dimmed except where it differs from the draft. It follows the `final` text."""
    final, text = printable(final), Text(printable(provisional), "dim")
    for _, start, stop in _find_changes(printable(draft), final + text.plain) if draft is not None else ():
        if stop > len(final):
            text.stylize("not dim bold yellow", max(start - len(final), 0), stop - len(final))
    return text


def describe_corrections(draft: str, text: str) -> str:
    """Return one line that lists the first few changes from the draft to the text."""
    changes = [f"{_quote(old)} -> {_quote(text[start:stop])}" for old, start, stop in _find_changes(draft, text)]
    more = [f"and {len(changes) - _MOST_LISTED} more"] * (len(changes) > _MOST_LISTED)
    return f"[corrected {', '.join(changes[:_MOST_LISTED] + more)}]" if changes else "[the draft needed no correction]"


def _find_changes(draft: str, text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the draft's words for each change, with the start and end of their replacement in the text."""
    old, new = _WORDS.findall(draft), _WORDS.findall(text)
    offsets = [0, *accumulate(map(len, new))]
    old_at = new_at = 0
    while old_at < len(old) or new_at < len(new):
        old_window, new_window = old[old_at : old_at + _WINDOW], new[new_at : new_at + _WINDOW]
        opcodes = SequenceMatcher(None, old_window, new_window).get_opcodes()
        is_last = old_at + _WINDOW >= len(old) and new_at + _WINDOW >= len(new)
        if not is_last and len(opcodes) > 1 and opcodes[-1][0] != "equal":  # those words may match in the next window
            opcodes.pop()
        for kind, old_start, old_stop, start, stop in opcodes:
            if kind != "equal":
                yield "".join(old_window[old_start:old_stop]), offsets[new_at + start], offsets[new_at + stop]
        old_at, new_at = old_at + opcodes[-1][2], new_at + opcodes[-1][4]


def _quote(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
