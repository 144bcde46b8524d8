"""Decoding the rows of GGUF tensors: to floats, or to the integers and scales that a bundle stores.

gguf's `dequantize` is the reference, and decodes the rarer types. The common ones are decoded here, because NumPy is
slow on the short rows of a block: each field of all blocks is first gathered into an array of its own.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import DTypeLike, NDArray

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.gguf.types import TensorType
from treespec_export.quantization.blocks import MXFP4_FORMAT, BlockFormat, QuantizedRows

Bytes = NDArray[np.uint8]

# The types whose integers a bundle can keep.
BLOCK_FORMATS = {
    "Q4_0": BlockFormat(4, 32),
    "Q4_1": BlockFormat(4, 32, has_minima=True),
    "Q4_K": BlockFormat(4, 32, has_minima=True),
    "MXFP4": MXFP4_FORMAT,
}
_IQ4_TABLE = np.array(quants.IQ4_NL.kvalues, np.int8).tobytes().ljust(256)
_FLOATS: dict[str, DTypeLike] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
ID_TYPES: dict[str, DTypeLike] = {"I32": np.int32, "I64": np.int64}  # only a table of tokens may have these


@cache
def can_dequantize(kind: TensorType) -> bool:
    """Tell whether weights can have this type."""
    if kind.name in ID_TYPES:
        return False
    with suppress(NotImplementedError):
        dequantize(np.zeros((1, kind.block_bytes), np.uint8), kind)
        return True
    return False


@np.errstate(all="ignore")  # the caller refuses what is not finite
def dequantize(rows: Bytes, kind: TensorType) -> Floats:
    """Return the weights [rows, inputs] of stored rows [rows, bytes]."""
    if plain := _FLOATS.get(kind.name) or ID_TYPES.get(kind.name):
        return rows.view(plain).astype(np.float32, copy=False)
    if kind.name in _DECODERS:
        return _DECODERS[kind.name](rows.reshape(-1, kind.block_bytes)).reshape(len(rows), -1)
    return np.asarray(quants.dequantize(rows, GGMLQuantizationType[kind.name]), np.float32)


@np.errstate(all="ignore")
def unpack(rows: Bytes, kind: TensorType) -> QuantizedRows:
    """Return stored rows of one of the `BLOCK_FORMATS` in that format. Only Q4_K's scales and minima are rounded."""
    integers, scales, minima = _UNPACKERS[kind.name](rows.reshape(-1, kind.block_bytes))
    return QuantizedRows(
        4,
        integers.reshape(len(rows), -1),
        scales.astype(np.uint8 if kind.name == "MXFP4" else np.float16, copy=False).reshape(len(rows), -1),
        None if minima is None else minima.astype(np.float16, copy=False).reshape(len(rows), -1),
    )


def _unpack_q4_0(blocks: Bytes) -> tuple[Bytes, NDArray[Any], None]:
    """A block is a scale d and 32 nibbles q. A weight is d * (q - 8), and q ^ 8 is q - 8 in two's complement."""
    integers = _pair_neighbours(_field(blocks, 2, 16))
    integers ^= 0x88
    return integers, _field(blocks, 0, 2).view(np.float16), None


def _unpack_q4_1(blocks: Bytes) -> tuple[Bytes, NDArray[Any], NDArray[Any]]:
    """A block is a scale, a minimum and 32 nibbles."""
    scales, minima = (_field(blocks, start, 2).view(np.float16) for start in (0, 2))
    return _pair_neighbours(_field(blocks, 4, 16)), scales, minima


def _unpack_q4_k(blocks: Bytes) -> tuple[Bytes, NDArray[Any], NDArray[Any]]:
    """A block is 16 bytes of scales and 256 nibbles, in runs of 32 bytes that each hold two sub-blocks."""
    return _pair_neighbours(_field(blocks, 16, 128).reshape(-1, 32)), *_read_k_scales(blocks)


def _unpack_mxfp4(blocks: Bytes) -> tuple[Bytes, Bytes, None]:
    """A block is an exponent and 32 nibbles. They are the standard's, but lie in the order of Q4_0's."""
    return _pair_neighbours(_field(blocks, 1, 16)), _field(blocks, 0, 1), None


