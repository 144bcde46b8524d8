"""Writes the structures of kernels/layout.cuh and kernels/cache.cu into arrays on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BATCH_TOKENS = 256  # the most uncommitted tokens: those of the batch, and the pending ones before them
MASK_WORDS = MAX_BATCH_TOKENS // 32
LAYOUT_WORDS = MOVES_WORDS = 2 + MAX_BATCH_TOKENS

Words = NDArray[np.int32]


def write_layout(layout: Words, committed: int, pending: int, positions: Sequence[int] | NDArray[Any]) -> None:
    """Write the cache's lengths and the batch's positions. The pending tokens keep those of an earlier call."""
    layout[0], layout[1] = committed, pending
    layout[2 + pending : 2 + pending + len(positions)] = positions


def write_mask_bits(words: Words, bits: Sequence[int]) -> None:
    """Write the attention mask, [tokens, MASK_WORDS], from one integer for each token.

    Bit i stands for uncommitted token i. Rows that only pad the batch repeat the last integer.
    """
    rows, size = len(words), words.strides[0]
    packed = [each.to_bytes(size, "little") for each in bits]
    words.data.cast("B")[:] = b"".join(packed) + packed[-1] * (rows - len(bits))


def write_mask(words: Words, mask: NDArray[np.bool_]) -> None:
    """Pack a boolean attention mask, [tokens, uncommitted tokens], into [tokens, MASK_WORDS], lowest bit first."""
    packed = np.packbits(mask, axis=1, bitorder="little")
    words[:] = 0
    words.view(np.uint8)[:, : packed.shape[1]] = packed


def write_moves(moves: Words, committed: int, path: Sequence[int]) -> None:
    """Write the moves that put the uncommitted tokens with the indices `path` right after the committed ones."""
    sources = [committed + source for destination, source in enumerate(path) if source != destination]
    moves[: 2 + len(sources)] = committed + len(path) - len(sources), len(sources), *sources


def clear_moves(moves: Words) -> None:
    """Write an empty list of moves."""
    moves[1] = 0
