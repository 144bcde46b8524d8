"""The layouts of GPTQ and AWQ, which store a matrix's transpose as `qweight`, `qzeros` and `scales`."""

import numpy as np
from numpy.typing import NDArray

from treespec_export.checkpoint.quantized.arrays import StoredArray
from treespec_export.checkpoint.quantized.matrices import (
    Bytes,
    IntegerMatrix,
    read_shuffled_groups,
    unpack,
    words_holding,
)
from treespec_export.checkpoint.quantized.parts import Parts, ceil_div
from treespec_export.checkpoint.quantized.settings import Quantization
from treespec_export.checkpoint.reader import FLOAT_TYPES

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs


def open_gptq(parts: Parts, quantization: Quantization) -> IntegerMatrix:
    """Open a matrix whose words run along its inputs, and whose zeros' words run along its outputs."""
    weight = parts.take("qweight", ["I32"], [None, None])
    words, outputs = weight.shape
    scales = parts.take("scales", FLOAT_TYPES, [None, outputs])
    zeros = parts.take("qzeros", ["I32"], [scales.shape[0], None])
    bits = next((each for each in quantization.integer_bits if zeros.shape[1] * 32 == outputs * each), None)
    if bits is None or words * 32 % bits:
        parts.refuse(
            f"has {list(weight.shape)} qweight and {list(zeros.shape)} qzeros, which fit no bits in the config"
        )
    shape = outputs, words * 32 // bits
    _, group = parts.find_tile(shape, scales.shape[::-1], quantization.tiles)

    def read_zeros(rows: range) -> Bytes:
        covered = words_holding(rows, bits, zeros.shape[1])
        stored, is_less_one = zeros.read_columns(covered).view(np.uint32), quantization.layout == "gptq"
        if is_less_one and bits != 3:
            # The ones were subtracted from the whole word, so a zero of 0 has borrowed from its neighbour.
            values = unpack(stored + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)
        else:
            values = (unpack(stored, bits) + np.uint8(is_less_one)) & np.uint8((1 << bits) - 1)
        return values[:, rows.start % 32 :][:, : len(rows)].T

    return IntegerMatrix(
        parts,
        shape,
        bits,
        group,
        packed=lambda rows: np.ascontiguousarray(weight.read_columns(rows).T).view(np.uint8),
        scales=lambda rows: scales.read_columns(rows).T,
        zeros=read_zeros,
        shuffled_groups=read_shuffled_groups(parts, "g_idx", shape[1], group),
    )


def open_awq(parts: Parts, quantization: Quantization) -> IntegerMatrix:
    """Open a matrix in the version gemm, in which all words run along the outputs."""
    weight = parts.take("qweight", ["I32"], [None, None])
    inputs, words = weight.shape
    scales = parts.take("scales", FLOAT_TYPES, [None, 8 * words])
    zeros = parts.take("qzeros", ["I32"], [scales.shape[0], words])
    _, group = parts.find_tile((8 * words, inputs), scales.shape[::-1], quantization.tiles)
    if inputs % 2:
        parts.refuse(f"has an odd number of inputs, {inputs}")

    def read_packed(rows: range) -> Bytes:
        stored = _read_words(weight, rows)
        even, odd = stored[::2], stored[1::2]
        # Two neighbouring inputs come to share a byte: [low or high nibble, word, byte of the word, pair of inputs].
        halves = [(even & 0x0F0F0F0F) | (odd & 0x0F0F0F0F) << 4, (even & 0xF0F0F0F0) >> 4 | (odd & 0xF0F0F0F0)]
        pairs = [np.ascontiguousarray(half.T).view(np.uint8).reshape(-1, inputs // 2, 4) for half in halves]
        packed = np.stack([pairs[nibble % 2][:, :, nibble // 2] for nibble in _AWQ_NIBBLES], axis=1)
        return packed.reshape(-1, inputs // 2)[rows.start % 8 :][: len(rows)]

    def read_zeros(rows: range) -> Bytes:
        nibbles = unpack(_read_words(zeros, rows), 4).reshape(zeros.shape[0], -1, 8)
        return nibbles[:, :, _AWQ_NIBBLES].reshape(zeros.shape[0], -1)[:, rows.start % 8 :][:, : len(rows)].T

    return IntegerMatrix(
        parts, (8 * words, inputs), 4, group, read_packed, lambda rows: scales.read_columns(rows).T, read_zeros
    )


def _read_words(array: StoredArray, outputs: range) -> NDArray[np.uint32]:
    """Return the columns of AWQ's words that hold these outputs."""
    return array.read_columns(range(outputs.start // 8, ceil_div(outputs.stop, 8))).view(np.uint32)
