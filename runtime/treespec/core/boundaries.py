"""`Boundaries`: where later prompts are likely to part from a chat's prompt."""

from typing import NamedTuple


class Boundaries(NamedTuple):
    """The numbers of tokens that such later prompts have in common with this one."""

    replies: tuple[int, ...] = ()  # a retry or the next turn. These differ if the template rewrites a loop of calls
    system: int = 0  # another conversation with the same system text and tools
    turns: tuple[int, ...] = ()  # an edit of an older message
    # If the next prompt may show the reply's thinking, the token that closes it. Templates tidy the text from there on.
    thinking_end: int | None = None


NO_BOUNDARIES = Boundaries()  # as a raw prompt has
