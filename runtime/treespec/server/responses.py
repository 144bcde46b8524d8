"""Formatting events and replies as OpenAI's API does."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from treespec.core.outputs import Event, Logprob, Reply
from treespec.engine.engine import LLMEngine
from treespec.server.requests import ChatRequest, CommonRequest, CompletionRequest

Json = dict[str, Any]


class Responder:
    """Formats one request's reply, either whole or as the chunks of a stream. Each route has a subclass."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, engine: LLMEngine, request: CommonRequest) -> None:
        self.streams = bool(request.stream)
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": engine.name,
        }
        self._end_ids = engine.end_ids
        self._held: list[Logprob] = []  # log-probabilities whose text has not been sent yet
        self._bytes_ahead = 0  # the bytes of text that have been sent without their log-probabilities

    def whole(self, reply: Reply) -> Json:
        choice = self._whole_choice(reply) | {"index": 0, "finish_reason": _finish_reason(reply)}
        return self._head | {"object": self.whole_kind, "choices": [choice], "usage": _usage(reply)}

    def chunks(self, event: Event) -> Iterator[Json]:
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if self._streams_usage else {})
        for choice in self._chunk_choices(event):
            yield head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | choice]}
        if event.reply and self._streams_usage:
            yield head | {"choices": [], "usage": _usage(event.reply)}

    def _whole_choice(self, reply: Reply) -> Json:
        raise NotImplementedError

    def _chunk_choices(self, event: Event) -> Iterator[Json]:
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


class ChatResponder(Responder):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: LLMEngine, request: ChatRequest) -> None:
        super().__init__(engine, request)
        self._gives_logprobs, self._has_begun = bool(request.logprobs), False
        self._max_calls = 1 if request.parallel_tool_calls is False else None

    def _whole_choice(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.answer, "refusal": None}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message |= {"content": reply.answer or None, "tool_calls": self._calls(reply)}
        return {
            "message": message,
            "logprobs": self._logprobs(self._release_logprobs(reply.text, reply.logprobs, reply)),
        }

    def _chunk_choices(self, event: Event) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        delta = {
            name: text for name, text in (("reasoning_content", event.thinking), ("content", event.answer)) if text
        }
        if (entries := self._release_logprobs(event.text, event.logprobs, event.reply)) or delta:
            yield {"delta": delta, "logprobs": self._logprobs(entries)}
        if event.reply:
            for index, call in enumerate(self._calls(event.reply)):
                yield {"delta": {"tool_calls": [call | {"index": index}]}}
            yield {"delta": {}, "finish_reason": _finish_reason(event.reply)}

    def _calls(self, reply: Reply) -> list[Json]:
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _json(call.arguments)}}
            for call in reply.tool_calls[: self._max_calls]
        ]

    def _logprobs(self, entries: Sequence[Logprob]) -> Json | None:
        def described(entry: Logprob) -> Json:
            return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.utf8)}

        content = [described(each) | {"top_logprobs": list(map(described, each.top))} for each in entries]
        return {"content": content, "refusal": None} if self._gives_logprobs else None


class CompletionResponder(Responder):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, engine: LLMEngine, request: CompletionRequest) -> None:
        super().__init__(engine, request)
        self._gives_logprobs, self._offset = request.logprobs is not None, len(request.prompt)

    def _whole_choice(self, reply: Reply) -> Json:
        return {
            "text": reply.text,
            "logprobs": self._logprobs(self._release_logprobs(reply.text, reply.logprobs, reply)),
        }

    def _chunk_choices(self, event: Event) -> Iterator[Json]:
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
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{each.text: each.logprob for each in (*entry.top[::-1], entry)} for entry in entries],
            "text_offset": offsets,
        }


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.finish_reason != "stop" else "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.token_ids),
        "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
