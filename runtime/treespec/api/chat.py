"""A conversation that remembers its turns and keeps them within the context."""

import logging
import os
from bisect import bisect_left
from collections.abc import Generator, Mapping
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from treespec.api.chat_file import read_chat, write_chat
from treespec.api.stream import Stream, final_reply
from treespec.core.options import OptionArguments, Options
from treespec.core.outputs import Event, Reply
from treespec.errors import ContextOverflowError, TreespecError
from treespec.text.prompts import Prompt, checked_messages

if TYPE_CHECKING:
    from treespec.api.model import Model

Messages = list[dict[str, Any]]

_REPLY_ROOM = 512  # tokens kept free for a reply that has no limit of its own
_KEPT_SHARE = 2 / 3  # of the room. Dropping a turn voids the cache, so that several go at once

logger = logging.getLogger(__name__)


class Chat:
    """Made by `Model.chat`. Options given there apply to every turn, and a turn's own win over them."""

    def __init__(self, model: "Model", options: OptionArguments) -> None:
        self._model = model
        self._options: dict[str, Any] = {**options, "system": None}
        system = self._checked(options).system
        self.messages: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.dropped_turns = 0  # how many old turns have had to make room
        self._dropped: Messages = []

    def send(self, text: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Add a user's message, or a list of messages such as tools' results, and return the reply."""
        return final_reply(self.stream(text, **options))

    def stream(self, text: Prompt, **options: Unpack[OptionArguments]) -> Stream:
        """Add a turn and stream its reply. A reply that is cut short stays in the history as far as it came."""
        if options.get("system") is not None:
            raise TreespecError("A chat's system text is set when it starts. Pass it to Model.chat.")
        merged = {**self._options, **{name: value for name, value in options.items() if value is not None}}
        added = [{"role": "user", "content": text}] if isinstance(text, str) else checked_messages(text)
        messages, dropped = self._truncate_history(whole := checked_messages([*self.messages, *added]), merged)
        stream = self._model.stream(messages, **merged)
        left_out = whole[_first_turn(whole) :][: len(whole) - len(messages)]
        return Stream(self._record_reply(stream, deepcopy(self.messages), messages, left_out, dropped), stream.cancel)

    def clear(self) -> None:
        """Forget the turns and keep the system text."""
        del self.messages[_first_turn(self.messages) :], self._dropped[:]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all turns, the dropped ones too, whole or not at all. No file but a saved chat is replaced."""
        first = _first_turn(self.messages)
        write_chat(Path(path), self._model.name, [*self.messages[:first], *self._dropped, *self.messages[first:]])

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the messages, the system text included, with those of a saved chat."""
        self.messages[:], self._dropped = read_chat(Path(path)), []

    def _checked(self, options: Mapping[str, Any]) -> Options:
        checked = Options.of(options)
        if checked.raw:
            raise TreespecError("A chat needs the chat template. Send a raw prompt with generate or stream.")
        return checked

    def _truncate_history(self, messages: Messages, options: Mapping[str, Any]) -> tuple[Messages, int]:
        """Drop whole old turns if a reply has no room. The system text and the newest turn always stay."""
        context, first = self._model.context, _first_turn(messages)
        room = context - min(self._checked(options).max_tokens or _REPLY_ROOM, context // 4)
        starts = [first, *(at for at in range(first + 1, len(messages)) if messages[at].get("role") == "user")]

        def fits(start: int, tokens: float) -> bool:
            try:
                return len(self._model.tokenize(messages[:first] + messages[start:], **options)) <= tokens
            except ContextOverflowError:
                return False

        if fits(first, room):
            return messages, 0
        dropped = bisect_left(starts[:-1], True, key=lambda start: fits(start, _KEPT_SHARE * room))
        return messages[:first] + messages[starts[dropped] :], dropped

    def _record_reply(
        self, events: Stream, before: Messages, messages: Messages, left_out: Messages, dropped: int
    ) -> Generator[Event, None, None]:
        answer: dict[str, Any] | None = None
        with closing(events):
            for event in events:
                if answer is None:  # until now, a failure leaves the history as it was
                    if self.messages != before:
                        raise TreespecError("The chat changed before this stream was read. Send the turn again.")
                    answer = {"role": "assistant", "content": ""}
                    self.messages[:] = [*messages, answer]
                    self.dropped_turns += dropped
                    self._dropped += left_out
                    if dropped:
                        turns = "turn was" if dropped == 1 else f"{dropped} turns were"
                        logger.warning("The context is full, so the oldest %s dropped.", turns)
                answer["content"] += event.text
                if event.reply and event.reply.tool_calls:
                    answer |= _with_calls(event.reply)
                yield event


def _with_calls(reply: Reply) -> dict[str, Any]:
    """In the form that templates read."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": deepcopy(call.arguments)}}
        for call in reply.tool_calls
    ]
    thinking = {"reasoning_content": reply.thinking} if reply.thinking else {}
    return {"content": reply.answer, "tool_calls": calls, **thinking}


def _first_turn(messages: Messages) -> int:
    return int(bool(messages) and messages[0].get("role") == "system")
