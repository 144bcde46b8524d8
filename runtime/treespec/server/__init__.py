"""The OpenAI-compatible server. It holds one model, and no request can change that."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware

from treespec import Model, TreespecError
from treespec.server.errors import HANDLED, Refusal, error_response
from treespec.server.guard import Access, HeaderGuard, KeyGuard
from treespec.server.jobs import Job, Queue
from treespec.server.requests import ChatRequest, CompletionRequest, read_request
from treespec.server.responses import ChatResponder, CompletionResponder


def create_app(model: Model, defaults: Mapping[str, Any], access: Access, max_queue: int, max_body: int) -> FastAPI:
    """`defaults` are options of `Model.stream`."""
    app, queue = FastAPI(openapi_url=None), Queue(max_queue)
    app.state.queue = queue
    entry = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "treespec"}
    entry["context_length"] = model.context

    @app.get("/health")
    async def health() -> dict[str, object]:
        return {"status": "ok", "requests": queue.length}

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        return {"object": "list", "data": [entry]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> object:
        if name != model.name:
            raise Refusal(404, f"This server has the model {model.name!r} alone.", "model_not_found")
        return entry

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Job:
        asked = await read_request(ChatRequest, request, max_body)
        return Job(queue, model, asked.prompt_and_options(defaults), ChatResponder(model, asked))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Job:
        asked = await read_request(CompletionRequest, request, max_body)
        return Job(queue, model, asked.prompt_and_options(defaults), CompletionResponder(model, asked))

    for kind in HANDLED:
        app.add_exception_handler(kind, lambda request, error: error_response(error))
    app.add_middleware(KeyGuard, access=access)
    # A browser's preflight carries no key, so it is answered outside that guard.
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(HeaderGuard, access=access)
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = os.strerror(code) if (code := getattr(error, "errno", None) or 0) > 0 else error
        raise TreespecError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_app(app: FastAPI, listener: socket.socket) -> None:
    """Until Ctrl-C or a request to terminate."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.queue.refuse_all(Refusal(503, "The server is stopping. Try again later.", "stopping"))
            await super().shutdown(sockets)

    config = uvicorn.Config(app, log_level="error", proxy_headers=False, ws="none", timeout_graceful_shutdown=2)
    Server(config).run([listener])
