"""The table that export derives from a model's own answers, so that `--tree auto` does not start from nothing."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.drafters.ngram import features
from treespec.drafters.ngram.calibration import Calibration, Evidence
from treespec.drafters.ngram.recycled import ROW_MASKS, WIDTH, RecycledRows, evidence_of


class WarmTable:
    """Averaged rows that never change, and the calibration that went with them."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.arrays = dict(arrays)

    @cached_property
    def _index(self) -> dict[int, int]:
        return {key: index for index, key in enumerate(self.arrays["keys"].tolist())}

    @classmethod
    def of(cls, rows: RecycledRows, calibration: Calibration) -> "WarmTable":
        entries = list(rows.entries())
        tokens, shares = np.full((len(entries), WIDTH), -1, np.int32), np.zeros((len(entries), WIDTH), np.float16)
        for index, (_, _, best) in enumerate(entries):
            tokens[index, : len(best)], shares[index, : len(best)] = zip(*best, strict=True)
        return cls(
            {
                "keys": np.array([key for key, _, _ in entries], np.int64),
                "counts": np.array([count for _, count, _ in entries], np.int32),
                "tokens": tokens,
                "shares": shares,
                "weights": np.array(calibration.weights, np.float32),
                "experience": np.array(calibration.experience, np.float32),
            }
        )

    @classmethod
    def load(cls, path: Path) -> "WarmTable":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(arrays)

    def save(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **self.arrays)

    def calibration(self) -> Calibration:
        """A copy of its own for each caller, to go on learning."""
        return Calibration(self.arrays["weights"].tolist(), self.arrays["experience"].tolist())

    def evidence(self, context: int, order_index: int) -> Evidence | None:
        if (index := self._index.get(context & ROW_MASKS[order_index])) is None:
            return None
        row = zip(self.arrays["tokens"][index].tolist(), self.arrays["shares"][index].tolist(), strict=True)
        first_kind = features.of_rows(features.WARM_ROWS, order_index, int(self.arrays["counts"][index]))
        return evidence_of((entry for entry in row if entry[0] >= 0), first_kind)
