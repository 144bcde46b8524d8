"""Rows of a quantized matrix in the form in which a bundle stores them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.schema import Encoding
from treespec.utils.arrays import Floats

MXFP4_UNIT_SCALE = 127  # the byte that stands for a scale of 1
MXFP4_MAX_SCALE = 252  # with a larger one, a weight may be infinite in float32
_MXFP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
MXFP4_PAIRS = np.stack([np.tile(_MXFP4_VALUES, 16), _MXFP4_VALUES.repeat(16)], axis=1)  # the two weights of each byte


@dataclass(frozen=True)
class BlockFormat:
    """How a matrix is quantized. A weight is `scale * integer`, or `scale * integer + minimum`.

    int4 has blocks of 32 or 64 inputs, and int8 has one block for each row. Integers are signed, unless there are
    minima, which only int4 can have. Scales are positive, unless there are minima or the blocks are of 32.
    """

    bits: int
    block: int  # how many consecutive inputs share a scale and a minimum
    has_minima: bool = False
    is_mxfp4: bool = False  # the nibbles are small floats and the scales are exponents, as `StoredTensor` describes

    @property
    def encoding(self) -> Encoding:
        return "mxfp4" if self.is_mxfp4 else "int4" if self.bits == 4 else "int8"


MXFP4_FORMAT = BlockFormat(4, 32, is_mxfp4=True)


def common_format(formats: Iterable[BlockFormat | None]) -> BlockFormat | None:
    """Return the smallest format that holds the weights of all these exactly, or None if there is none."""
    distinct = set(formats)
    known = [each for each in distinct if each]
    if len(known) < len(distinct) or len({each.encoding for each in known}) != 1:
        return None
    block, has_minima = min(each.block for each in known), any(each.has_minima for each in known)
    return replace(known[0], block=block, has_minima=has_minima)


@dataclass(frozen=True)
class QuantizedRows:
    """Some whole rows of a quantized matrix."""

    bits: int
    integers: NDArray[np.uint8]  # [rows, inputs * bits / 8]. In int4, the first of two neighbours is the low nibble
    scales: NDArray[Any]  # [rows, blocks]. float16, or uint8 in MXFP4
    minima: NDArray[np.float16] | None = None  # [rows, blocks]

    @property
    def format(self) -> BlockFormat:
        block = self.integers.shape[1] * 8 // self.bits // self.scales.shape[1]
        return BlockFormat(self.bits, block, self.minima is not None, self.scales.dtype == np.uint8)

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """The integers, the scales and any minima."""
        return [self.integers, self.scales, *([] if self.minima is None else [self.minima])]

    def widen(self, wider: BlockFormat) -> "QuantizedRows":
        """Return the same weights in a format with shorter blocks, or with minima."""
        integers, scales, minima = self.integers, self.scales, self.minima
        if wider.has_minima and minima is None:
            with np.errstate(over="ignore"):  # the writer checks the result
                integers, minima = integers ^ np.uint8(0x88), scales * np.float16(-8)  # each integer grows by 8
        if (repeats := self.format.block // wider.block) > 1:
            scales, minima = scales.repeat(repeats, 1), None if minima is None else minima.repeat(repeats, 1)
        return QuantizedRows(self.bits, integers, scales, minima)

    def dequantize(self) -> Floats:
        """Return the weights [rows, inputs]."""
        if self.format.is_mxfp4:
            integers = MXFP4_PAIRS.take(self.integers, axis=0)
            scales = np.ldexp(np.float32(1), self.scales.astype(np.int32) - MXFP4_UNIT_SCALE)
        elif self.bits == 8:
            integers, scales = self.integers.view(np.int8), self.scales.astype(np.float32)
        else:
            # Each nibble moves to the top of a byte of its own, where it reads as 16 times its value.
            pairs = self.integers.astype(np.uint16, order="C")
            integers = (((pairs << 4) | (pairs << 8)) & 0xF0F0).view(np.int8 if self.minima is None else np.uint8)
            scales = self.scales.astype(np.float32) / np.float32(16)
        blocks = integers.astype(np.float32, copy=False).reshape(*scales.shape, -1)
        blocks *= scales[..., None]
        if self.minima is not None:
            blocks += self.minima.astype(np.float32)[..., None]
        return blocks.reshape(len(blocks), -1)


def are_finite(halves: NDArray[np.float16]) -> bool:
    """Tell whether no exponent has all its bits set, which is many times faster than NumPy's test of fp16."""
    return bool((halves.view(np.uint16) & 0x7FFF).max() < 0x7C00)
