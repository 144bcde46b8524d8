"""Answering one request: submitting it to the engine's scheduler, and sending its events to the client."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from treespec.core.outputs import Event
from treespec.engine.engine import LLMEngine
from treespec.engine.jobs import Job
from treespec.server.errors import ApiError, error_body, error_response
from treespec.server.responses import Responder
from treespec.text.prompts import Prompt

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

# One request's events, or the error that ends them. They are buffered, so that a slow client holds nobody else up.
Inbox = asyncio.Queue[Event | BaseException]


class OpenRequests:
    """Counts the requests that are running or waiting, and refuses any beyond the limit. The scheduler orders them."""

    def __init__(self, max_waiting: int) -> None:
        self._inboxes: set[Inbox] = set()
        self._max_waiting = max_waiting

    @property
    def count(self) -> int:
        return len(self._inboxes)

    def add(self, inbox: Inbox) -> None:
        if self.count > self._max_waiting:
            raise ApiError(429, "The queue is full. Try again later, or raise --max-queue.", "queue_full")
        self._inboxes.add(inbox)

    def discard(self, inbox: Inbox) -> None:
        self._inboxes.discard(inbox)

    def fail_all(self, error: ApiError) -> None:
        for inbox in self._inboxes:
            inbox.put_nowait(error)


class GenerationResponse(Response):
    """A response that runs the model while it is being sent. If its client disconnects, the request is cancelled."""

    def __init__(
        self,
        engine: LLMEngine,
        open_requests: OpenRequests,
        prompt: Prompt,
        options: dict[str, Any],
        responder: Responder,
    ) -> None:
        super().__init__()
        self._engine, self._open_requests, self._responder = engine, open_requests, responder
        self._prompt, self._options = prompt, options
        self._inbox: Inbox = asyncio.Queue()
        self._job: Job | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_free_place(message: Message) -> None:
            # A client that has its whole answer may ask again at once, and must then find its place free.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._open_requests.discard(self._inbox)
            await send(message)

        self._open_requests.add(self._inbox)
        work = self._submit(), self._respond(scope, receive, send_and_free_place), _wait_for_disconnect(receive)
        _, responding, disconnected = tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.wait([responding, disconnected], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            return  # the server is stopping
        finally:
            self._open_requests.discard(self._inbox)
            if self._job:
                self._engine.scheduler.cancel(self._job)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not responding.cancelled():
            responding.result()

    async def _submit(self) -> None:
        """Prepare the request on another thread, since a long prompt or a schema takes time, and then submit it."""
        engine, inbox, loop = self._engine, self._inbox, asyncio.get_running_loop()

        def deliver(outcome: Event | BaseException) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, outcome)

        try:
            request = await asyncio.to_thread(
                lambda: engine.prepare(self._prompt, engine.resolve_options(self._options))
            )
            self._job = Job(request, deliver, engine.progress, streams=self._responder.streams)
            engine.scheduler.submit(self._job)
        except Exception as error:
            inbox.put_nowait(error)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await self._inbox.get()  # the status waits for this, so that a failed prefill still gets its own
        if isinstance(first, BaseException):
            await error_response(first)(scope, receive, send)
        elif first.reply and not self._responder.streams:
            await JSONResponse(self._responder.whole(first.reply))(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            async for data in self._iter_chunks(first):
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _iter_chunks(self, item: Event | BaseException) -> AsyncIterator[str]:
        """Yield each chunk as JSON. It is all ASCII, since some clients also split lines at Unicode's separators."""
        while isinstance(item, Event):
            for chunk in self._responder.chunks(item):
                yield json.dumps(chunk)
            if item.reply:
                return
            item = await self._inbox.get()
        yield json.dumps(error_body(item)[1])


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
