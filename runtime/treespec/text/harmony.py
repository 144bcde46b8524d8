"""Reading a reply in harmony, the format of gpt-oss.

A reply is several messages, each `<|start|>assistant`, a header, `<|message|>`, a body and `<|end|>`. The prompt has
the first start, and an end token closes the last message. A header names a channel and, for a call, a recipient.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from treespec.core.outputs import FinishReason, ToolCall
from treespec.text.call_parser import MALFORMED, CallParser
from treespec.text.call_stream import CallStream
from treespec.text.output_parser import Kind, Span
from treespec.text.tags import Tags

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
NEW_MESSAGE = f"{START}assistant"
NEXT_MESSAGE = END + NEW_MESSAGE
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
CHANNELS = ("analysis", "commentary", "final")
EFFORTS = ("low", "medium", "high")  # the model knows no others, though its template takes any

_LONGEST_HEADER = 256  # characters, with room for the longest name of a tool
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([\w.-]+)")


class HarmonyParser:
    """Splits a reply into spans, as `ReasoningAndToolParser` does. It needs each tag to be a token.

    The analysis channel is thinking, a message to a tool is a call, and all else is the answer. So is the whole of a
    call that is malformed or unknown.
    """

    def __init__(self, tags: Tags, is_answering: bool, calls: CallParser | None = None) -> None:
        """`is_answering` says that the prompt ends within the final message, and not before a header."""
        self.state: Literal["header", "thinking", "answer", "call"] = "answer" if is_answering else "header"
        self.call_stream = CallStream(calls) if calls else None
        self._tags, self._calls = tags, calls
        start, channel, self._message, self._end = map(tags.mark, (START, CHANNEL, MESSAGE, END))
        self._header_starts = (start, channel, self._message, "to=")
        self._header_end = re.compile(f"[{self._message}{self._end}]|(?<=\\S)\\s*(?={start})")
        self._usual_header = re.compile(f"(?:\\s*{start}(?:assistant)?)?(?:\\s*{channel}(?:{'|'.join(CHANNELS)})?)?")
        self._channel = re.compile(f".*{channel}\\s*([a-z]*)", re.DOTALL)  # the last, since the model may write two
        self._body_end = re.compile(f"[{self._end}{start}{channel}]")  # the model may leave out the end of a message
        self._held, self._spans = "", list[Span]()
        self._recipient, self._body_at = "", 0  # of the call that is held
        self._written: set[str] = set()  # the kinds of message that have had text
        self._is_new = False  # whether this message has had none

    def add(self, text: str, finish_reason: FinishReason | None = None) -> list[Span]:
        """Take the next piece of text, with its tags marked. Return the spans that are now certain."""
        self._held, self._spans = self._held + text, []
        while self._held and self._read(finish_reason):
            pass
        return self._spans

    def follow_calls(self) -> None:
        """Show `call_stream` the arguments of the call that is held back."""
        if self.call_stream and self.state == "call":
            self.call_stream.follow_arguments(self._recipient, self._held[self._body_at :])

    def _read(self, finish_reason: FinishReason | None) -> bool:
        """Read a header or a body. Return False if that needs more text."""
        if self.state == "header":
            return self._read_header(finish_reason)
        if self.state == "call" and not finish_reason:
            return False
        found = self._body_end.search(self._held, self._body_at)
        length = found.start() if found else len(self._held)
        if self.state != "call":
            self._emit_text(self.state, length)
        elif call := self._read_call(self._held[self._body_at : length], bool(found) or finish_reason == "stop"):
            self._emit("markup", length, [call])
        else:
            self._emit_text("answer", length)
        self._body_at = 0
        if found:
            self._emit("markup", found[0] == self._end)
            self.state = "header"
        return True

    def _read_header(self, finish_reason: FinishReason | None) -> bool:
        begun, found = self._held.lstrip(), self._header_end.search(self._held, 0, _LONGEST_HEADER)
        is_header = begun.startswith(self._header_starts) or "to=".startswith(begun)
        self._is_new = True
        if is_header and found and found[0] == self._message:
            self._begin_body(found.end())
        elif is_header and not (found or finish_reason or len(self._held) >= _LONGEST_HEADER):
            return False
        else:  # the header has no end, so whatever follows its usual words is the body
            usual = self._usual_header.match(self._held)
            assert usual
            is_cut_off = is_header and not found and finish_reason not in (None, "stop")
            is_cut_off &= len(self._held) < _LONGEST_HEADER and len(self._held[usual.end() :].split()) <= 2
            self.state = "thinking" if usual[0].endswith("analysis") else "answer"
            self._emit("markup", len(self._held) if is_cut_off else usual.end())
        return True

    def _begin_body(self, length: int) -> None:
        """Choose what the body is that follows a header of this length."""
        channel, recipient = self._channel.match(self._held, 0, length), _RECIPIENT.search(self._held, 0, length)
        if recipient:
            self._recipient, self._body_at = recipient[1], length
            self.state = "call" if self._calls and self._recipient in self._calls.tools else "answer"
        else:
            self.state = "thinking" if channel and channel[1] == "analysis" else "answer"
            self._emit("markup", length)

    def _read_call(self, body: str, is_whole: bool) -> ToolCall | None:
        if self._calls and (body or is_whole):
            with suppress(*MALFORMED):
                return self._calls.read_call(self._recipient, self._tags.spell(body))
        return None

    def _emit_text(self, kind: Literal["thinking", "answer"], length: int) -> None:
        if length:
            if self._is_new and kind in self._written:
                self._spans.append(Span("more thinking" if kind == "thinking" else "more answer", ""))
            self._is_new = False
            self._written.add(kind)
            self._emit(kind, length)

    def _emit(self, kind: Kind, length: int, calls: Sequence[ToolCall] = ()) -> None:
        if length:
            self._spans.append(Span(kind, self._tags.spell(self._held[:length]), calls))
            self._held = self._held[length:]
