"""Formatting events and replies as OpenAI's API does."""

import json
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from treespec.core.outputs import Event, Logprob, Reply, ToolCall
from treespec.server.requests import ChatRequest, CommonRequest, CompletionRequest
from treespec.text.prompts import Prompt

Json = dict[str, Any]


class Responder:
    """Formats the response to one request, either whole or as the chunks of a stream. Each prompt has a choice."""

    def __init__(self, model: str, asked: CommonRequest, prompts: list[Prompt], end_ids: Collection[int]) -> None:
        self.streams = bool(asked.stream)
        self._streams_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._choices: list[_Choice]
        if isinstance(asked, ChatRequest):
            self._choices = [_ChatChoice(asked, end_ids)]
        else:
            assert isinstance(asked, CompletionRequest)
            self._choices = [_CompletionChoice(asked, end_ids, prompt) for prompt in prompts]
        self._kind = type(self._choices[0])
        self._head = {
            "id": f"{self._kind.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._streamed: list[Reply] = []

    @property
    def has_ended(self) -> bool:
        """Whether the chunks of all choices have been given."""
        return len(self._streamed) == len(self._choices)

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            choice.whole(reply) | {"index": index, "finish_reason": _finish_reason(reply)}
            for index, (choice, reply) in enumerate(zip(self._choices, replies, strict=True))
        ]
        return self._head | {"object": self._kind.whole_object, "choices": choices, "usage": _usage(replies)}

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        head = self._head | {"object": self._kind.chunk_object} | ({"usage": None} if self._streams_usage else {})
        for choice in self._choices[index].chunks(event):
            yield head | {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | choice]}
        if event.reply:
            self._streamed.append(event.reply)
        if self.has_ended and self._streams_usage:
            yield head | {"choices": [], "usage": _usage(self._streamed)}


class _Choice:
    """Formats one reply. Each route has a subclass."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, end_ids: Collection[int]) -> None:
        self._end_ids = end_ids
        self._held: list[Logprob] = []  # log-probabilities whose text has not been sent yet
        self._bytes_ahead = 0  # the bytes of text that have been sent without their log-probabilities

    def whole(self, reply: Reply) -> Json:
        raise NotImplementedError

    def chunks(self, event: Event) -> Iterator[Json]:
        raise NotImplementedError

    def _release_logprobs(self, text: str, entries: Sequence[Logprob], reply: Reply | None) -> list[Logprob]:
        """Return the log-probabilities to send with this text.

        Each is held until its token's text is sent, so those of an end token or a stop string are never sent.
        """
        self._held += [entry for entry in entries if entry.token_id not in self._end_ids]
        self._bytes_ahead += len(text.encode())
        is_whole = reply and (reply.finish_reason != "stop" or reply.token_ids[-1] in self._end_ids)
        written = []
        while self._held and (is_whole or self._bytes_ahead > 0):
            written.append(self._held.pop(0))
            self._bytes_ahead -= len(written[-1].utf8)
        return written


class _ChatChoice(_Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, asked: ChatRequest, end_ids: Collection[int]) -> None:
        super().__init__(end_ids)
        self._gives_logprobs, self._has_begun = bool(asked.logprobs), False
        self._gives_thinking = asked.include_reasoning is not False
        self._max_calls, self._custom_tools = 1 if asked.parallel_tool_calls is False else None, asked.custom_tools

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.answer, "refusal": None}
        if reply.thinking and self._gives_thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message |= {"content": reply.answer or None, "tool_calls": self._calls(reply)}
        return {
            "message": message,
            "logprobs": self._logprobs(self._release_logprobs(reply.text, reply.logprobs, reply)),
        }

    def chunks(self, event: Event) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        texts = {"reasoning_content": event.thinking * self._gives_thinking, "content": event.answer}
        delta = {name: text for name, text in texts.items() if text}
        if (entries := self._release_logprobs(event.text, event.logprobs, event.reply)) or delta:
            yield {"delta": delta, "logprobs": self._logprobs(entries)}
        if event.reply:
            for index, call in enumerate(self._calls(event.reply)):
                yield {"delta": {"tool_calls": [call | {"index": index}]}}
            yield {"delta": {}, "finish_reason": _finish_reason(event.reply)}

    def _calls(self, reply: Reply) -> list[Json]:
        return [{"id": call.id} | self._describe(call) for call in reply.tool_calls[: self._max_calls]]

    def _describe(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            return {"type": "custom", "custom": {"name": call.name, "input": str(call.arguments.get("input", ""))}}
        return {"type": "function", "function": {"name": call.name, "arguments": _json(call.arguments)}}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json | None:
        def described(entry: Logprob) -> Json:
            return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.utf8)}

        content = [described(each) | {"top_logprobs": list(map(described, each.top))} for each in entries]
        return {"content": content, "refusal": None} if self._gives_logprobs else None


class _CompletionChoice(_Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, asked: CompletionRequest, end_ids: Collection[int], prompt: Prompt) -> None:
        super().__init__(end_ids)
        self._gives_logprobs, self._offset = asked.logprobs is not None, len(prompt) if isinstance(prompt, str) else 0

    def whole(self, reply: Reply) -> Json:
        return {
            "text": reply.text,
            "logprobs": self._logprobs(self._release_logprobs(reply.text, reply.logprobs, reply)),
        }

    def chunks(self, event: Event) -> Iterator[Json]:
        if (entries := self._release_logprobs(event.text, event.logprobs, event.reply)) or event.text or event.reply:
            reason = _finish_reason(event.reply) if event.reply else None
            yield {"text": event.text, "logprobs": self._logprobs(entries), "finish_reason": reason}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json | None:
        if not self._gives_logprobs:
            return None
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.utf8)  # counts the first bytes of characters
        return {
            "tokens": list(map(_token_name, entries)),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {_token_name(each): each.logprob for each in (*entry.top[::-1], entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.finish_reason != "stop" else "tool_calls" if reply.tool_calls else "stop"


def _token_name(entry: Logprob) -> str:
    """Return a token's text. A part of a character is named by its bytes, as OpenAI does, so that no two are alike."""
    try:
        return entry.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.utf8)


def _usage(replies: Sequence[Reply]) -> Json:
    prompt, completion = sum(each.prompt_tokens for each in replies), sum(len(each.token_ids) for each in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in replies)},
        "completion_tokens_details": {"reasoning_tokens": sum(each.thinking_tokens for each in replies)},
    }
