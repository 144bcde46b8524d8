"""A request's way through the queue and the model. It ends as soon as its client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import closing
from functools import partial
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from treespec import Event, Model
from treespec.server.errors import Refusal, error_body, error_response
from treespec.server.responses import Responder
from treespec.text.prompts import Prompt

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Queue:
    """First come, first served."""

    def __init__(self, max_waiting: int) -> None:
        self._places: set[asyncio.Queue[Event | Exception]] = set()  # with that of the one that is running
        self.turn = asyncio.Lock()
        self._max_waiting = max_waiting

    @property
    def length(self) -> int:
        return len(self._places)

    def refuse_all(self, refusal: Refusal) -> None:
        for events in self._places:
            events.put_nowait(refusal)

    def join(self, events: asyncio.Queue[Event | Exception]) -> None:
        if self.length > self._max_waiting:
            raise Refusal(429, "The queue is full. Try again later, or raise --max-queue.", "queue_full")
        self._places.add(events)

    def leave(self, events: asyncio.Queue[Event | Exception]) -> None:
        self._places.discard(events)


class Job(Response):
    def __init__(
        self, queue: Queue, model: Model, request: tuple[Prompt, dict[str, Any]], responder: Responder
    ) -> None:
        super().__init__()
        self._queue, self._responder = queue, responder
        self._open_stream = partial(model.stream, request[0], **request[1])
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()  # so that a slow reader holds nobody up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def pass_on(message: Message) -> None:
            # A client that has its whole answer may ask again at once, and must find its place free.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._queue.leave(self._events)
            await send(message)

        self._queue.join(self._events)
        writing, *ends = map(
            asyncio.create_task, (self._write(), self._respond(scope, receive, pass_on), _left(receive))
        )
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            return  # the server is stopping
        finally:
            self._queue.leave(self._events)
            for task in (writing, *ends):
                task.cancel()
            await asyncio.wait([writing, *ends])
        if not ends[0].cancelled():
            ends[0].result()

    async def _write(self) -> None:
        try:
            stream = await asyncio.to_thread(self._open_stream)  # a bad request need not wait for its error
            async with self._queue.turn:
                with closing(stream):
                    async for event in stream:
                        self._events.put_nowait(event)
        except Exception as error:
            self._events.put_nowait(error)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        item = await self._events.get()
        while isinstance(item, Event) and not (item.reply or self._responder.streams):
            item = await self._events.get()
        if isinstance(item, Exception):
            await error_response(item)(scope, receive, send)
        elif item.reply and not self._responder.streams:
            await JSONResponse(self._responder.whole(item.reply))(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            async for data in self._data(item):
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _data(self, item: Event | Exception) -> AsyncIterator[str]:
        """In ASCII, since some clients split lines at Unicode's separators too."""
        while isinstance(item, Event):
            for chunk in self._responder.chunks(item):
                yield json.dumps(chunk)
            if item.reply:
                break
            item = await self._events.get()
        else:
            yield json.dumps(error_body(item)[1])


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
