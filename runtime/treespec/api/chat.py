"""A conversation that remembers its turns and keeps them within the context."""

import logging
import os
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from treespec.api.chat_file import read_chat, write_chat
from treespec.api.stream import Stream
from treespec.core.options import OptionArguments, Options
from treespec.core.outputs import Event, Reply
from treespec.engine.engine import LLMEngine
from treespec.engine.request import Request
from treespec.errors import ContextOverflowError, InvalidRequestError
from treespec.text.messages import check_messages
from treespec.text.prompts import Prompt
from treespec.text.tags import CHANNEL_TAGS

Messages = list[dict[str, Any]]

_REPLY_ROOM = 512  # the tokens that are kept free for a reply that has no limit of its own
# Trim the history to this share of the limit. Each trim invalidates the KV cache, so trim rarely.
_KEPT_SHARE = 2 / 3

logger = logging.getLogger(__name__)


class _History(NamedTuple):
    """A chat's messages with a new turn, divided into those that fit the context and those that do not."""

    kept: Messages
    dropped: Messages
    dropped_turns: int = 0


class Chat:
    """A conversation, which `Model.chat` makes. Its options apply to every turn, and a turn's own options win."""

    def __init__(self, engine: LLMEngine, options: OptionArguments) -> None:
        engine.loaded.encoder.require_template()
        self._engine = engine
        system = self._resolve_options(options).system
        self._options: dict[str, Any] = {**options, "system": None}
        self.messages: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.dropped_turns = 0  # how many old turns have been dropped to make room
        self._dropped: Messages = []

    def send(self, text: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Add a user's message, or a list of messages such as tools' results, and return the reply."""
        (reply,) = (event.reply for event in self.stream(text, **options) if event.reply)
        return reply

    def stream(self, text: Prompt, **options: Unpack[OptionArguments]) -> Stream:
        """Add a turn and stream its reply. A reply that is cut short stays in the history as far as it came."""
        if options.get("system") is not None:
            raise InvalidRequestError("A chat's system prompt is set when it starts. Pass it to Model.chat.")
        added = [{"role": "user", "content": text}] if isinstance(text, str) else check_messages(text)
        messages = check_messages([*self.messages, *added])
        resolved = self._resolve_options(self._options, options)
        if resolved.continue_final_message and messages[-1]["role"] != "assistant":
            raise InvalidRequestError("A chat continues only an assistant's message. Send one last.")
        request, history = self._prepare(messages, resolved)
        return Stream(self._engine, request, self._make_recorder(history, resolved.continue_final_message))

    def clear(self) -> None:
        """Forget the turns and keep the system prompt."""
        del self.messages[_first_turn(self.messages) :], self._dropped[:]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all turns to a file, the dropped ones too. It replaces an earlier saved chat, but no other file."""
        write_chat(Path(path), self._engine.name, all_messages(self))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the messages, the system prompt included, with those of a saved chat."""
        self.messages[:], self._dropped = read_chat(Path(path)).messages, []

    def _resolve_options(self, *layers: Mapping[str, Any]) -> Options:
        options = self._engine.resolve_options(*layers)
        if options.raw:
            raise InvalidRequestError("A chat needs the chat template. Send a raw prompt with generate or stream.")
        return options

    def _prepare(self, messages: Messages, options: Options) -> tuple[Request, _History]:
        """Prepare the request for these messages, dropping old turns if they leave too little room for a reply."""
        context = self._engine.context
        limit = context - min(options.max_tokens or _REPLY_ROOM, context // 4)
        with suppress(ContextOverflowError):
            if len((request := self._engine.prepare(messages, options)).prompt_ids) <= limit:
                return request, _History(messages, [])
        history = self._truncate_history(messages, options, _KEPT_SHARE * limit)
        return self._engine.prepare(history.kept, options), history

    def _truncate_history(self, messages: Messages, options: Options, max_tokens: float) -> _History:
        """Drop the fewest old turns that bring the prompt within `max_tokens`.

        The system prompt and the newest turn always stay.
        """
        first = _first_turn(messages)
        starts = [first, *(at for at in range(first + 1, len(messages)) if messages[at].get("role") == "user")]

        def fits(start: int) -> bool:
            try:
                return (
                    len(self._engine.loaded.encoder.encode(messages[:first] + messages[start:], options)) <= max_tokens
                )
            except ContextOverflowError:
                return False

        turns = bisect_left(starts[:-1], True, key=fits)
        return _History(messages[:first] + messages[starts[turns] :], messages[first : starts[turns]], turns)

    def _make_recorder(self, history: _History, continues: bool) -> Callable[[Event], None]:
        """Return the callback that writes a turn into the chat as its events are read.

        Nothing changes before the first event, so a turn that fails early leaves the chat as it was.
        """
        before, answer = deepcopy(self.messages), dict[str, Any]()
        begun = history.kept.pop() if continues else {"role": "assistant", "content": ""}
        tags, text, is_thinking = self._engine.loaded.encoder.thinking_tags, begun["content"], False

        def record(event: Event) -> None:
            nonlocal text, is_thinking
            if not answer:
                if self.messages != before:
                    raise InvalidRequestError("The chat changed before this stream was read. Send the turn again.")
                answer.update(begun)
                self._begin_turn(history, answer)
            text += event.text
            is_thinking = (is_thinking or bool(event.thinking)) and not (event.answer or continues)
            if tags in CHANNEL_TAGS:  # these templates take thinking only from its field
                answer["content"] += event.answer
                if event.thinking:
                    answer["reasoning_content"] = answer.get("reasoning_content", "") + event.thinking
                if event.reply and event.reply.thinking and not continues:  # it may prove to be thinking only now
                    answer.update(content=event.reply.answer, reasoning_content=event.reply.thinking)
            # Thinking that the prompt opened has no tag until it ends. As `content`, it would pass for an answer.
            elif is_thinking and not (text.lstrip().startswith(tags[0]) or tags[1] in text):
                answer["reasoning_content"] = text
            else:
                answer["content"] = text
                if "reasoning_content" not in begun:
                    answer.pop("reasoning_content", None)
            if event.reply and event.reply.tool_calls:
                answer.update(_message_with_calls(event.reply), content=begun["content"] + event.reply.answer)

        return record

    def _begin_turn(self, history: _History, answer: dict[str, Any]) -> None:
        self.messages[:] = [*history.kept, answer]
        self._dropped += history.dropped
        self.dropped_turns += history.dropped_turns
        if count := history.dropped_turns:
            turns = "turn was" if count == 1 else f"{count} turns were"
            logger.warning("The context is full, so the oldest %s dropped.", turns)


def all_messages(chat: Chat) -> Messages:
    """Return a chat's messages, with those that were dropped from the context in their place."""
    first = _first_turn(chat.messages)
    return [*chat.messages[:first], *chat._dropped, *chat.messages[first:]]


def _message_with_calls(reply: Reply) -> dict[str, Any]:
    """Return the fields of an assistant's message that calls tools, in the form that chat templates read."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": deepcopy(call.arguments)}}
        for call in reply.tool_calls
    ]
    thinking = {"reasoning_content": reply.thinking} if reply.thinking else {}
    return {"tool_calls": calls, **thinking}


def _first_turn(messages: Messages) -> int:
    """Return the index of the first message after any system prompt."""
    return int(bool(messages) and messages[0].get("role") == "system")