def _read_k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Return the scales and minima [blocks, 8] of Q4_K's or Q5_K's sub-blocks: 6 bits each, times a factor for all.

    Of the 12 bytes, the first 8 hold four scales and four minima. The other four of each have their low bits in the
    last 4 bytes, and their two high bits on top of the first 8.
    """
    first_scales, first_minima, rest = (_field(blocks, start, 4).view(np.uint32) for start in (4, 8, 12))

    def join(first: NDArray[Any], low_bits: NDArray[Any]) -> Bytes:
        return _interleave(first & 0x3F3F3F3F, (low_bits & 0x0F0F0F0F) | ((first >> 2) & 0x30303030))

    scales, minima = join(first_scales, rest), join(first_minima, rest >> 4)
    return _scale(scales, _read_halves(blocks, 0)), _scale(minima, -_read_halves(blocks, 2))


def _pair_neighbours(runs: Bytes) -> Bytes:
    """Reorder runs [count, n] whose byte j holds the weights j and j + n, so that each byte holds two neighbours."""
    words = runs.view(np.uint16)
    exchanged = ((words >> 4) ^ words) & 0x00F0
    words = words ^ (exchanged * 0x11)  # the two middle nibbles change places
    return _interleave(words.astype(np.uint8), (words >> 8).astype(np.uint8))


def _decode_q4_0(blocks: Bytes) -> Floats:
    return _scale(_split_nibbles(_field(blocks, 2, 16)).view(np.int8) - 8, _read_halves(blocks, 0))


def _decode_q4_1(blocks: Bytes) -> Floats:
    return _scale(_split_nibbles(_field(blocks, 4, 16)), _read_halves(blocks, 0), _read_halves(blocks, 2))


def _decode_iq4_nl(blocks: Bytes) -> Floats:
    """A block is as in Q4_0, but its nibbles are indices into a table."""
    return _scale(_look_up_iq4(_field(blocks, 2, 16)), _read_halves(blocks, 0))


def _decode_iq4_xs(blocks: Bytes) -> Floats:
    """A block is a factor, the high and then the low bits of eight 6-bit scales, and eight runs as in IQ4_NL."""
    high = (_field(blocks, 2, 2).view(np.uint16) >> np.arange(0, 16, 2, dtype=np.uint16)) & 3
    low = (_field(blocks, 4, 4).view(np.uint32) >> np.arange(0, 32, 4, dtype=np.uint32)) & 15
    scales = _scale((high << 4 | low).astype(np.int8) - 32, _read_halves(blocks, 0))
    return _scale(_look_up_iq4(_field(blocks, 8, 128).reshape(-1, 16)), scales)


def _look_up_iq4(runs: Bytes) -> NDArray[np.int8]:
    return np.frombuffer(_split_nibbles(runs).tobytes().translate(_IQ4_TABLE), np.int8)


def _decode_q8_0(blocks: Bytes) -> Floats:
    """A block is a scale and 32 signed bytes."""
    return _scale(_field(blocks, 2, 32).view(np.int8), _read_halves(blocks, 0))


def _decode_q5_0(blocks: Bytes) -> Floats:
    """A block is a scale, 32 fifth bits and 32 nibbles. Its integers have an offset of 16."""
    integers = _split_nibbles(_field(blocks, 6, 16))
    integers += (np.unpackbits(_field(blocks, 2, 4), bitorder="little").reshape(-1, 32) - 1) * 16
    return _scale(integers.view(np.int8), _read_halves(blocks, 0))


def _decode_q4_k(blocks: Bytes) -> Floats:
    return _scale(_split_nibbles(_field(blocks, 16, 128).reshape(-1, 32)), *_read_k_scales(blocks))


def _decode_q5_k(blocks: Bytes) -> Floats:
    """A block is as in Q4_K, with 32 more bytes before the nibbles. Their bit i is the fifth bit in sub-block i."""
    integers = _split_nibbles(_field(blocks, 48, 128).reshape(-1, 32)).reshape(-1, 256)
    fifth_bits = _field(blocks, 16, 32).view(np.uint32)
    integers |= _interleave(*(((fifth_bits >> bit) & 0x01010101) << 4 for bit in range(8)))
    return _scale(integers, *_read_k_scales(blocks))


def _decode_q6_k(blocks: Bytes) -> Floats:
    """A block is 256 nibbles, 256 pairs of high bits, a signed byte that scales each 16 weights, and a factor.

    Each half of the block has 64 bytes of nibbles and 32 of high bits. Its integers have an offset of 32.
    """
    integers = _split_nibbles(_field(blocks, 0, 128).reshape(-1, 64))
    high_bits = _field(blocks, 128, 64).reshape(-1, 32).view(np.uint32)
    integers |= _interleave(*(((high_bits >> shift) & 0x03030303) << 4 for shift in (0, 2, 4, 6)))
    integers -= 32
    return _scale(integers.view(np.int8), _scale(_field(blocks, 192, 16).view(np.int8), _read_halves(blocks, 208)))


def _split_nibbles(runs: Bytes) -> Bytes:
    """Return the low nibbles of each run and then its high ones, a byte each."""
    return _interleave(runs & 0x0F, (runs.view(np.uint32) >> 4) & 0x0F0F0F0F)


def _scale(integers: NDArray[Any], scales: Floats, minima: Floats | None = None) -> Floats:
    """Return scale * integer + minimum, where each scale serves an equal share of consecutive integers."""
    values = integers.reshape(scales.size, -1).astype(np.float32)
    values *= scales.reshape(-1, 1)
    if minima is not None:
        values += minima.reshape(-1, 1)
    return values


def _read_halves(blocks: Bytes, start: int) -> Floats:
    return _field(blocks, start, 2).view(np.float16).astype(np.float32)


def _field(blocks: Bytes, start: int, length: int) -> Bytes:
    """Return a contiguous copy of `length` bytes of each block."""
    return blocks[:, start : start + length].view(f"V{length}").copy().view(np.uint8)


def _interleave(*arrays: NDArray[Any]) -> Bytes:
    """Join the bytes of contiguous arrays [count, n] side by side, moving a whole row at a time."""
    row = f"V{arrays[0].shape[1] * arrays[0].itemsize}"
    joined = np.empty((len(arrays[0]), len(arrays)), row)
    for index, array in enumerate(arrays):
        joined[:, index] = array.view(row)[:, 0]
    return joined.view(np.uint8)


_UNPACKERS: dict[str, Callable[[Bytes], tuple[Bytes, NDArray[Any], NDArray[Any] | None]]] = {
    "Q4_0": _unpack_q4_0,
    "Q4_1": _unpack_q4_1,
    "Q4_K": _unpack_q4_k,
    "MXFP4": _unpack_mxfp4,
}
_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "Q4_0": _decode_q4_0,
    "Q4_1": _decode_q4_1,
    "IQ4_NL": _decode_iq4_nl,
    "IQ4_XS": _decode_iq4_xs,
    "Q8_0": _decode_q8_0,
    "Q5_0": _decode_q5_0,
    "Q4_K": _decode_q4_k,
    "Q5_K": _decode_q5_k,
    "Q6_K": _decode_q6_k,
}
