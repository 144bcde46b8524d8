"""Telling a reply's thinking, answer and tool calls apart while it is written."""

from collections.abc import Collection

from treespec.core.outputs import ToolCall
from treespec.text.tool_calls import CALL_TAGS, read_calls

THINKING_TAGS = ("<think>", "</think>")


class ReasoningAndToolParser:
    """Splits a reply into its thinking, its answer and its tool calls.

    The result is the same however the text is cut into pieces, since text that may begin a tag is held back.
    """

    def __init__(self, may_think: bool, is_thinking: bool = False, tool_names: Collection[str] = ()) -> None:
        """`is_thinking` says that the prompt has opened a thinking block. Only calls of `tool_names` are read."""
        self.thinking, self.answer, self.calls = "", "", list[ToolCall]()
        self._state = "thinking" if is_thinking else "opening" if may_think else "answer"
        self._names = tool_names
        self._held = ""  # text that could still belong to more than one part

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Take the next piece of text. Return what it adds to the thinking and to the answer."""
        thought, answered, (start, end) = len(self.thinking), len(self.answer), THINKING_TAGS
        self._held += text
        if self._state == "opening":
            if (opening := self._held.lstrip()).startswith(start):
                self._state, self._held = "thinking", opening.removeprefix(start)
            elif is_last or not start.startswith(opening):
                self._state = "answer"
        if self._state == "thinking":
            self._held = self._held if self.thinking else self._held.lstrip()
            self.thinking += self._take_before(end, is_last)
            if self._held.lstrip().startswith(end):
                self._state, self._held = "after thinking", self._held.partition(end)[2]
        if self._state == "after thinking":
            self._held = self._held.lstrip("\n")
            self._state = "answer" if self._held else self._state
        if self._state == "answer":
            self._extend_answer(is_last)
        return self.thinking[thought:], self.answer[answered:]

    def _extend_answer(self, is_last: bool) -> None:
        # With tools, an answer that begins like JSON is held to the end, since it may be a call without tags.
        if self._names and (self.answer or not self._held.lstrip().startswith(("{", "["))):
            self.answer += self._take_before(CALL_TAGS[0], is_last)
        if self._names and is_last:
            self._held, self.calls = read_calls(self._held, self._names)
        if is_last or not self._names:
            self.answer, self._held = self.answer + self._held, ""

    def _take_before(self, tag: str, is_last: bool) -> str:
        """Remove and return the held text that certainly comes before the tag, less any white space before the tag."""
        held = self._held
        if (stop := held.find(tag)) < 0:
            starts = range(max(len(held) - len(tag), 0), 0 if is_last else len(held))
            stop = next((at for at in starts if tag.startswith(held[at:])), len(held))
        taken = held[:stop].rstrip()
        self._held = held[len(taken) :]
        return taken
