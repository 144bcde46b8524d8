"""Averaging a model's next-token distributions by the n-gram before them, which gives the warm table's entries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from treespec.drafters.ngram.warm_table import WIDTH, WarmTable, ngram_keys
from treespec.utils.arrays import Floats, Ints

_KEPT = 20 * WIDTH  # an average tracks this many tokens, so that a rare one can still rise into the top WIDTH


@dataclass
class _Average:
    count: int = 0
    probabilities: dict[int, float] = field(default_factory=dict)  # by token, descending
    # The top WIDTH of them, padded as in the table. They are kept ready, since a table is made after every answer.
    top_tokens: list[int] = field(default_factory=list)
    top_probabilities: list[float] = field(default_factory=list)

    def add(self, tokens: list[int], probabilities: list[float]) -> None:
        self.count += 1
        weight = 1 / self.count
        merged = {token: probability * (1 - weight) for token, probability in self.probabilities.items()}
        for token, probability in zip(tokens, probabilities, strict=True):
            merged[token] = merged.get(token, 0.0) + probability * weight
        ranked = sorted(merged.items(), key=itemgetter(1), reverse=True)[:_KEPT]
        self.probabilities = dict(ranked)
        top = [*ranked[:WIDTH], *[(-1, 0.0)] * (WIDTH - len(ranked))]
        self.top_tokens, self.top_probabilities = [token for token, _ in top], [probability for _, probability in top]


class NgramAverages:
    def __init__(self) -> None:
        self._averages: dict[int, _Average] = {}

    def add_text(self, prompt: Sequence[int], tokens: Sequence[int], ids: Ints, logits: Floats) -> None:
        """Add the distributions from which `tokens` were chosen. `ids` and `logits` hold the top of each."""
        weights = np.exp(logits[:, :WIDTH].astype(np.float64) - logits[:, :1])
        probabilities, text = (weights / weights.sum(axis=1, keepdims=True)).tolist(), list(prompt)
        for token, *distribution in zip(tokens, ids[:, :WIDTH].tolist(), probabilities, strict=True):
            for key in ngram_keys(text):
                self._averages.setdefault(key, _Average()).add(*distribution)
            text.append(token)

    def to_table(self, weights: Floats, accumulators: Floats) -> WarmTable:
        """Return the averages so far as a table, together with this state of the drafter's probability model."""
        averages = self._averages.values()
        return WarmTable(
            np.array(list(self._averages), np.int64),
            np.array([each.count for each in averages], np.int32),
            np.array([each.top_tokens for each in averages], np.int32).reshape(-1, WIDTH),
            np.array([each.top_probabilities for each in averages], np.float64).reshape(-1, WIDTH),
            weights,
            accumulators,
        )
