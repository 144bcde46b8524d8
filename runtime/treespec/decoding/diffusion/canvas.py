"""A prompt and the room for its reply, which passes fill and edit one span at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from treespec.backends.base import Logits
from treespec.decoding.diffusion.spans import Edges, SpanCache
from treespec.sampling.sampler import Sampler


@dataclass(frozen=True)
class Rule:
    threshold: float  # a mask is filled with a candidate that is likelier than this
    editing_threshold: float  # the same for replacing a token. 0 always does, and 1 never
    editing_passes: float = 16  # once no mask is left. Edits can go round in circles
    passes: float = math.inf  # in all. The last fills every mask


class Canvas:
    def __init__(self, prompt: list[int], reply: list[int], mask: int, sampler: Sampler) -> None:
        self.tokens, self.passes = prompt + reply, 0
        self._frozen, self._mask, self._sampler = len(prompt), mask, sampler

    def settle(self, cache: SpanCache, edges: Edges, rule: Rule) -> Iterator[bool | None]:
        """Work on the last span. Each pass yields whether it was the last, or None if it only filled the cache."""
        free, editing_passes = range(max(edges[-2], self._frozen), edges[-1]), 0
        for passes in count(1):
            yield from (None for _ in cache.prefill(self.tokens, edges[:-1]))
            editing_passes += not self._has_masks(free)
            scores = cache.run(self.tokens, edges, free.start, self._sampler.temperature)
            self.passes += 1
            changed = self._update(scores, free, rule, fills_all=passes >= rule.passes)
            if not changed:  # then the keys and values are those of the final tokens
                cache.keep(edges)
            is_spent = passes >= rule.passes or (editing_passes >= rule.editing_passes and not self._has_masks(free))
            yield is_spent or not changed
            if is_spent or not changed:
                return

    def _has_masks(self, span: range) -> bool:
        return self._mask in self.tokens[span.start : span.stop]

    def _update(self, scores: Logits, span: range, rule: Rule, fills_all: bool) -> bool:
        """Fill and edit from the same logits. Return whether anything changed."""
        fills, edits = {}, {}
        for row, at in enumerate(span):
            token, probability = self._sampler.propose(scores, row, barred=self._mask, unless=self.tokens[at])
            if self.tokens[at] == self._mask:
                fills[at] = (token, probability)
            elif token != self.tokens[at] and probability > rule.editing_threshold:
                edits[at] = token
        surest = max(fills, key=lambda at: fills[at][1], default=None)
        for at, (token, probability) in fills.items():
            if probability > rule.threshold or at == surest or fills_all:
                edits[at] = token
        for at, token in edits.items():
            self.tokens[at] = token
        return bool(edits)
