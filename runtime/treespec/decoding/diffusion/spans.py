"""A backend's cache, for a text that is cut into spans. A row sees its whole span, and all the spans before it.

So a cached token depends on where the spans end, and on the later tokens of its own. Both must match for it to be used.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from treespec.backends.base import Backend, Batch, Logits
from treespec.core.tree import shared_length

Edges = list[int]  # 0, and then where each span ends


class SpanCache:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.cache = backend, backend.new_cache()
        self._edges: Edges = [0]  # of the committed tokens

    def prefill(self, tokens: Sequence[int], edges: Edges) -> Iterator[int]:
        """Commit these spans, keeping those that the cache holds. Yield the rows of each pass."""
        while True:  # from the start each time, since another request may have had a turn
            same_edges = edges[: shared_length(self._edges, edges)]
            self._edges = edges[: bisect_right(same_edges, shared_length(self.cache.tokens, tokens))]
            self.cache.truncate(start := self._edges[-1])
            if self._edges == edges:
                return
            reached = edges[: max(bisect_right(edges, start + self.backend.prefill_chunk), len(self._edges) + 1)]
            self.run(tokens, reached, logits_start=reached[-1] - 1)
            self.keep(reached)
            yield reached[-1] - start

    def run(self, tokens: Sequence[int], edges: Edges, logits_start: int, temperature: float = 1.0) -> Logits:
        """The spans after the committed ones. `logits_start` is a position."""
        start, stop = self._edges[-1], edges[-1]
        positions = np.arange(start, stop)
        spans = np.searchsorted(edges, positions, side="right")
        visible = spans[:, None] >= spans
        return self.backend.forward(
            Batch(np.array(tokens[start:stop]), positions, visible, logits_start - start, temperature), self.cache
        )

    def keep(self, edges: Edges) -> None:
        """Commit the spans that were just run."""
        self.cache.commit(range(edges[-1] - self._edges[-1]))
        self._edges = edges
