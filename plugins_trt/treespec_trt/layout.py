"""The host's side of the structures in kernels/layout.cuh and kernels/cache.cu."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BATCH_TOKENS = 256  # the most open slots: a pass's rows, and the pending ones before them
MASK_WORDS = MAX_BATCH_TOKENS // 32
LAYOUT_WORDS = MOVES_WORDS = 2 + MAX_BATCH_TOKENS

Words = NDArray[np.int32]


def write_layout(layout: Words, committed: int, pending: int, positions: Sequence[int] | NDArray[Any]) -> None:
    """`positions` are those of the new rows. The pending rows' stay as an earlier call left them."""
    layout[0], layout[1] = committed, pending
    layout[2 + pending : 2 + pending + len(positions)] = positions


def write_visible_bits(words: Words, bits: Sequence[int]) -> None:
    """Write an integer into each row of [rows, MASK_WORDS], slot 0 in the lowest bit. Further rows repeat the last."""
    rows, size = len(words), words.strides[0]
    packed = [each.to_bytes(size, "little") for each in bits]
    words.data.cast("B")[:] = b"".join(packed) + packed[-1] * (rows - len(bits))


def write_visible(words: Words, visible: NDArray[np.bool_]) -> None:
    """[rows, open slots] -> [rows, MASK_WORDS], slot 0 in the lowest bit."""
    packed = np.packbits(visible, axis=1, bitorder="little")
    words[:] = 0
    words.view(np.uint8)[:, : packed.shape[1]] = packed


def write_moves(moves: Words, committed: int, path: Sequence[int]) -> None:
    """Ask for these open slots to follow the committed ones."""
    sources = [committed + source for destination, source in enumerate(path) if source != destination]
    moves[: 2 + len(sources)] = committed + len(path) - len(sources), len(sources), *sources


def clear_moves(moves: Words) -> None:
    """Ask for none."""
    moves[1] = 0
