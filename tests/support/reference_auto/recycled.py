"""Candidates from recycled logits: what the model expected after the same last tokens, wherever it computed them."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

import numpy as np

from reference_auto import features
from reference_auto.calibration import Evidence
from reference_auto.contexts import suffix_mask
from treespec.utils.arrays import Floats, Ints

WIDTH = 10  # tokens kept of each row, and of each average
ROW_MASKS = [suffix_mask(order) for order in features.ROW_ORDERS]

Row = tuple[list[int], list[float]]  # tokens and their shares, best first


def rows_of(ids: Ints, logits: Floats) -> list[Row]:
    weights = np.exp(logits[:, :WIDTH].astype(np.float64) - logits[:, :1])
    shares = weights / weights.sum(axis=1, keepdims=True)
    return list(zip(ids[:, :WIDTH].tolist(), shares.tolist(), strict=True))


def evidence_of(row: Iterable[tuple[int, float]], first_feature: int) -> Evidence:
    return [(token, first_feature + bisect(features.SHARE_EDGES, share)) for token, share in row]


class _Average:
    def __init__(self) -> None:
        self.count = 0
        self.shares: dict[int, float] = {}  # falling

    def add(self, row: Row, memory: float) -> None:
        self.count += 1
        weight = 1 / min(self.count, memory)
        shares = {token: share * (1 - weight) for token, share in self.shares.items()}
        for token, share in zip(*row, strict=True):
            shares[token] = shares.get(token, 0.0) + share * weight
        self.shares = dict(sorted(shares.items(), key=itemgetter(1), reverse=True)[: int(min(memory, 20) * WIDTH)])

    def best(self) -> list[tuple[int, float]]:
        return list(islice(self.shares.items(), WIDTH))


class RecycledLogits:
    """Running averages of rows, keyed by the last three, two, one and no tokens."""

    def __init__(self, first_feature: int, memory: float, capacity: float) -> None:
        """An average follows about `memory` rows. Past `capacity` keys, the older half is forgotten."""
        self._first_feature = first_feature
        self._memory = memory
        self._capacity = capacity
        self._averages: dict[int, _Average] = {}

    def add(self, context: int, row: Row) -> None:
        averages = self._averages
        for mask in ROW_MASKS:
            averages.setdefault(context & mask, _Average()).add(row, self._memory)
        if len(averages) > self._capacity:
            self._averages = dict(islice(averages.items(), len(averages) // 2, None))

    def evidence(self, context: int, order_index: int) -> Evidence | None:
        if not (average := self._averages.get(context & ROW_MASKS[order_index])):
            return None
        return evidence_of(average.best(), features.of_average(self._first_feature, order_index, average.count))

    def entries(self) -> Iterator[tuple[int, int, list[tuple[int, float]]]]:
        """Each key, its number of rows, and its best tokens with their shares."""
        for key, average in self._averages.items():
            yield key, average.count, average.best()
