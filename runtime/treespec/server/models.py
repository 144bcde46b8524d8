"""The models that a server offers, as its routes see them."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import Manifest
from treespec.engine.engine import LLMEngine
from treespec.utils.progress import LOADING


@dataclass(frozen=True)
class ModelCard:
    """What the routes that list or describe models say about one. Making it does not load the model."""

    name: str
    context: int
    created: int  # in seconds since 1970
    size: int  # of its weights, in bytes
    digest: str  # the SHA-256 of its weights
    family: str  # the `model_type` of its architecture. An older bundle does not say, and then it is empty
    precision: str  # for a checkpoint that was quantized already, its own format, like Q4_K_M
    parameters: int
    chat_template: str | None
    can_think: bool
    system: str | None = None  # the default system prompt
    engine: LLMEngine | None = None  # while it is loaded
    expires_at: float | None = None  # when it will be unloaded if it stays idle, in seconds since 1970

    @classmethod
    def of(cls, name: str, manifest: Manifest, context: int, created: int, can_think: bool) -> "ModelCard":
        """Describe a bundle. Its size and digest include any drafter that shares its weights file."""
        weights = manifest.files.get(WEIGHTS)
        return cls(
            name=name,
            context=context,
            created=created,
            size=weights.size if weights else 0,
            digest=weights.sha256 if weights else "",
            family=manifest.family or "",
            precision=manifest.quantization or manifest.precision,
            parameters=manifest.parameters,
            chat_template=manifest.text.chat_template,
            can_think=can_think,
            system=manifest.text.default_system,
        )


@dataclass(frozen=True)
class Loading:
    """The last report of progress, while the server is not ready."""

    stage: str
    done: int
    total: int


class Models(Protocol):
    """Only the event loop's thread may use it."""

    takes_any_name: bool  # whether there is one model, which answers whatever a request calls it

    @property
    def loading(self) -> Loading | None:
        """What `/health` reports with its 503, or None once the server is ready."""

    @property
    def engines(self) -> list[LLMEngine]:
        """Those of the models that are loaded now."""

    async def cards(self) -> list[ModelCard]:
        """Describe every model that a request may name."""

    async def card(self, name: str) -> ModelCard:
        """Describe the model that a request with this name would get, or raise an `ApiError` of 404."""

    def use(self, name: str | None) -> AbstractAsyncContextManager[LLMEngine]:
        """Give the engine for a request's `model`, waiting for it to load. It stays loaded until the context is left.

        It raises an `ApiError` for an unknown name, and the `TreespecError` of a load that failed.
        """

    async def unload(self, name: str | None) -> bool:
        """Unload a model if it is idle and could be loaded again. Return whether it is now out of memory."""


class LoadedOnly:
    """One model that is loaded already. It answers to any name."""

    loading = None
    takes_any_name = True

    def __init__(self, engine: LLMEngine) -> None:
        card = ModelCard.of(
            engine.name, engine.loaded.bundle.manifest, engine.context, int(time.time()), engine.can_think
        )
        self._engine, self._card = engine, replace(card, engine=engine)
        self.engines = [engine]

    async def cards(self) -> list[ModelCard]:
        return [self._card]

    async def card(self, name: str) -> ModelCard:
        return self._card

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[LLMEngine]:
        yield self._engine

    async def unload(self, name: str | None) -> bool:
        return False


class LoadingOne:
    """One model that another thread is loading. Requests wait for it, and from then on it is a `LoadedOnly`.

    That thread calls `report`, and then `finish` or `fail`.
    """

    takes_any_name = True

    def __init__(self) -> None:
        self.loading: Loading | None = Loading(LOADING, 0, 1)
        self.engines: list[LLMEngine] = []
        self._outcome: Future[LoadedOnly] = Future()
        self._outcome.set_running_or_notify_cancel()  # so that a request which gives up cannot cancel it

    def report(self, stage: str, done: int, total: int) -> None:
        """Note the load's progress. Reports that come after its end are ignored."""
        if not self._outcome.done():
            self.loading = Loading(stage, done, total)

    def finish(self, engine: LLMEngine) -> None:
        self._outcome.set_result(LoadedOnly(engine))
        self.engines, self.loading = [engine], None

    def fail(self, error: Exception) -> None:
        self._outcome.set_exception(error)

    async def cards(self) -> list[ModelCard]:
        return await (await self._wait()).cards()

    async def card(self, name: str) -> ModelCard:
        return await (await self._wait()).card(name)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[LLMEngine]:
        async with (await self._wait()).use(name) as engine:
            yield engine

    async def unload(self, name: str | None) -> bool:
        return False

    async def _wait(self) -> LoadedOnly:
        return self._outcome.result() if self._outcome.done() else await asyncio.wrap_future(self._outcome)
