"""The layouts of compressed-tensors, FP8 and ModelOpt, in which a matrix has a `weight_scale`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.quantized.arrays import DTYPES, StoredArray
from treespec_export.checkpoint.quantized.matrices import (
    Bytes,
    FloatMatrix,
    IntegerMatrix,
    Matrix,
    Mxfp4Matrix,
    pack_nibbles,
    read_shuffled_groups,
    unpack,
    words_holding,
)
from treespec_export.checkpoint.quantized.parts import Parts, ceil_div
from treespec_export.checkpoint.quantized.settings import WHOLE, Quantization
from treespec_export.checkpoint.reader import FLOAT_TYPES

_SCALE_TYPES = (*FLOAT_TYPES, "F8_E4M3", "F8_E8M0", "U8")


def open_scaled(parts: Parts, quantization: Quantization) -> Matrix:
    if "weight_packed" in parts:
        weight = parts.take("weight_packed", ["I32", "U8"], [None, None])
    else:
        weight = parts.take("weight", ["F8_E4M3", "F8_E5M2", "I8", "U8"], [None, None])
    is_symmetric = weight.dtype in ("I32", "I8") and "weight_zero_point" not in parts
    if is_symmetric and quantization.needs_zeros(parts.name.removesuffix(".weight")):
        parts.refuse("lacks its weight_zero_point")
    opener = {"I32": _open_packed_integers, "I8": _open_bytes}.get(weight.dtype, _open_floats)
    return opener(parts, quantization, weight)


def _open_packed_integers(parts: Parts, quantization: Quantization, weight: StoredArray) -> Matrix:
    outputs, inputs = shape = tuple(parts.take("weight_shape", ["I64", "I32"], [2]).read().tolist())
    bits = next((each for each in quantization.integer_bits if weight.shape[1] == ceil_div(inputs * each, 32)), None)
    if bits is None or outputs != weight.shape[0]:
        parts.refuse(f"packs {list(shape)} weights in {list(weight.shape)} words, which fits no bits in the config")
    scales, tile = _take_scales(parts, quantization, (outputs, inputs))
    return IntegerMatrix(
        parts,
        (outputs, inputs),
        bits,
        tile[1],
        packed=lambda rows: weight.read(rows).view(np.uint8),
        scales=_by_row(scales, tile),
        zeros=_take_zeros(parts, scales, tile, bits, outputs),
        shuffled_groups=read_shuffled_groups(parts, "weight_g_idx", inputs, tile[1]),
    )


def _open_bytes(parts: Parts, quantization: Quantization, weight: StoredArray) -> Matrix:
    """Open signed integers that take a byte each, even if they are of 4 bits, as in W4A8."""
    if not quantization.integer_bits:
        parts.refuse("holds integers, where the config has only floats")
    outputs, inputs = weight.shape
    bits = 4 if max(quantization.integer_bits) <= 4 and inputs % 2 == 0 else 8
    scales, tile = _take_scales(parts, quantization, (outputs, inputs))

    def read_packed(rows: range) -> Bytes:
        integers = _make_unsigned(parts, weight.read(rows), bits)
        return pack_nibbles(integers) if bits == 4 else integers

    return IntegerMatrix(
        parts,
        (outputs, inputs),
        bits,
        tile[1],
        packed=read_packed,
        scales=_by_row(scales, tile),
        zeros=_take_zeros(parts, scales, tile, bits, outputs),
        shuffled_groups=read_shuffled_groups(parts, "weight_g_idx", inputs, tile[1]),
    )


def _open_floats(parts: Parts, quantization: Quantization, weight: StoredArray) -> Matrix:
    dtype, bits = (ml_dtypes.float4_e2m1fn, 4) if weight.dtype == "U8" else (DTYPES[weight.dtype], 8)
    shape = weight.shape[0], weight.shape[1] * 8 // bits
    scales, tile = _take_scales(parts, quantization, shape)
    read_scales, factor, divisor = _by_row(scales, tile), np.float32(1), np.float32(1)
    if "weight_scale_2" in parts:  # ModelOpt's NVFP4
        factor = _take_number(parts, "weight_scale_2")
    elif scales.dtype == "F8_E4M3":  # that of compressed-tensors
        divisor = _take_number(parts, "weight_global_scale")
    if "weight_zero_point" in parts and parts.take("weight_zero_point", DTYPES).read().any():
        parts.refuse("holds floats, but has zero points")
    if (bits, tile[1], scales.dtype, float(factor)) == (4, 32, "F8_E8M0", 1) and shape[1] % 32 == 0:
        return Mxfp4Matrix(parts, shape, weight.read, lambda rows: read_scales(rows).view(np.uint8))

    def read_both_scales(rows: range) -> Floats:
        return read_scales(rows).astype(np.float32) * factor / divisor

    return FloatMatrix(
        parts, shape, dtype, bits, tile[1], lambda rows: weight.read(rows).view(np.uint8), read_both_scales
    )


def _take_scales(
    parts: Parts, quantization: Quantization, shape: tuple[int, int]
) -> tuple[StoredArray, tuple[int, int]]:
    """Return the scales as a matrix, and the tile that each covers. Despite its name, weight_scale_inv multiplies."""
    scales = parts.take("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale", _SCALE_TYPES)
    sizes = scales.shape
    if len(sizes) == 4 and sizes[1::2] == (1, 1):  # ModelOpt's tiles
        sizes = sizes[::2]
    scales = replace(scales, shape=(*sizes, 1, 1)[: max(2, len(sizes))])
    if scales.dtype == "U8":  # the exponents of MXFP4 and MXFP8
        scales = replace(scales, dtype="F8_E8M0")
    return scales, parts.find_tile(shape, scales.shape, [*quantization.tiles, (1, WHOLE), (WHOLE, WHOLE)])


def _take_zeros(
    parts: Parts, scales: StoredArray, tile: tuple[int, int], bits: int, outputs: int
) -> Callable[[range], Bytes] | None:
    """Return the reader of any zero points. They are packed along the outputs, or else are signed bytes."""
    if "weight_zero_point" not in parts:
        return None
    if parts.arrays["weight_zero_point"].dtype == "I32":
        words = parts.take("weight_zero_point", ["I32"], [ceil_div(outputs * bits, 32), scales.shape[1]])

        def read_packed(rows: range) -> Bytes:
            covered = words.read(words_holding(rows, bits, words.shape[0]))
            return unpack(covered.T, bits).T[rows.start % 32 :][: len(rows)]

        return read_packed
    zeros = parts.take("weight_zero_point", ["I8"], scales.shape if math.prod(scales.shape) > 1 else None)
    if math.prod(zeros.shape) != math.prod(scales.shape):
        parts.refuse(f"has {list(zeros.shape)} zero points for one scale")
    read = _by_row(replace(zeros, shape=scales.shape), tile)
    return lambda rows: _make_unsigned(parts, read(rows), bits)


def _take_number(parts: Parts, part: str) -> np.float32:
    values = parts.take(part, FLOAT_TYPES).read().astype(np.float32)
    if values.size != 1 or not 0 < values.item() < math.inf:
        parts.refuse(f"has a {part} that is not one finite number above zero")
    return np.float32(values.item())


def _make_unsigned(parts: Parts, signed: NDArray[np.int8], bits: int) -> Bytes:
    integers = signed.view(np.uint8) + np.uint8(1 << (bits - 1))
    if bits < 8 and integers.max() >> bits:
        parts.refuse(f"holds integers of more than the config's {bits} bits")
    return integers


def _by_row(array: StoredArray, tile: tuple[int, int]) -> Callable[[range], NDArray[Any]]:
    """Return a function that gives each row the values of its tiles, from an array with one value for each tile."""
    height = tile[0]

    def read(rows: range) -> NDArray[Any]:
        covered = range(rows.start // height, ceil_div(rows.stop, height))
        return array.read(covered)[np.arange(rows.start, rows.stop) // height - covered.start]

    return read
