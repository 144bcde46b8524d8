"""Quantized matrices, whatever their layout in a file: their weights, and the form in which a bundle can keep them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.quantized.parts import Parts, ceil_div
from treespec_export.checkpoint.reader import row_ranges
from treespec_export.quantization.blocks import MXFP4_FORMAT, MXFP4_MAX_SCALE, BlockFormat, QuantizedRows

Bytes = NDArray[np.uint8]

_SLICES_PER_READ = 8  # GPTQ and AWQ store the transpose, of which a read touches every page, however few rows it gets
_FP16_ERROR = 2.0**-11  # the most by which rounding changes a number in fp16's normal range, as a share of it


@dataclass(frozen=True)
class IntegerMatrix:
    """Unsigned integers q, in groups of inputs. A weight is `scale * (q - zero)`, or else `scale * q + minimum`.

    Each function returns the given rows: the integers as `unpack` takes them, and the others as [rows, groups].
    """

    parts: Parts
    shape: tuple[int, int]
    bits: int
    group: int
    packed: Callable[[range], Bytes]
    scales: Callable[[range], NDArray[Any]]
    zeros: Callable[[range], Bytes] | None = None  # without zeros or minima, zero is the middle of the integers' range
    minima: Callable[[range], NDArray[Any]] | None = None
    shuffled_groups: NDArray[np.integer[Any]] | None = None  # each input's group, if groups are not runs of inputs

    @cached_property
    def block_format(self) -> BlockFormat | None:
        """The smallest format that holds the matrix's own integers, if there is one. Finding it reads the scales."""
        inputs = self.shape[1]
        block = 64 if self.group % 64 == 0 else 32
        fits = self.group % 32 == 0 if self.bits <= 4 else self.group == inputs
        if not fits or inputs % 64 or self.shuffled_groups is not None:
            return None
        rows = range(self.shape[0])
        scales = self._read_finite(self.scales, rows)
        has_minima = bool(self.minima or (self.zeros and (self.zeros(rows) != self._middle).any()))
        if not _fits_fp16(scales) or (has_minima and not _fits_fp16(self._read_minima(rows, scales))):
            return None
        is_positive = np.float16(scales.min()) > 0
        if self.bits > 4:
            return BlockFormat(8, inputs) if is_positive and not has_minima else None
        return BlockFormat(4, block if is_positive or has_minima else 32, has_minima)

    def slices(self, rows: range | None) -> Iterator[Floats]:
        inputs = self.shape[1]
        for band, pieces in _bands(self.shape, rows):
            packed, scales = self.packed(band), self._read_finite(self.scales, band)
            minima = self._read_finite(self.minima, band) if self.minima else None
            zeros = self.zeros(band) if self.zeros else None
            for piece in pieces:
                values = unpack(packed[piece], self.bits)[:, :inputs].astype(np.float32)
                if minima is None:
                    values -= self._middle if zeros is None else self._spread(zeros[piece])
                with np.errstate(over="ignore"):  # the result is checked
                    values *= self._spread(scales[piece])
                    if minima is not None:
                        values += self._spread(minima[piece])
                yield _require_finite(values, self.parts)

    def quantized_slices(self, rows: range | None) -> Iterator[QuantizedRows]:
        kept, inputs = self.block_format, self.shape[1]
        assert kept

        def for_each_block(values: Floats) -> NDArray[np.float16]:
            return values.astype(np.float16).repeat(self.group // kept.block, axis=1)[:, : inputs // kept.block]

        for band, pieces in _bands(self.shape, rows):
            packed, scales = self.packed(band), self._read_finite(self.scales, band)
            minima = self._read_minima(band, scales) if kept.has_minima else None
            for piece in pieces:
                yield QuantizedRows(
                    kept.bits,
                    self._repack(packed[piece], kept),
                    np.ascontiguousarray(for_each_block(scales[piece])),
                    None if minima is None else np.ascontiguousarray(for_each_block(minima[piece])),
                )

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    def _repack(self, packed: Bytes, kept: BlockFormat) -> Bytes:
        """Return the integers as a bundle stores them: signed, unless there are minima."""
        if self.bits == kept.bits:  # flipping an integer's top bit subtracts the middle
            return packed if kept.has_minima else packed ^ np.uint8(0x88 if self.bits == 4 else 0x80)
        integers = unpack(packed, self.bits) - np.uint8(0 if kept.has_minima else self._middle)
        return pack_nibbles(integers) if kept.bits == 4 else integers

    def _read_minima(self, rows: range, scales: Floats) -> Floats:
        if self.minima:
            return self._read_finite(self.minima, rows)
        assert self.zeros
        return -scales * self.zeros(rows)

    def _read_finite(self, read: Callable[[range], NDArray[Any]], rows: range) -> Floats:
        return _require_finite(read(rows).astype(np.float32), self.parts)

    def _spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Turn a value for each group into one for each input."""
        if self.shuffled_groups is not None:
            return values.take(self.shuffled_groups, axis=1)
        return values.repeat(self.group, axis=1)[:, : self.shape[1]]


@dataclass(frozen=True)
class FloatMatrix:
    """Floats of 8 or 4 bits, times a scale for each group of inputs. A bundle has no such format."""

    parts: Parts
    shape: tuple[int, int]
    dtype: Any  # one of ml_dtypes
    bits: int
    group: int
    packed: Callable[[range], Bytes]
    scales: Callable[[range], NDArray[Any]]  # [rows, groups]
    block_format = None

    def slices(self, rows: range | None) -> Iterator[Floats]:
        decoded = np.arange(1 << self.bits, dtype=np.uint8).view(self.dtype).astype(np.float32)
        for each in row_ranges(list(self.shape), rows):
            values = decoded.take(unpack(self.packed(each), self.bits))
            with np.errstate(all="ignore"):  # the result is checked
                values *= self.scales(each).astype(np.float32).repeat(self.group, axis=1)[:, : self.shape[1]]
            yield _require_finite(values, self.parts)


@dataclass(frozen=True)
class Mxfp4Matrix:
    """Floats of 4 bits, times a power of two for every 32 inputs. A bundle's experts can keep these."""

    parts: Parts
    shape: tuple[int, int]
    packed: Callable[[range], Bytes]
    exponents: Callable[[range], Bytes]  # [rows, blocks]
    bits = 4
    block_format = MXFP4_FORMAT

    def slices(self, rows: range | None) -> Iterator[Floats]:
        return map(QuantizedRows.dequantize, self.quantized_slices(rows))

    def quantized_slices(self, rows: range | None) -> Iterator[QuantizedRows]:
        for each in row_ranges(list(self.shape), rows):
            if (exponents := self.exponents(each)).max() > MXFP4_MAX_SCALE:
                self.parts.refuse("holds values that are not finite")
            yield QuantizedRows(4, self.packed(each), exponents)


Matrix = IntegerMatrix | FloatMatrix | Mxfp4Matrix


def unpack(packed: NDArray[Any], bits: int) -> Bytes:
    """Split each row, a stream of bits that starts with the lowest, into integers of a byte each."""
    stream = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        pairs = stream.astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    # Eight integers take `bits` bytes, which are widened to one word.
    runs = np.pad(stream, [(0, 0), (0, -stream.shape[1] % bits)]).reshape(len(stream), -1, bits)
    words = np.pad(runs, [(0, 0), (0, 0), (0, 8 - bits)]).view(np.uint64)
    integers = np.concatenate([(words >> np.uint64(bits * index)).astype(np.uint8) for index in range(8)], axis=2)
    return np.reshape(integers & np.uint8((1 << bits) - 1), (len(stream), -1))


def words_holding(integers: range, bits: int, words: int) -> range:
    """Return which of a stream's 32-bit `words` hold these integers, starting from a multiple of 32 integers."""
    return range(integers.start // 32 * bits, min(ceil_div(integers.stop, 32) * bits, words))


def pack_nibbles(integers: Bytes) -> Bytes:
    return (integers[:, ::2] & np.uint8(15)) | (integers[:, 1::2] << np.uint8(4))


def read_shuffled_groups(parts: Parts, part: str, inputs: int, group: int) -> NDArray[np.integer[Any]] | None:
    """Return each input's group, if the matrix has that part and the groups are not in their usual order."""
    if part not in parts:
        return None
    groups = parts.take(part, ("I32", "I64"), [inputs]).read()
    if part == "weight_g_idx" and (groups == -1).all():  # compressed-tensors has not set it
        return None
    if groups.max() >= (count := ceil_div(inputs, group)) or groups.min() < 0:
        parts.refuse(f"has a {part} from {groups.min()} to {groups.max()}, but only the groups 0 to {count - 1}")
    return None if np.array_equal(groups, np.arange(inputs) // group) else groups


def _bands(shape: tuple[int, int], rows: range | None) -> Iterator[tuple[range, list[slice]]]:
    """Yield the rows that are read at once, and where the slices of `row_ranges` lie within them."""
    ranges = row_ranges(list(shape), rows)
    while some := list(islice(ranges, _SLICES_PER_READ)):
        first = some[0].start
        yield range(first, some[-1].stop), [slice(each.start - first, each.stop - first) for each in some]


def _fits_fp16(values: Floats) -> bool:
    """Tell whether fp16 holds the values to its full precision. Those far below the mean need only the mean's."""
    sizes = np.abs(values)
    if sizes.max() > np.finfo(np.float16).max:
        return False
    mean = sizes.mean()
    if mean >= np.finfo(np.float16).smallest_normal:
        return True
    return bool((np.abs(values.astype(np.float16) - values) <= _FP16_ERROR * np.maximum(sizes, mean)).all())


def _require_finite(values: Floats, parts: Parts) -> Floats:
    if not np.isfinite(values).all():
        parts.refuse("holds values that are not finite")
    return values
