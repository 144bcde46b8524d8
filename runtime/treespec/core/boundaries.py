"""`Boundaries`: where later prompts are likely to part from a chat's prompt."""

from typing import NamedTuple


class Boundaries(NamedTuple):
    """Each is a number of tokens that such a later prompt has in common with this one."""

    replies: tuple[int, ...] = ()  # a retry or the next turn. These differ if the template rewrites a loop of calls
    system: int = 0  # another conversation with the same system text and tools
    turns: tuple[int, ...] = ()  # an edit of an older message


NO_BOUNDARIES = Boundaries()  # as a raw prompt has
