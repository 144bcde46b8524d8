"""Reading a bundle's warm table."""

from reference_auto import features
from reference_auto.calibration import Calibration, Evidence
from reference_auto.recycled import ROW_MASKS, evidence_of
from treespec.drafters.ngram.warm_table import WarmTable


def calibration_of(table: WarmTable) -> Calibration:
    if not table.weights.size:
        return Calibration(features.initial_weights(), [1.0] * features.COUNT)
    return Calibration(table.weights.tolist(), table.experience.tolist())


class WarmLookup:
    def __init__(self, table: WarmTable) -> None:
        self._table, self._index = table, {key: index for index, key in enumerate(table.keys.tolist())}

    def evidence(self, context: int, order_index: int) -> Evidence | None:
        if (index := self._index.get(context & ROW_MASKS[order_index])) is None:
            return None
        row = zip(self._table.tokens[index].tolist(), self._table.shares[index].tolist(), strict=True)
        first_feature = features.of_average(features.WARM, order_index, int(self._table.counts[index]))
        return evidence_of((entry for entry in row if entry[0] >= 0), first_feature)
