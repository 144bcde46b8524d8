"""Finding a prompt's `Boundaries` with its own chat template, by rendering the conversations that may follow it."""

from collections.abc import Callable, Sequence
from typing import Any

from treespec.core.boundaries import Boundaries
from treespec.core.tree import shared_length

Messages = list[dict[str, Any]]

_OLDER_TURNS = (2, 4, 8)  # counted from the last user's message, which is 1
_OTHER_TEXT = "\N{OBJECT REPLACEMENT CHARACTER}"  # no real message begins like it
_THOUGHT = "treespec_thought"
_QUESTION = {"role": "user", "content": _OTHER_TEXT}
_ANSWER = {"role": "assistant", "content": _OTHER_TEXT, "reasoning_content": _THOUGHT}


def find_boundaries(
    messages: Messages,
    text: str,
    render: Callable[[Messages, bool], str],
    count_tokens: Callable[[int], int],
    thinking_end: int | None,
    has_tools: bool,
) -> Boundaries:
    """Return the boundaries of `text`, the prompt of these messages.

    `render` gives other messages' text, with or without the assistant's header, or "" if the template refuses them.
    `count_tokens` gives the number of the prompt's tokens that lie within so many of its characters.
    """

    def in_common(other: str) -> int:
        # The last common token is left out, since it may merge with the text that follows it.
        return max(count_tokens(shared_length(_characters(text), _characters(other))) - 1, 0)

    def asking_after(earlier: Messages) -> str:
        return render([*earlier, _QUESTION], True)

    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first = next((at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages))
    next_turn = asking_after(messages if messages[-1]["role"] == "assistant" else [*messages, _ANSWER])
    keeps_thinking = has_tools or _THOUGHT in next_turn  # within a loop of calls, templates do
    return Boundaries(
        replies=tuple(sorted({in_common(render(messages, False)), in_common(next_turn)} - {0})),
        system=in_common(asking_after(messages[:first])),
        turns=tuple(
            in_common(asking_after(messages[: questions[-age]])) for age in _OLDER_TURNS if age < len(questions)
        ),
        thinking_end=thinking_end if keeps_thinking else None,
    )


def _characters(text: str) -> Sequence[int]:
    return memoryview(text.encode("utf-32-le", "surrogatepass")).cast("I")
