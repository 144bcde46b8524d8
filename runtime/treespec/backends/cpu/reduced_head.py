"""A drafter's reduced output head, which scores only the frequent tokens and those of the text at hand.

A tokenizer numbers its tokens roughly by frequency, so the frequent ones are the head's first rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Ints
from treespec_cpu import PANEL, copy_outputs
from treespec_cpu.program import MatMul, PackedMatrix

_MIN_FREQUENT = 16384  # or a quarter of a larger vocabulary
_MAX_ADDED = 2048
# If more than this share of the text's last tokens are not frequent ones, it is in a language that the reduced head
# would draft badly.
_RECENT, _MAX_RARE = 48, 1 / 3


class ReducedHead:
    """Holds a copy of the head's rows for the rarer tokens that one sequence has used."""

    def __init__(self, packed: NDArray[np.uint8], vocab: int) -> None:
        self._packed, self._vocab = packed, vocab
        self._frequent = max(_MIN_FREQUENT, vocab // 4 // PANEL * PANEL)
        self._rows = np.zeros((_MAX_ADDED // PANEL, *packed.shape[1:]), np.uint8)
        self._address = self._rows.ctypes.data
        self._added: set[int] = set()
        self.token_ids: Ints = np.arange(self._frequent + _MAX_ADDED, dtype=np.int32)  # by output

    def add(self, tokens: Iterable[int]) -> None:
        """Have these tokens scored too. If there is no room, those that were added earlier are forgotten."""
        rare = [token for token in dict.fromkeys(tokens) if self._frequent <= token < self._vocab]
        if new := [token for token in rare if token not in self._added]:
            if len(self._added) + len(new) > _MAX_ADDED:
                self._added, new = set(), rare[-_MAX_ADDED:]
            copy_outputs(self._packed, new, self._rows, len(self._added))
            self.token_ids[self._frequent + len(self._added) :][: len(new)] = new
            self._added.update(new)

    def suits(self, text: Sequence[int]) -> bool:
        """Tell whether it should take the whole head's place after this text."""
        rare = sum(token >= self._frequent for token in text[-_RECENT:])
        return self._frequent + _MAX_ADDED < self._vocab and rare <= _MAX_RARE * _RECENT

    def apply(self, matmul: MatMul) -> None:
        """Make the whole head's matmul that of the reduced one, whose outputs stand for `token_ids`."""
        matmul.matrix.outputs = self._frequent
        matmul.further = PackedMatrix(self._address, len(self._added), matmul.matrix.bits)
