"""The reduced head on a GPU: a mask of the whole head's panels that its matmul may skip.

The mask is an input like any other, so the same CUDA graph serves both heads.
"""

import numpy as np

from treespec.backends.reduced_head import ReducedHead
from treespec_trt.matmul import skipped_words
from treespec_trt.packing import PANEL


class GpuReducedHead(ReducedHead):
    def __init__(self, vocab: int) -> None:
        super().__init__(vocab)
        self._is_rare = np.arange(32 * skipped_words(vocab)) >= self.frequent // PANEL  # by panel
        self._include([])

    def _include(self, tokens: list[int]) -> None:
        if not self.added:
            self._is_skipped = self._is_rare.copy()
        self._is_skipped[[token // PANEL for token in tokens]] = False
        self.skipped = np.packbits(self._is_skipped, bitorder="little").view(np.int32)  # as `Product` takes it
