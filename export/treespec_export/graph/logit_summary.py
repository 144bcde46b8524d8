"""What the check needs of some rows' logits, gathered a slice of the vocabulary at a time."""

import numpy as np

from treespec.utils.arrays import Floats, Ints


class LogitSummary:
    """Each row's best ids and logits, best first, its log-sum-exp, and its logits at the `wanted` ids."""

    def __init__(self, rows: int, top: int, temperature: float, wanted: Ints | None = None) -> None:
        """`wanted` is [rows, any number]."""
        self.ids: Ints = np.zeros((rows, 0), np.int64)
        self.logits: Floats = np.zeros((rows, 0), np.float32)
        self.logsumexps: Floats = np.full(rows, -np.inf)  # of the logits divided by the temperature
        self._wanted = self.ids if wanted is None else wanted
        self.wanted_logits: Floats = np.full(self._wanted.shape, np.nan, np.float32)
        self._top, self._temperature = top, temperature

    def add(self, first_id: int, logits: Floats) -> None:
        """Take in the logits [rows, count] of consecutive ids."""
        count = logits.shape[1]
        rows, ranks = np.nonzero((self._wanted >= first_id) & (self._wanted < first_id + count))
        self.wanted_logits[rows, ranks] = logits[rows, self._wanted[rows, ranks] - first_id]

        peaks = logits.max(axis=1)
        totals = np.exp((logits - peaks[:, None]) / self._temperature).sum(axis=1, dtype=np.float64)
        self.logsumexps = np.logaddexp(self.logsumexps, np.log(totals) + peaks.astype(np.float64) / self._temperature)

        best = np.argpartition(-logits, min(self._top, count) - 1, axis=1)[:, : self._top]
        ids = np.hstack([self.ids, first_id + best])
        contenders = np.hstack([self.logits, np.take_along_axis(logits, best, axis=1)])
        order = np.argsort(-contenders, axis=1, kind="stable")[:, : self._top]
        self.ids, self.logits = np.take_along_axis(ids, order, axis=1), np.take_along_axis(contenders, order, axis=1)
