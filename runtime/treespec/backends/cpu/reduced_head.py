"""The reduced head on the CPU: the whole head's first rows, and a copy of the rows of the added tokens."""

import numpy as np
from numpy.typing import NDArray

from treespec.backends.reduced_head import ReducedHead
from treespec.utils.arrays import Ints
from treespec_cpu import PANEL, copy_outputs
from treespec_cpu.program import MatMul, PackedMatrix


class CpuReducedHead(ReducedHead):
    def __init__(self, packed: NDArray[np.uint8], vocab: int) -> None:
        super().__init__(vocab)
        self._packed = packed
        self._rows = np.zeros((self.max_added // PANEL, *packed.shape[1:]), np.uint8)
        self._address = self._rows.ctypes.data
        self.token_ids: Ints = np.arange(self.frequent + self.max_added, dtype=np.int32)  # by output

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self.token_ids.nbytes

    def _include(self, tokens: list[int]) -> None:
        copy_outputs(self._packed, tokens, self._rows, len(self.added))
        self.token_ids[self.frequent + len(self.added) :][: len(tokens)] = tokens

    def apply(self, matmul: MatMul) -> None:
        """Make the whole head's matmul that of the reduced one, whose outputs stand for `token_ids`."""
        matmul.matrix.outputs = self.frequent
        matmul.further = PackedMatrix(self._address, len(self.added), matmul.matrix.format)
