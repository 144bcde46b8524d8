"""An MTP head, EAGLE-3 or Gemma 4's assistant as the drafter. Each takes a forward pass for each depth."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

import numpy as np

from treespec.backends.base import MtpBackend
from treespec.backends.cache_pool import CachePool
from treespec.backends.kv_cache import KVCache
from treespec.core.tree import Tree
from treespec.drafters.base import DraftPrompt
from treespec.drafters.neural.draft_model import MAX_PASSES, DraftModelDrafter, SameTokens
from treespec.drafters.neural.pending_tree import PendingTree
from treespec.drafters.neural.runner import MAX_PENDING, AutoregressiveModel
from treespec.errors import BackendError


class MtpDraftModel(AutoregressiveModel):
    """A bundle's `MtpHead`. It runs on its model's backend, and any keys and values are in that model's caches."""

    pools: Sequence[CachePool[KVCache]] = ()

    def __init__(self, backend: MtpBackend, vocab_size: int, token_count: int) -> None:
        """A drafter's own output head may score the ids from `token_count` on, which are padding."""
        self.backend, self._sizes = backend, (vocab_size, token_count)

    def new_drafter(self, target_cache: KVCache, prompt: DraftPrompt | None = None) -> "_MtpDrafter":
        return _MtpDrafter(_MtpRunner(self, target_cache), SameTokens(*self._sizes))


class _MtpDrafter(DraftModelDrafter):
    """A node reads its parent's output, so one pass gets only one token deeper, even along a known path."""

    needs_computed_parents = True

    def expected_gain(self, tree: Tree) -> float:
        """Estimate the gain for each pass, over the best number of further passes.

        Where the n-gram drafter is sure of the next few tokens, only a later pass gains anything.
        """
        gains = [0.0] * (MAX_PASSES - self.passes)  # of the next pass, the one after it, and so on
        for distance, gain in self._unevaluated(tree):
            if distance <= len(gains):
                gains[distance - 1] += gain
        return max((total / passes for passes, total in enumerate(accumulate(gains), 1)), default=0.0)


class _MtpRunner:
    """It has nothing to prefill, since the target's forward passes write its keys and values too."""

    def __init__(self, model: MtpDraftModel, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self.pending: PendingTree | None = None
        self.passes = 0

    def begin(self, prompt: Sequence[int]) -> None:
        pass

    def prefill(self, text: Sequence[int], length: int, limit: int | None = None) -> None:
        pass

    def catch_up(self, text: Sequence[int]) -> None:
        pass

    def begin_draft(self, text: Sequence[int]) -> PendingTree:
        assert len(self._cache.tokens) == len(text) - 1
        room = min(self._cache.capacity - len(self._cache.tokens), MAX_PENDING)
        self.pending, self.passes = PendingTree(text[-1:], 1, room), 0
        return self.pending

    def forward(self, pending: PendingTree, reduced_head: bool) -> None:
        """Compute the new nodes, with the reduced head under every rule: the whole one outweighs the layer by far."""
        if pending.num_waiting:
            logits = self._model.backend.forward_mtp(pending.next_batch(len(self._cache.tokens), True), self._cache)
            if not np.isfinite(logits.values).all():
                raise BackendError("It produced logits that are not finite.")
            pending.record(logits)
            self.passes += 1

    def survive_failure(self, text: Sequence[int]) -> AbstractContextManager[None]:
        def recover(error: Exception) -> None:
            self.pending = None
            if len(self._cache.tokens) < len(text) - 1:  # the target's cache is lost, so the reply would go on wrongly
                raise error

        return self._model.survive_failure(recover)

    def close(self) -> None:
        pass
