"""Reading a reply token by token. End tokens, stop strings and length limits are applied here alone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from treespec.core.outputs import CallDelta, FinishReason, ToolCall
from treespec.text.detokenizer import Detokenizer
from treespec.text.harmony import HarmonyParser
from treespec.text.output_parser import ReasoningAndToolParser, Span
from treespec.text.stop_checker import StopChecker
from treespec.text.tags import Tags


@dataclass
class Parts:
    """A reply, or what some tokens add to it."""

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    thinking: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)  # only of the whole reply, once it has ended
    call_deltas: list[CallDelta] = field(default_factory=list)  # only of what tokens add


class ReplyReader:
    """Turns a reply's tokens into its text, thinking, answer and calls, and decides where it ends."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        tags: Tags,
        parser: ReasoningAndToolParser | HarmonyParser,
        stops: StopChecker | None,
        end_ids: Collection[int],
        max_tokens: int | None,
        room: int,
    ) -> None:
        """`room` is the number of tokens that the context has left after the prompt."""
        self.whole = Parts()
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None  # the one that ended the reply
        self.thinking_tokens = 0
        self.held = ""  # text that a stop string may yet cut off
        self.limit = room if max_tokens is None else min(max_tokens, room)  # the most tokens that it can have
        self._reason_at_limit: FinishReason = "length" if self.limit == max_tokens else "context"
        self._detokenizer, self._tags, self._parser = detokenizer, tags, parser
        self._stops, self._end_ids = stops, end_ids

    def add(self, tokens: Sequence[int]) -> Parts:
        """Take tokens until the reply ends, and return what they add."""
        added = Parts()
        if not self.limit:  # the request only prefills
            self.finish_reason = "length"
        for token in tokens:
            added.token_ids.append(token)
            self.whole.token_ids.append(token)
            self._read(self._decode(token), added)
            if self.finish_reason:
                break
        return self._add_call_deltas(added)

    def cancel(self) -> Parts:
        """End the reply here, and return what was held back. Half a character is dropped."""
        self.finish_reason = "cancelled"
        self._read("", added := Parts())
        return self._add_call_deltas(added)

    def _add_call_deltas(self, added: Parts) -> Parts:
        if stream := self._parser.call_stream:
            if self.finish_reason:
                self.whole.calls = stream.finish(self.whole.calls)
            else:
                self._parser.follow_calls()
            added.call_deltas = stream.take_deltas()
        return added

    def _decode(self, token: int) -> str:
        """Return a token's text, marked if it is a tag. Note whether the token ends the reply."""
        if token in self._end_ids:
            self.finish_reason = "stop"
            if self._stops and (spelling := self._detokenizer.spell(token)) in self._stops.stops:
                self.stop_string = spelling
            return self._detokenizer.flush()
        text = self._detokenizer.add(token)
        if tag := self._tags.of_token.get(token):
            text = text.removesuffix(tag) + self._tags.mark(tag)  # a special token decodes to nothing
        if len(self.whole.token_ids) == self.limit:
            self.finish_reason = self._reason_at_limit
            text += self._detokenizer.flush()
        return text

    def _read(self, marked: str, added: Parts) -> None:
        was_thinking = self._parser.state == "thinking"
        spans = self._parser.add(marked, self.finish_reason)
        if was_thinking or self._parser.state == "thinking":
            self.thinking_tokens = len(self.whole.token_ids)
        text = self._tags.spell(marked)
        if self._stops:  # otherwise nothing can cut the text, so it need not wait for the parser
            spans = self._cut_at_stop(spans, self._stops)
            held, text = self.held + text, "".join(span.text for span in spans)
            self.held = held[len(text) :]
        for parts in (added, self.whole):
            parts.text += text
            for span in spans:
                self._append(parts, span)

    def _cut_at_stop(self, spans: list[Span], stops: StopChecker) -> list[Span]:
        """Return the spans up to any stop string in the answer, less what may begin one."""
        final = []
        for span in spans:
            final += [Span("answer", stops.add(span.text))] if span.kind == "answer" else [_flush(stops), span]
            if stops.found:
                self.finish_reason, self.stop_string = "stop", stops.found
                break
        return [*final, _flush(stops)] if self.finish_reason else final

    def _append(self, parts: Parts, span: Span) -> None:
        if span.kind in ("answer", "more answer"):
            parts.answer += span.text if span.kind == "answer" else "\n\n"
        elif span.kind in ("thinking", "more thinking"):
            parts.thinking += span.text if span.kind == "thinking" else "\n\n"
        elif span.kind == "unopened" and parts is self.whole:  # events have been sent, so only the reply can say so
            parts.thinking, parts.answer, self.thinking_tokens = parts.answer.strip(), "", len(parts.token_ids)
        if parts is self.whole:
            parts.calls += span.calls


def _flush(stops: StopChecker) -> Span:
    return Span("answer", stops.flush())
