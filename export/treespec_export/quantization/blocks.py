"""Rows of a quantized matrix in the form in which a bundle stores them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats


@dataclass(frozen=True)
class BlockFormat:
    """How a matrix is quantized. A weight is `scale * integer`, or `scale * integer + minimum`.

    int4 has blocks of 32 or 64 inputs, and int8 has one block for each row. Integers are signed, unless there are
    minima, which only int4 can have. Scales are positive, unless there are minima or the blocks are of 32.
    """

    bits: int
    block: int  # how many consecutive inputs share a scale and a minimum
    has_minima: bool = False


@dataclass(frozen=True)
class QuantizedRows:
    """Some whole rows of a quantized matrix."""

    bits: int
    integers: NDArray[np.uint8]  # [rows, inputs * bits / 8]. In int4, the first of two neighbours is the low nibble
    scales: NDArray[np.float16]  # [rows, blocks]
    minima: NDArray[np.float16] | None = None  # [rows, blocks]

    @property
    def format(self) -> BlockFormat:
        block = self.integers.shape[1] * 8 // self.bits // self.scales.shape[1]
        return BlockFormat(self.bits, block, self.minima is not None)

    def dequantize(self) -> Floats:
        """Return the weights [rows, inputs]."""
        if self.bits == 8:
            integers, scales = self.integers.view(np.int8), self.scales.astype(np.float32)
        else:
            # Each nibble moves to the top of a byte of its own, where it reads as 16 times its value.
            pairs = self.integers.astype(np.uint16, order="C")
            integers = (((pairs << 4) | (pairs << 8)) & 0xF0F0).view(np.int8 if self.minima is None else np.uint8)
            scales = self.scales.astype(np.float32) / 16
        blocks = integers.astype(np.float32).reshape(*scales.shape, -1)
        blocks *= scales[..., None]
        if self.minima is not None:
            blocks += self.minima.astype(np.float32)[..., None]
        return blocks.reshape(len(blocks), -1)
