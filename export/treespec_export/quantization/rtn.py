"""Round-to-nearest quantization, within the rules that ONNX Runtime and TensorRT share.

Integers are signed, zero points are zero, and scales are positive float16. int4 has a scale for each block of inputs,
and int8 has one for each output.
"""

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats

_BLOCK = 64  # the smallest block size that TensorRT accepts

Quantized = tuple[NDArray[np.uint8], NDArray[np.float16]]  # the stored bytes and the scales


def block_for(width: int) -> int | None:
    """Return how many inputs share an int4 scale, or None if a matrix of this width cannot be cut into blocks."""
    return None if width % _BLOCK else _BLOCK


def quantize_int4(matrix: Floats) -> Quantized:
    """Quantize [outputs, inputs]. Return packed bytes [outputs, inputs / 2] and scales [outputs, blocks]."""
    block = block_for(matrix.shape[1])
    assert block
    integers, scales = _quantize(matrix.reshape(len(matrix), -1, block), lowest=-8, highest=7)
    return pack_int4(integers), scales


def pack_int4(integers: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Pack two neighbouring values of a row into each byte, with the first in the low nibble."""
    pairs: NDArray[np.uint16] = np.ascontiguousarray(integers).view("<u2") & 0x0F0F
    return (pairs | (pairs >> 4)).astype(np.uint8)


def quantize_int8(matrix: Floats) -> Quantized:
    """Quantize [outputs, inputs]. Return bytes [outputs, inputs] and scales [outputs, 1]."""
    return _quantize(matrix[:, None], lowest=-127, highest=127)


def _quantize(blocks: Floats, lowest: int, highest: int) -> Quantized:
    # Take the smallest float16 scale that clips nothing, because a block's largest weights matter most.
    flat, starts = blocks.ravel(), np.arange(0, blocks.size, blocks.shape[2])  # twice as fast as reducing a short axis
    exact = np.maximum(np.maximum.reduceat(flat, starts) / highest, np.minimum.reduceat(flat, starts) / lowest)
    exact = exact.reshape(blocks.shape[:2])
    with np.errstate(over="ignore"):
        scales = exact.astype(np.float16)
    scales = np.where((scales < exact) | (scales == 0), np.nextafter(scales, np.float16(np.inf)), scales)
    steps = blocks / scales[..., None].astype(np.float32)
    integers = np.rint(steps, out=steps).astype(np.int8)
    return integers.view(np.uint8).reshape(len(blocks), -1), scales
