"""Writes the structures of kernels/layout.cuh and kernels/cache.cu into arrays on the host."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BATCH_TOKENS = 256  # the most uncommitted tokens: those of the batch, and the pending ones before them
MASK_WORDS = MAX_BATCH_TOKENS // 32
LAYOUT_WORDS = MOVES_WORDS = 2 + MAX_BATCH_TOKENS

# These structures are written before every forward pass. `struct` fills them from lists faster than NumPy does.
Words = NDArray[np.int32]


def write_layout(layout: Words, committed: int, pending: int, positions: Sequence[int] | NDArray[Any]) -> None:
    """Write the cache's lengths and the batch's positions. The pending tokens keep those of an earlier call."""
    struct.pack_into("2i", layout.data, 0, committed, pending)
    struct.pack_into(f"{len(positions)}i", layout.data, 4 * (2 + pending), *positions)


def write_mask_bits(words: Words, bits: Sequence[int]) -> None:
    """Write the attention mask, [tokens, MASK_WORDS], from one integer for each token.

    Bit i stands for uncommitted token i. Rows that only pad the batch repeat the last integer.
    """
    rows, size = len(words), words.strides[0]
    padded = [*bits, *[bits[-1]] * (rows - len(bits))]
    if max(bits).bit_length() <= 64:  # as for most trees. Each row is then one integer followed by zeros
        struct.pack_into(f"Q{size - 8}x" * rows, words.data, 0, *padded)
    else:
        words.data.cast("B")[:] = b"".join([each.to_bytes(size, "little") for each in padded])


def write_mask(words: Words, mask: NDArray[np.bool_]) -> None:
    """Pack a boolean attention mask, [tokens, uncommitted tokens], into [tokens, MASK_WORDS], lowest bit first."""
    packed = np.packbits(mask, axis=1, bitorder="little")
    words[:] = 0
    words.view(np.uint8)[:, : packed.shape[1]] = packed


def write_moves(moves: Words, committed: int, path: Sequence[int]) -> None:
    """Write the moves that put the uncommitted tokens with the indices `path` right after the committed ones."""
    sources = [committed + source for destination, source in enumerate(path) if source != destination]
    first = committed + len(path) - len(sources)
    struct.pack_into(f"{2 + len(sources)}i", moves.data, 0, first, len(sources), *sources)


def clear_moves(moves: Words) -> None:
    """Write an empty list of moves."""
    moves[1] = 0
