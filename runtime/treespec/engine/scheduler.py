"""A model's one cache and its drafters, shared by requests that take turns."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from treespec.core.options import Options
from treespec.core.tree import Tree
from treespec.decoding.diffusion.sequence import DiffusionRequest
from treespec.decoding.speculative.budget import JumpForwardBudget
from treespec.decoding.speculative.sequence import Round, decode
from treespec.decoding.speculative.strategies import Strategies
from treespec.drafters.constrained import ConstrainedDrafter
from treespec.engine.loader import LoadedModel
from treespec.errors import TreespecError
from treespec.sampling.sampler import Sampler
from treespec.utils.cpu_info import return_freed_memory

_PATIENCE_S = 0.5  # for which a stream keeps the cache between events. A switch would cost both requests a prefill
_POLL_S = 0.005
_FREE = (0, 0.0)


class Step(NamedTuple):
    """A whole prefill, or one round."""

    tokens: list[int]  # none if it was cancelled before it gave any
    rows: int  # that the round verified
    cached: int  # tokens that the prefill did not have to compute
    seconds: float
    tree: Tree | None = None  # of a round
    path: Sequence[int] = ()


class Session:
    def __init__(self, loaded: LoadedModel) -> None:
        self.lock = threading.RLock()
        self._loaded: LoadedModel | None = loaded
        self._active: Generator[Round, None, None] | None = None  # the decode loop whose text the cache holds
        self._reserved = _FREE  # for which thread, and until when
        self.watcher: Callable[[Step], None] | None = None
        self.reset()

    @property
    def loaded(self) -> LoadedModel:
        if self._loaded is None:
            raise TreespecError("This model is closed. Load it again.")
        return self._loaded

    def reset(self) -> None:
        with self.lock:
            self.loaded.forget()
            self._strategies = Strategies(self.loaded.warm_table, self.loaded.profile, self.loaded.network)
            self._end_loop()

    def close(self) -> None:
        with self.lock:
            if self._loaded:
                self._end_loop()
                self._loaded.close()
                self._loaded = None
                del self._strategies
                return_freed_memory()

    @contextmanager
    def turn(self, cancelled: threading.Event) -> Iterator[bool]:
        """Hold the lock, once no other thread is in the middle of a reply. It gives False if cancelled before that."""
        while not cancelled.is_set():
            if self.lock.acquire(timeout=_POLL_S):
                try:
                    thread, until = self._reserved
                    if thread == threading.get_ident() or time.monotonic() > until:
                        yield True
                        return
                finally:
                    self.lock.release()
                cancelled.wait(_POLL_S)
        yield False

    def steps(
        self, prompt: list[int], max_tokens: int, options: Options, sampler: Sampler, cancelled: threading.Event
    ) -> Generator[Step, None, None]:
        """Decode a step at a time. If another request has used the cache in between, prefill again and go on."""
        text = list(prompt)
        loop: Iterator[Round] | None = None

        def take_step() -> Step:
            nonlocal loop
            if prefills := loop is None or loop is not self._active:
                loop = self._start(text, len(prompt) + max_tokens - len(text), options, sampler)
            assert loop is not None
            step = self._step(loop, prefills, cancelled)
            text.extend(step.tokens)
            return step

        return self._in_turns(take_step, cancelled)

    def diffusion_steps(self, request: DiffusionRequest, cancelled: threading.Event) -> Generator[Step, None, None]:
        """The prefill, and then each pass with whatever it needs cached."""
        passes = request.run()

        def take_step() -> Step:
            started, _ = time.perf_counter(), self.loaded  # which a closed model refuses
            tokens = next(each for each in passes if each is not None or cancelled.is_set())
            return Step(tokens or [], 0, request.cached, time.perf_counter() - started)

        return self._in_turns(take_step, cancelled)

    def _in_turns(self, take_step: Callable[[], Step], cancelled: threading.Event) -> Generator[Step, None, None]:
        reservation = _FREE
        try:
            while True:
                with self.turn(cancelled) as has_turn:
                    step = take_step() if has_turn else Step([], 0, 0, 0.0)
                    if has_turn:
                        reservation = self._reserved = (threading.get_ident(), time.monotonic() + _PATIENCE_S)
                if self.watcher:
                    self.watcher(step)
                yield step
        finally:
            if self._reserved is reservation:
                self._reserved = _FREE

    def _start(self, text: list[int], max_tokens: int, options: Options, sampler: Sampler) -> Iterator[Round]:
        self._end_loop()
        backend, strategy = self.loaded.backend, self._strategies.choose(options.tree, options.budget)
        if sampler.constraint and strategy.nodes:
            drafter = ConstrainedDrafter(strategy.drafter, sampler.constraint, backend.capacity)
            strategy = replace(
                strategy, drafter=drafter, budget=JumpForwardBudget(strategy.budget, sampler.constraint.forced)
            )
        self._active = decode(backend, self.loaded.cache, tuple(text), max_tokens, sampler, strategy)
        return self._active

    def _end_loop(self) -> None:
        """Or a stream that someone keeps would keep its drafter's tables."""
        if self._active:
            self._active.close()
        self._active = None

    def _step(self, loop: Iterator[Round], prefills: bool, cancelled: threading.Event) -> Step:
        started, computed = time.perf_counter(), 0
        for last in loop:  # the lock is held for a whole prefill, or two of them could undo each other forever
            computed += last.rows
            if last.tokens or cancelled.is_set():
                break
        rows, cached = (1, len(self.loaded.cache.tokens) - computed) if prefills else (computed, 0)
        return Step(last.tokens, rows, cached, time.perf_counter() - started, last.tree, last.path)
