"""A diffusion model's provisional text, and what its refinement has changed in the draft."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from rich.text import Text

from treespec.cli.terminal import printable

_WORDS = re.compile(r"[A-Za-z0-9]+|\s+|.", re.DOTALL)
_MOST_LISTED = 8


def highlighted(final: str, provisional: str, draft: str | None) -> Text:
    """The provisional text, dim but for the corrections."""
    final, text = printable(final), Text(printable(provisional), "dim")
    for _, start, stop in _changes(printable(draft), final + text.plain) if draft is not None else ():
        if stop > len(final):
            text.stylize("not dim bold yellow", max(start - len(final), 0), stop - len(final))
    return text


def corrections_line(draft: str, text: str) -> str:
    changes = [f"{_quoted(old)} -> {_quoted(text[start:stop])}" for old, start, stop in _changes(draft, text)]
    more = [f"and {len(changes) - _MOST_LISTED} more"] * (len(changes) > _MOST_LISTED)
    return f"[corrected {', '.join(changes[:_MOST_LISTED] + more)}]" if changes else "[the draft needed no correction]"


def _changes(draft: str, text: str) -> Iterator[tuple[str, int, int]]:
    """What the draft had, and where its replacement lies in the text."""
    old, new = _WORDS.findall(draft), _WORDS.findall(text)
    for kind, old_start, old_stop, start, stop in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            yield "".join(old[old_start:old_stop]), len("".join(new[:start])), len("".join(new[:stop]))


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
