"""A small ordinary model as the drafter.

Its KV cache may leave out a stretch of the text, after a pause or when its context is shorter than the target's. That
only makes its predictions worse.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from treespec.backends.base import Backend, Batch, Logits
from treespec.backends.cache_pool import CachePool
from treespec.backends.kv_cache import KVCache
from treespec.core.beam_search import BEAMS, CHILDREN, DEAD, BeamSearchConfig, BeamSearchResult, beam_search
from treespec.core.tree import Tree, shared_length
from treespec.drafters.neural.pending_tree import PendingTree
from treespec.errors import ResourceError, TreespecError
from treespec.utils.arrays import Floats, Ints

_DEPTH = 8  # also the most forward passes for one draft, so that all their tokens fit a GPU's `max_batch_tokens`
_MAX_CATCH_UP = 32  # the tokens that it computes after a pause. It leaves out any before those
_TAIL = 3  # at most this many of the text's last tokens share a forward pass with draft tokens
_MAX_EVALUATED = 16  # the most nodes of a given tree in one forward pass

logger = logging.getLogger(__name__)


class DraftModel:
    depth = _DEPTH

    def __init__(self, backend: Backend, vocab_size: int, target_vocab_size: int) -> None:
        """The two sizes may differ by added tokens, but each id must mean the same to both models."""
        self.backend, self.vocab_size, self.target_vocab_size = backend, vocab_size, target_vocab_size
        self.caches = CachePool(backend.new_cache)
        self.has_failed = False  # so that only the first failure is reported

    def new_drafter(self, target_cache: KVCache) -> "DraftModelDrafter":
        return DraftModelDrafter(self)

    def reset(self) -> None:
        self.caches.clear()


class DraftModelDrafter:
    """Runs a draft model along one sequence."""

    depth, is_conditional = _DEPTH, True

    def __init__(self, model: DraftModel) -> None:
        self._model, self._backend = model, model.backend
        self.cache = KVCache(0)  # `begin` replaces this, unless there is no memory for a cache
        self._num_computed = 0  # the text's tokens that are either in the cache or have been left out
        self._pending: PendingTree | None = None  # of the last draft
        self._drafted_at = 0  # the text's length at that draft
        self.passes = 0

    def begin(self, prompt: Sequence[int]) -> None:
        with self._survive_failure(prompt):
            self.cache = self._model.caches.acquire(prompt)
            self._num_computed = self.cache.truncate(shared_length(self.cache.tokens, prompt[:-1]))

    def close(self) -> None:
        if self.cache.capacity:
            self._model.caches.release(self.cache)

    def prefill(self, text: Sequence[int], length: int) -> None:
        with self._survive_failure(text):
            self._commit_accepted(text)
            self._prefill_to(text, min(length, len(text) - 1))  # the last token waits, since a draft needs its logits

    def catch_up(self, text: Sequence[int]) -> None:
        self._commit_accepted(text)
        self._num_computed = max(self._num_computed, len(text) - _MAX_CATCH_UP)
        self.prefill(text, len(text))

    def predict(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        """Run a beam search, with a forward pass for each depth."""
        with self._survive_failure(text):
            pending = self._begin_draft(text)
            beams, beam_nodes = min(search.beams or CHILDREN, BEAMS), [pending.root]

            def expand(depth: int, parents: Ints, tokens: Ints) -> tuple[Ints, Floats]:
                if depth:
                    steps = zip(parents.tolist(), tokens.tolist(), strict=True)
                    beam_nodes[:] = [pending.tree.add(beam_nodes[parent], token, 0) for parent, token in steps]
                return self._forward(pending)

            depth = min(search.depth, 1 + pending.room // beams)
            return [beam_search(text[-1], replace(search, beams=beams, depth=depth), expand)]
        return []

    def evaluate(self, text: Sequence[int], tree: Tree) -> list[BeamSearchResult]:
        with self._survive_failure(text):
            pending = self._pending if self._pending and self._drafted_at == len(text) else self._begin_draft(text)
            pending.add_missing(tree, min(_MAX_EVALUATED, pending.room))
            if pending.num_computed < len(pending.tree):
                self._forward(pending)
            return [pending.as_beams()]
        return []

    def expected_gain(self, tree: Tree) -> float:
        """Estimate the gain as the chance that acceptance stops at a node that has not been evaluated.

        New children would push the least likely nodes out of the tree, so half the last node's probability is
        subtracted for each.
        """
        if self._pending is None or not self._pending.room or self.passes == self.depth:
            return 0.0
        stops, displaced = list(tree.probabilities), tree.probabilities[-1] / 2
        for parent, probability in zip(tree.parents[1:], tree.probabilities[1:], strict=True):
            stops[parent] -= probability
        nodes = self._pending.locate(tree)
        return sum(max(stop - displaced, 0) for stop, node in zip(stops, nodes, strict=True) if node is None)

    @contextmanager
    def _survive_failure(self, text: Sequence[int]) -> Iterator[None]:
        """Turn a failure of the backend into a notice and an empty cache. The reply does not depend on the drafter."""
        try:
            yield
        except TreespecError as error:
            if not self._model.has_failed:
                logger.warning("The drafter failed, which only costs speed. %s", error)
            self.cache.truncate(0)
            self._num_computed, self._pending, self._model.has_failed = len(text) - 1, None, True

    def _begin_draft(self, text: Sequence[int]) -> PendingTree:
        self.passes, self._drafted_at = 0, len(text)
        self._commit_accepted(text)
        self._prefill_to(text, len(text) - _TAIL)
        self._pending = PendingTree(text[self._num_computed :], self.cache.capacity - len(self.cache.tokens))
        return self._pending

    def _commit_accepted(self, text: Sequence[int]) -> None:
        """Commit the last draft's tokens as far as the text has followed them, so that they are not computed again."""
        path: list[int] = []
        node = 0 if self._pending else None
        while self._pending and node is not None and self._num_computed < len(text) - 1:
            path.append(node)
            self._num_computed += 1
            node = self._pending.tree.child(node, text[self._num_computed])
        self.cache.commit(path)
        self._pending = None

    def _prefill_to(self, text: Sequence[int], length: int) -> None:
        cache = self.cache
        if not cache.capacity:
            raise ResourceError("It has no KV cache.")
        if len(cache.tokens) + len(text) - self._num_computed > cache.capacity:  # so start again from recent text
            cache.truncate(0)
            self._num_computed = max(len(text) - cache.capacity // 2, 0)
        while chunk := text[self._num_computed : min(length, self._num_computed + self._backend.prefill_chunk)]:
            tokens = [min(token, self._model.vocab_size - 1) for token in chunk]
            self._backend.forward(Batch.causal(tokens, len(cache.tokens), len(chunk) - 1), cache)
            cache.commit(range(len(chunk)))
            self._num_computed += len(chunk)

    def _forward(self, pending: PendingTree) -> tuple[Ints, Floats]:
        """Compute the nodes that no forward pass has seen. Return the children of those from the root on."""
        tree, first = pending.tree, pending.num_computed
        tokens = np.minimum(tree.tokens[first:], self._model.vocab_size - 1)
        positions = len(self.cache.tokens) + np.array(tree.depths[first:])
        batch = Batch(tokens, positions, tree.attention_mask()[first:], max(pending.root - first, 0))
        children = self._top_children(self._backend.forward(batch, self.cache))
        self.passes += 1
        pending.record(*children)
        return children

    def _top_children(self, logits: Logits) -> tuple[Ints, Floats]:
        """Return the likeliest ids and their log-probabilities.

        The softmax is over the top logits alone, since one over the whole vocabulary would cost more than the search.
        """
        shifted = logits.values - logits.values[:, :1]
        ids = logits.ids[:, :CHILDREN]
        log_probs = shifted[:, :CHILDREN] - np.log(np.exp(shifted).sum(1, keepdims=True))
        if self._model.vocab_size > self._model.target_vocab_size:
            log_probs = np.where(ids < self._model.target_vocab_size, log_probs, DEAD)
        return ids, log_probs
