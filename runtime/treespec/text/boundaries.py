"""Finding a prompt's `Boundaries` with its own chat template, by rendering the conversations that may follow it."""

from collections.abc import Callable, Sequence
from typing import Any

from treespec.core.boundaries import Boundaries
from treespec.core.tree import shared_length

Messages = list[dict[str, Any]]

_OLDER_TURNS = (2, 4, 8)  # counted from the last user's message, which is 1
_OTHER_TEXT = "\N{OBJECT REPLACEMENT CHARACTER}"  # no real message begins like it
_QUESTION, _ANSWER = ({"role": role, "content": _OTHER_TEXT} for role in ("user", "assistant"))


def find_boundaries(
    messages: Messages, text: str, render: Callable[[Messages, bool], str], count_tokens: Callable[[int], int]
) -> Boundaries:
    """Return the boundaries of `text`, the prompt of these messages.

    `render` gives other messages' text, with or without the assistant's header, or "" if the template refuses them.
    `count_tokens` gives the number of the prompt's tokens that lie within so many of its characters.
    """

    def in_common(other: Messages, has_header: bool = True) -> int:
        # The last common token is left out, since it may merge with the text that follows it.
        return max(count_tokens(shared_length(_characters(text), _characters(render(other, has_header)))) - 1, 0)

    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first = next((at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages))
    next_turn = [*messages, *[_ANSWER] * (messages[-1]["role"] != "assistant"), _QUESTION]
    replies = {in_common(messages, has_header=False), in_common(next_turn)} - {0}
    turns = (in_common([*messages[: questions[-age]], _QUESTION]) for age in _OLDER_TURNS if age < len(questions))
    return Boundaries(tuple(sorted(replies)), in_common([*messages[:first], _QUESTION]), tuple(turns))


def _characters(text: str) -> Sequence[int]:
    return memoryview(text.encode("utf-32-le", "surrogatepass")).cast("I")
