"""A KV cache for a text that is cut into spans. A token attends to its whole span, and to all the spans before it.

So a token's keys and values depend on where the spans end, and on the later tokens of its own span. A cached span can
be reused only if both are the same.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Self

import numpy as np

from treespec.backends.base import Backend, Batch
from treespec.backends.checkpoints import Checkpoints
from treespec.core.tree import shared_length
from treespec.decoding.base import ForwardPass

Edges = list[int]  # 0, followed by the position at which each span ends


class SpanCache:
    uses_checkpoints = False  # no diffusion model has a recurrent state or a ring

    def __init__(self, backend: Backend) -> None:
        self._backend, self._cache = backend, backend.new_cache()
        self._edges: Edges = [0]  # of the committed spans
        self.checkpoints = Checkpoints()

    @property
    def tokens(self) -> list[int]:
        return self._cache.tokens

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def bytes_for(self, length: int) -> int:
        return self._cache.bytes_for(length)

    def checkpoint_bytes(self, length: int) -> int:
        return 0

    def restorable(self, length: int) -> int:
        return self._cache.restorable(length)

    def reserve(self, count: int) -> None:
        self._cache.reserve(count)

    def copy_prefix(self, source: Self, length: int) -> None:
        self._edges = source._edges[: bisect_right(source._edges, length)]
        self._cache.copy_prefix(source._cache, self._edges[-1])

    def keep_matching(self, tokens: Sequence[int], edges: Edges) -> int:
        """Drop all spans from the first that differs from these. Return the number of tokens that remain."""
        same_edges = edges[: shared_length(self._edges, edges)]
        self._edges = edges[: bisect_right(same_edges, shared_length(self.tokens, tokens))]
        while (length := self._cache.truncate(self._edges[-1])) < self._edges[-1]:  # the cache restored fewer
            self._edges = edges[: bisect_right(edges, length)]
        return length

    def next_chunk(self, edges: Edges) -> Edges:
        """Return `edges` as far as one prefill chunk reaches after the committed spans. That is at least one span."""
        return edges[: max(bisect_right(edges, self._edges[-1] + self._backend.prefill_chunk), len(self._edges) + 1)]

    def forward_pass(
        self, tokens: Sequence[int], edges: Edges, logits_from: int, temperature: float = 1
    ) -> ForwardPass:
        """Make the pass over the spans after the committed ones, with logits from the position `logits_from` on."""
        start, stop = self._edges[-1], edges[-1]
        positions = np.arange(start, stop)
        spans = np.searchsorted(edges, positions, side="right")
        batch = Batch(
            np.array(tokens[start:stop]), positions, spans[:, None] >= spans, logits_from - start, temperature
        )
        return ForwardPass(self._backend, batch, self._cache)

    def commit(self, edges: Edges) -> None:
        """Commit the spans of the last forward pass."""
        self._cache.commit(range(edges[-1] - self._edges[-1]))
        self._edges = edges
