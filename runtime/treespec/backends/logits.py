"""`Logits` whose full rows are in host memory."""

from dataclasses import dataclass

import numpy as np

from treespec.backends.base import TOP_LOGITS
from treespec.utils.arrays import Floats, Ints


@dataclass(frozen=True, slots=True)
class HostLogits:
    ids: Ints
    values: Floats
    all_logits: Floats  # [rows, vocabulary]
    temperature: float

    @classmethod
    def of_row(cls, logits: Floats, temperature: float) -> "HostLogits":
        ids = top_ids(logits, TOP_LOGITS)
        return cls(ids[None], logits[ids][None], logits[None], temperature)

    def logsumexp(self, row: int) -> float:
        best = self.values[row, 0]
        total = np.exp((self.all_logits[row] - best) / self.temperature).sum(dtype=np.float64)
        return float(best) / self.temperature + float(np.log(total))

    def full(self, row: int) -> Floats:
        return self.all_logits[row, :]


def top_ids(logits: Floats, count: int) -> Ints:
    """Return the `count` best ids, best first. Of equal logits, the lower id comes first."""
    count = min(count, len(logits))
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
