"""The tokens of a drafter whose output head has rows for only some of them, or in another order."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from treespec.backends.forward_pass import UNSCORED
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import DRAFT_TOKEN_IDS
from treespec.bundle.weights_file import WeightsFile
from treespec.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class DraftTokens:
    ids: Ints  # each row's token
    vocab: int  # the target model's

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        """Read them, or return None if row i of the drafter's head is simply token i."""
        if (stored := bundle.manifest.tensors.get(DRAFT_TOKEN_IDS)) is None:
            return None
        ids = np.empty(stored.shape, np.float32)
        WeightsFile(bundle).read([(stored.offset, ids)])
        return cls(ids.astype(np.int32), bundle.manifest.shape.vocab)

    def spread(self, logits: Floats) -> Floats:
        """Turn logits in the order of the head's rows into those of the whole vocabulary."""
        whole = np.full((*logits.shape[:-1], self.vocab), UNSCORED, np.float32)
        whole[..., self.ids] = logits
        return whole
