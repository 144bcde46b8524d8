"""Accumulating what the GPU start-up check needs of the logits, one slice of the vocabulary at a time."""

import numpy as np

from treespec.utils.arrays import Floats, Ints


class LogitSummary:
    """For each row of logits: its top ids and logits, best first, its log-sum-exp, and its logits at chosen ids."""

    def __init__(self, rows: int, top: int, temperature: float, wanted: Ints | None = None) -> None:
        """Start an empty summary. `wanted` [rows, any number] has the ids whose logits go into `wanted_logits`."""
        self.ids: Ints = np.zeros((rows, 0), np.int64)
        self.logits: Floats = np.zeros((rows, 0), np.float32)
        self.logsumexps: Floats = np.full(rows, -np.inf)  # of the logits divided by the temperature
        self._wanted = self.ids if wanted is None else wanted
        self.wanted_logits: Floats = np.full(self._wanted.shape, np.nan, np.float32)
        self._top, self._temperature = top, temperature

    def add(self, tokens: Ints, logits: Floats) -> None:
        """Merge in the logits [rows, count] of these tokens [count]."""
        count, by_token = len(tokens), np.argsort(tokens)
        columns = by_token[np.searchsorted(tokens, self._wanted, sorter=by_token).clip(max=count - 1)]
        rows, ranks = np.nonzero(tokens[columns] == self._wanted)
        self.wanted_logits[rows, ranks] = logits[rows, columns[rows, ranks]]

        peaks = logits.max(axis=1)
        totals = np.exp((logits - peaks[:, None]) / self._temperature).sum(axis=1, dtype=np.float64)
        self.logsumexps = np.logaddexp(self.logsumexps, np.log(totals) + peaks.astype(np.float64) / self._temperature)

        best = np.argpartition(-logits, min(self._top, count) - 1, axis=1)[:, : self._top]
        ids = np.hstack([self.ids, tokens[best]])
        candidates = np.hstack([self.logits, np.take_along_axis(logits, best, axis=1)])
        order = np.argsort(-candidates, axis=1, kind="stable")[:, : self._top]
        self.ids, self.logits = np.take_along_axis(ids, order, axis=1), np.take_along_axis(candidates, order, axis=1)
