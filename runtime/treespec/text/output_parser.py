"""Telling a reply's thinking, answer and tool calls apart while it is written."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from treespec.core.outputs import FinishReason, ToolCall
from treespec.text.call_parser import CallParser, Piece
from treespec.text.call_stream import CallStream
from treespec.text.tags import CHANNEL_TAGS, Tags

# "markup" is all that belongs to neither the thinking nor the answer: tags, calls, and the white space around them.
# "unopened" is a closing tag that shows that the answer so far was thinking, whose opening tag the model left out.
# "more thinking" and "more answer" have no text. They show that another message of that kind begins, as a paragraph.
Kind = Literal["thinking", "answer", "markup", "unopened", "more thinking", "more answer"]
State = Literal["opening", "thinking", "after thinking", "start of answer", "answer", "untagged", "calls"]

_BEFORE_A_QUOTE = tuple(" \"'`(")  # a closing tag after one of these is being talked about


class Span(NamedTuple):
    kind: Kind
    text: str
    calls: Sequence[ToolCall] = ()


class ReasoningAndToolParser:
    """Splits a reply into spans that add up to all of its text.

    The result is the same however the text is cut into pieces, since text that may begin a tag is held back.
    """

    def __init__(
        self,
        tags: Tags,
        thinking_tags: tuple[str, str],
        state: State,
        calls: CallParser | None = None,
        may_omit_opening: bool = False,
        stops: Sequence[str] = (),
    ) -> None:
        """`state` is "thinking" if the prompt has opened a thinking block, and "opening" if the model may open one."""
        self.state, self._tags, self._calls = state, tags, calls
        self.call_stream = CallStream(calls) if calls else None
        self._start, self._end = map(tags.mark_all, thinking_tags)
        # No text can hold a channel's tags, so they count anywhere in the reply.
        self._has_channels = thinking_tags in CHANNEL_TAGS and thinking_tags[1] in tags.ids
        self._openers = calls.openers if calls else ()
        self._may_omit_opening, self._stops = may_omit_opening, stops
        self._last = ""  # the last character that was emitted
        self._has_thinking = False
        self._held = ""  # text that could still belong to more than one kind of span
        self._spans: list[Span] = []

    def add(self, text: str, finish_reason: FinishReason | None = None) -> list[Span]:
        """Take the next piece of text, with its tags marked. Return the spans that are now certain."""
        if self.state == "answer" and not (self._calls or self._may_omit_opening or self._has_channels or self._held):
            return [Span("answer", self._tags.spell(text))]
        self._held, self._spans, is_last = self._held + text, [], finish_reason is not None
        if self.state == "opening":
            self._read_opening(is_last)
        while True:
            if self.state == "thinking":
                self._read_thinking(finish_reason)
            if not self._read_answer(is_last):
                break
        if self._calls and self.state in ("untagged", "calls"):
            self._read_calls(self._calls, is_last)
        return self._spans

    def follow_calls(self) -> None:
        """Show `call_stream` the text that is held back because it may be calls."""
        if self.call_stream and self.state in ("untagged", "calls"):
            self.call_stream.follow(self._held, self.state == "untagged")

    def _read_calls(self, parser: CallParser, is_last: bool) -> None:
        """Read the held text once the reply has ended, or has reached a stop string that is in no call."""
        held, end = self._held, None
        if any(stop in held for stop in self._stops):
            start = parser.start_of_answer(held, self.state == "untagged")
            found = [] if start is None else [at for stop in self._stops if (at := held.find(stop, start)) >= 0]
            end = min(found, default=None)
        if is_last or end is not None:
            calls = parser.read_untagged(held[:end], is_whole_reply=not self._last) if self.state == "untagged" else []
            self._emit_pieces([Piece(held[:end], calls)] if calls else parser.read_tagged(held[:end]))
            self._emit("answer", len(self._held))  # it begins with the stop string

    def _read_opening(self, is_last: bool) -> None:
        if (opening := self._held.lstrip()).startswith(self._start):
            self._emit("markup", self._held.index(self._start) + len(self._start))
            self.state, self._may_omit_opening = "thinking", False
        elif is_last or not self._start.startswith(opening):
            self.state = "start of answer"

    def _read_thinking(self, finish_reason: FinishReason | None) -> None:
        if not self._has_thinking:
            rest = self._held.lstrip()
            while self._has_channels and rest.startswith(self._start):  # the model repeats the prompt's tag
                rest = rest.removeprefix(self._start).lstrip()
            self._emit("markup", len(self._held) - len(rest))
            if self._has_channels and self._start.startswith(self._held) and not finish_reason:
                return
        # What looks like a call is held back. It is mere thinking if the closing tag follows, but some models go
        # straight from a thought to a call.
        is_closed = self._end in self._held
        self._emit_before("thinking", (self._end,) if is_closed else (self._end, *self._openers), bool(finish_reason))
        if is_closed:
            self._emit("markup", self._held.index(self._end) + len(self._end))
            self.state = "after thinking"
        elif finish_reason:
            pieces = self._calls.read_tagged(self._held) if self._calls and finish_reason == "stop" else []
            if len(pieces) > 1 and not any(piece.text.strip() for piece in pieces if not piece.calls):
                self._emit_pieces(pieces)
            else:
                self._emit("thinking", len(self._held.rstrip()))
                self._emit("markup", len(self._held))

    def _read_answer(self, is_last: bool) -> bool:
        """Read on after any thinking. Return True at a tag of thinking, after which there is more to read."""
        if self.state == "after thinking":
            self._emit("markup", len(self._held) - len(self._held.lstrip("\n")))
            self.state = "start of answer" if self._held else self.state
        if self.state == "start of answer":
            is_untagged = self._calls.may_be_untagged(self._held) if self._calls else False
            if is_untagged is not None or is_last:
                self.state = "untagged" if is_untagged else "answer"
        if self.state != "answer":
            return False
        thinking_tags = (self._start, self._end) if self._may_omit_opening or self._has_channels else ()
        self._emit_before("answer", (*self._openers, *thinking_tags), is_last)
        rest = self._held.lstrip()
        if rest.startswith(self._openers):
            self.state = "calls"
        elif self._has_channels and rest.startswith(self._start if self._may_omit_opening else thinking_tags):
            is_opening = rest.startswith(self._start)
            self._emit("answer", len(self._held) - len(rest))
            self._emit("markup", len(self._start if is_opening else self._end))
            self.state, self._may_omit_opening = "thinking" if is_opening else "answer", False
            return True
        elif rest.startswith(thinking_tags):
            self._may_omit_opening = False  # after an opening tag within the answer, both tags are mere text
            if rest.startswith(self._end) and (self._last + self._held[: -len(rest)])[-1:] not in _BEFORE_A_QUOTE:
                self._emit("unopened", self._held.index(self._end) + len(self._end))
                self.state = "after thinking"
            return True
        elif is_last:
            self._emit("answer", len(self._held))
        return False

    def _emit_before(self, kind: Kind, tags: Sequence[str], is_last: bool) -> None:
        """Emit the held text that certainly comes before all of the tags, less the white space at its end."""
        held = self._held
        stop = min((at for tag in tags if (at := held.find(tag)) >= 0), default=len(held))
        if not is_last:
            starts = range(max(len(held) - max(map(len, tags), default=0) + 1, 0), stop)
            stop = next((at for at in starts if any(tag.startswith(held[at:]) for tag in tags)), stop)
        keeps_space = kind == "answer" and not self._calls  # no call can follow, and a stop string may end in it
        self._emit(kind, stop if keeps_space else len(held[:stop].rstrip()))

    def _emit_pieces(self, pieces: list[Piece]) -> None:
        """Emit the held text that these pieces make up."""
        has_calls = any(piece.calls for piece in pieces)
        for text, calls in pieces:
            answer = 0 if calls else len(text.rstrip() if has_calls else text)
            self._emit("answer", answer)
            self._emit("markup", len(text) - answer, calls)

    def _emit(self, kind: Kind, length: int, calls: Sequence[ToolCall] = ()) -> None:
        if length:
            self._last = self._held[length - 1]
            self._spans.append(Span(kind, self._tags.spell(self._held[:length]), calls))
            self._held = self._held[length:]
            self._has_thinking |= kind == "thinking"
