"""A reply as it is written."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Self

from treespec.core.outputs import Event, Logprob, Reply
from treespec.engine.scheduler import Step
from treespec.text.detokenizer import OutputProcessor
from treespec.text.output_parser import ReasoningAndToolParser


class Stream:
    """Events, one for each round, for `for` or `async for`. It may be left at any point, and the model stays usable."""

    def __init__(self, events: Generator[Event, None, None], cancel: Callable[[], None]) -> None:
        self._events = events
        self._cancel = cancel
        self._reading = threading.RLock()
        self._worker: ThreadPoolExecutor | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        with self._reading:
            return next(self._events)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        import asyncio

        # A thread of its own, since the model tells callers apart by their threads. It ends with the stream.
        self._worker = self._worker or ThreadPoolExecutor(1, "treespec")
        step = asyncio.wrap_future(self._worker.submit(next, self, None))
        try:
            event = await asyncio.shield(step)
        except asyncio.CancelledError:
            self.cancel()
            await asyncio.gather(step, return_exceptions=True)  # so that nothing changes behind the caller's back
            self.close()
            raise
        if event is None:
            self._worker.shutdown(wait=False)
            self._worker = None
            raise StopAsyncIteration
        return event

    def cancel(self) -> None:
        """From any thread: end the reply after the current pass. Its last event says "cancelled"."""
        self._cancel()

    def close(self) -> None:
        """From any thread: give no further events."""
        self._cancel()
        with self._reading:
            self._events.close()


def final_reply(stream: Stream) -> Reply:
    """Run a stream to its end."""
    (reply,) = (event.reply for event in stream if event.reply)
    return reply


def iter_events(
    steps: Generator[Step, None, None],
    writer: OutputProcessor,
    parts: ReasoningAndToolParser,
    logprobs: Sequence[Logprob],
    cancelled: threading.Event,
    prompt_tokens: int,
    backend: str,
) -> Generator[Event, None, None]:
    """`logprobs` grows with the steps."""

    def newest_logprobs() -> list[Logprob]:
        return list(logprobs[len(writer.token_ids) - len(token_ids) : len(writer.token_ids)])

    accepted, tree_sizes, decode_s = [], [], 0.0
    with closing(steps):
        prefill = next(steps)
        text, token_ids = writer.write(prefill.tokens)
        while writer.finish_reason is None:
            yield Event(text, token_ids, None, *parts.add(text), newest_logprobs())
            if cancelled.is_set():
                text, token_ids = writer.cancel(), []
                continue
            step = next(steps)
            started = time.perf_counter()
            text, token_ids = writer.write(step.tokens)
            if token_ids:
                accepted.append(len(token_ids))
                tree_sizes.append(step.rows)
            decode_s += step.seconds + time.perf_counter() - started
    thinking, answer = parts.add(text, is_last=True)
    reply = Reply(
        text=writer.text,
        token_ids=writer.token_ids,
        finish_reason=writer.finish_reason,
        prompt_tokens=prompt_tokens,
        cached_tokens=prefill.cached,
        accepted=accepted,
        tree_sizes=tree_sizes,
        prefill_s=prefill.seconds,
        decode_s=decode_s,
        backend=backend,
        thinking=parts.thinking,
        answer=parts.answer,
        tool_calls=parts.calls,
        logprobs=list(logprobs[: len(writer.token_ids)]),
    )
    yield Event(text, token_ids, reply, thinking, answer, newest_logprobs())
