"""Running a draft model along one text, all in the draft model's own tokens.

Its KV cache may leave out a stretch of the text, after a pause or when its context is shorter than the target's. That
only makes its predictions worse.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from treespec.backends.base import Backend, Batch
from treespec.backends.cache_pool import CachePool
from treespec.backends.checkpoint_plan import CheckpointPlan
from treespec.backends.kv_cache import KVCache
from treespec.core.beam_search import BEAMS
from treespec.core.boundaries import NO_BOUNDARIES
from treespec.core.tree import shared_length
from treespec.drafters.neural.pending_tree import PendingTree
from treespec.errors import ResourceError, TreespecError

DEPTH = 8  # the most tokens in a row that a beam search predicts
MAX_PENDING = DEPTH * BEAMS  # for one draft. They fit a GPU's `max_batch_tokens`
_MAX_CATCH_UP = 32  # the tokens that it computes after a pause. It leaves out any before those
_MAX_RESTART = 256  # the tokens that it computes again when its cache fills in the middle of a reply
_TAIL = 8  # at most this many of the text's last tokens share a forward pass with draft tokens

logger = logging.getLogger(__name__)


class AutoregressiveModel:
    """What the weights of a draft model and of an MTP head have in common."""

    depth = DEPTH
    has_failed = False

    @contextmanager
    def survive_failure(self, recover: Callable[[Exception], None]) -> Iterator[None]:
        """Hand a failure of the backend to `recover`, and give a notice for the first one alone."""
        try:
            yield
        except (TreespecError, MemoryError) as error:
            recover(error)
            if not self.has_failed:
                logger.warning("The drafter failed, which only costs speed. %s", str(error) or "Memory is short.")
            self.has_failed = True


class LoadedDraftModel(AutoregressiveModel):
    """A draft model's backend and KV caches, which all of a model's sequences share."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.caches = backend, CachePool(backend.new_cache)
        self.pools: Sequence[CachePool[KVCache]] = [self.caches]


class DraftRunner:
    """The text grows from one call to the next. Of the tokens that it had, only the last `scored - 1` may change."""

    def __init__(self, model: LoadedDraftModel, scored: int) -> None:
        """A draft needs the predictions after each of the text's last `scored` tokens."""
        self._model, self._backend, self._scored = model, model.backend, scored
        self.cache = KVCache(0)  # `begin` replaces this, unless there is no memory for a cache
        self._num_computed = 0  # the text's tokens that are either in the cache or have been left out
        self._checkpoints: CheckpointPlan | None = None  # for the prompt, until some of it is left out
        self.pending: PendingTree | None = None  # of the last draft
        self.passes = 0  # for the last draft

    def begin(self, prompt: Sequence[int]) -> None:
        with self.survive_failure(prompt):
            branch = self._model.caches.find_branch(prompt)
            self.cache = cache = self._model.caches.acquire(prompt, recomputed=self._scored)
            self._num_computed = cache.truncate(shared_length(cache.tokens, prompt[: -self._scored]))
            self._checkpoints = CheckpointPlan(cache, len(prompt), NO_BOUNDARIES, branch, self._backend.prefill_chunk)

    def close(self) -> None:
        if self.cache.capacity:
            self._model.caches.release(self.cache)

    def prefill(self, text: Sequence[int], length: int, limit: int | None = None) -> None:
        """Compute the first `length` tokens, apart from the scored ones. Leave out those before the last `limit`."""
        with self.survive_failure(text):
            self._commit_accepted(text)
            self._num_computed = max(self._num_computed, 0 if limit is None else len(text) - limit)
            self._prefill_to(text, min(length, len(text) - self._scored), limit or len(text))

    def catch_up(self, text: Sequence[int]) -> None:
        self.prefill(text, len(text), _MAX_CATCH_UP)

    def begin_draft(self, text: Sequence[int]) -> PendingTree:
        self.passes = 0
        self._commit_accepted(text)
        self._prefill_to(text, len(text) - _TAIL, _MAX_RESTART)
        capacity = min(self.cache.capacity - len(self.cache.tokens), MAX_PENDING)
        self.pending = PendingTree(text[self._num_computed :], self._scored, capacity)
        return self.pending

    def forward(self, pending: PendingTree, reduced_head: bool) -> None:
        """Compute any nodes that no forward pass has seen, and store their predictions."""
        if pending.num_waiting:
            logits = self._backend.forward(pending.next_batch(len(self.cache.tokens), reduced_head), self.cache)
            pending.record(logits)
            self.passes += 1

    def survive_failure(self, text: Sequence[int]) -> AbstractContextManager[None]:
        """Turn a failure of the backend into a notice and an empty cache. The reply does not depend on the drafter."""

        def recover(error: Exception) -> None:
            self.cache.truncate(0)
            self._num_computed, self.pending = max(len(text) - self._scored, 0), None

        return self._model.survive_failure(recover)

    def _commit_accepted(self, text: Sequence[int]) -> None:
        """Commit the last draft's tokens as far as the text has followed them, so that they are not computed again."""
        path: list[int] = []
        pending, node = self.pending, 0
        while pending and node < pending.num_computed and self._num_computed < len(text) - self._scored:
            if pending.tree.tokens[node] != text[self._num_computed]:
                break
            path.append(node)
            self._num_computed += 1
            node = pending.nodes.get((node, text[self._num_computed]), pending.num_computed)
        self.cache.commit(path)
        self.pending = None

    def _prefill_to(self, text: Sequence[int], length: int, restart: int) -> None:
        """Compute the first `length` tokens. If the cache has no room, start again from the last `restart` or fewer."""
        cache = self.cache
        if not cache.capacity:
            raise ResourceError("It has no KV cache.")
        if len(cache.tokens) + len(text) - self._num_computed > cache.capacity:
            cache.truncate(0)
            self._num_computed = max(len(text) - min(restart, cache.capacity // 2), 0)
        if len(cache.tokens) != self._num_computed:
            self._checkpoints = None
        while (size := min(length - self._num_computed, self._backend.prefill_chunk)) > 0:
            size = self._checkpoints.limit_chunk(size) if self._checkpoints else size
            chunk = text[self._num_computed : self._num_computed + size]
            self._backend.forward(Batch.causal(chunk, len(cache.tokens), size - 1), cache)
            cache.commit(range(size))
            self._num_computed += size
            if self._checkpoints:
                self._checkpoints.save_if_due()
