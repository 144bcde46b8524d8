"""Checks the matmul kernel against NumPy. The order of the kernel's sums is fixed, so every bit must match."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from treespec_trt.arrays import Array, run_operation, to_device
from treespec_trt.driver import Device
from treespec_trt.matmul import GROUP_ROWS, Product, tiles_of
from treespec_trt.packing import BLOCK, Format, packed_size, repack

_WARPS = 8
# Between them, these run every format in every kernel that has it.
_CHECKED_FORMATS = (
    (Format.INT4, Format.INT8),
    (Format.INT4_BLOCK_32_MINIMA, Format.INT8),
    (Format.INT4_BLOCK_32, Format.INT4),
    (Format.INT4_MINIMA, Format.INT4_BLOCK_32),
    (Format.MXFP4,),
)
_DOUBLED_VALUES = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()  # of MXFP4's codes


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix or quantized activations: integers, the scales that multiply them, and any minima.

    An MXFP4 matrix has its codes for integers, and its exponents' bytes for scales.
    """

    integers: Array  # int8 [rows, inputs]
    scales: Array  # [rows, blocks], or for an int8 matrix [rows, 1]; fp16 for a matrix, and fp32 for activations
    encoding: Format = Format.INT8
    minima: Array | None = None  # like `scales`

    @classmethod
    def random_matrix(cls, generator: np.random.Generator, outputs: int, inputs: int, encoding: Format) -> "Quantized":
        """Return a matrix whose scales are also negative and zero, if its format allows that."""
        if encoding is Format.MXFP4:
            middle = 127 - round(np.log2(3 * inputs**0.5))
            exponents = generator.integers(middle - 2, middle + 2, (outputs, encoding.scales(inputs)), np.uint8)
            return cls(generator.integers(16, size=(outputs, inputs), dtype=np.int8), exponents, encoding)
        lowest, highest = (0, 15) if encoding.has_minima else (-8, 7) if encoding.bits == 4 else (-127, 127)
        integers = generator.integers(lowest, highest, (outputs, inputs), np.int8, endpoint=True)
        scales = generator.uniform(0.5, 2, shape := (outputs, encoding.scales(inputs))) / (highest * inputs**0.5)
        if encoding.coefficients(BLOCK) > 1:
            scales *= generator.choice([-1, 0, 1], shape, p=[0.4, 0.1, 0.5])
        minima = generator.normal(-7.5 * scales, 0.1 * inputs**-0.5).astype(np.float16) if encoding.has_minima else None
        return cls(integers, scales.astype(np.float16), encoding, minima)

    @classmethod
    def random_activations(cls, generator: np.random.Generator, rows: int, inputs: int) -> "Quantized":
        integers = generator.integers(-127, 127, (rows, inputs), np.int8, endpoint=True)
        return cls(integers, (generator.uniform(0.5, 2, (rows, inputs // BLOCK)) / 127).astype(np.float32))

    def __getitem__(self, rows: Array | slice) -> "Quantized":
        minima = None if self.minima is None else self.minima[rows]
        return Quantized(self.integers[rows], self.scales[rows], self.encoding, minima)

    def doubled(self) -> "Quantized":
        """Return twice this MXFP4 matrix, as integers and fp32 scales."""
        return Quantized(_DOUBLED_VALUES[self.integers], np.exp2(self.scales - 127.0).astype(np.float32))

    def dequantized(self) -> Array:
        if self.encoding is Format.MXFP4:
            return self.doubled().dequantized() / 2
        blocks: Array = self.integers.reshape(*self.scales.shape, -1) * self.scales[..., None].astype(float)
        return (blocks if self.minima is None else blocks + self.minima[..., None]).reshape(self.integers.shape)

    def as_activations(self) -> Array:
        """Return these activations in the layout of kernels/quantized.cuh, which interleaves a block's halves."""
        by_block = self.integers.reshape(len(self.integers), -1, 2, 4, 8).transpose(1, 0, 3, 2, 4)
        return np.concatenate([by_block.ravel().view(np.int32), self.scales.T.ravel().view(np.int32)])

    def pack_on(self, device: Device) -> int:
        """Upload this matrix in a bundle's layout, pack it on the GPU, and return the packed matrix's address."""
        (outputs, inputs), stored = self.integers.shape, self.integers.view(np.uint8)
        if self.encoding.bits == 4:
            stored = (stored[:, 0::2] & 15 | stored[:, 1::2] << 4).astype(np.uint8)
        packed = device.allocate(packed_size(outputs, inputs, self.encoding))
        with device.temporary():
            sources = [to_device(device, each) for each in (stored, self.scales, self.minima) if each is not None]
            repack(device, sources, packed, (outputs, inputs), self.encoding, range(outputs))(device.stream)
        return packed


def expected_matmul(activations: Quantized, matrix: Quantized) -> Array:
    """Return the kernel's exact result, float32 [rows, outputs], by adding in the kernel's order.

    Each of eight warps adds its share of the blocks in order, and then the eight totals are added in order.
    """
    blocks, is_mxfp4 = activations.scales.shape[1], matrix.encoding is Format.MXFP4
    matrix = matrix.doubled() if is_mxfp4 else matrix
    result = np.zeros((len(activations.integers), len(matrix.integers)), np.float32)
    for begin, end in pairwise(warp * blocks // _WARPS for warp in range(_WARPS + 1)):
        total = np.zeros_like(result)
        for block in range(begin, end):
            terms, row_scales = _terms_of_block(activations, matrix, block), activations.scales[:, block, None]
            if len(terms) == 1 or is_mxfp4:
                for dots, coefficients in terms:
                    total = _fused_multiply_add(dots, row_scales * coefficients, total)
            else:
                block_sum = np.zeros_like(result)
                for dots, coefficients in terms:
                    block_sum = _fused_multiply_add(dots, coefficients, block_sum)
                total = _fused_multiply_add(block_sum.astype(float), row_scales, total)
        result += total / 2 if is_mxfp4 else total
    return result


def _terms_of_block(activations: Quantized, matrix: Quantized, block: int) -> list[tuple[Array, Array]]:
    """List the exact integer sums of a block of 64 inputs, each with the scales or minima that multiply it."""
    span = matrix.integers.shape[1] // matrix.scales.shape[1]  # the inputs that share a scale
    size, scaled, shifted = min(span, BLOCK), [], []
    for start in range(block * BLOCK, (block + 1) * BLOCK, size):
        left, right = (each.integers[:, start : start + size].astype(float) for each in (activations, matrix))
        scaled.append((left @ right.T, matrix.scales[:, start // span].astype(np.float32)))
        if matrix.minima is not None:
            shifted.append((left.sum(axis=1, keepdims=True), matrix.minima[:, start // span].astype(np.float32)))
    return scaled + shifted


def _fused_multiply_add(integers: Array, scales: Array, totals: Array) -> Array:
    """Return `integers * scales + totals`, rounded once to float32 as by `fmaf`.

    The multiplication is exact in float64, but the addition may not be. Rounding an inexact sum to the neighbour with
    an odd last bit keeps the second rounding, to float32, from going the wrong way.
    """
    products = integers * scales
    sums = products + totals
    errors = (products - (sums - (added := sums - products))) + (totals - added)
    is_even = sums.view(np.int64) % 2 == 0
    odd: Array = np.where(is_even & (errors != 0), np.nextafter(sums, np.copysign(np.inf, errors)), sums)
    return odd.astype(np.float32)


def fitting_tiles(matmul: Product, rows: int) -> list[str]:
    """Return every tile that can run this many rows, fast or not."""
    return [name for name, tile in tiles_of(matmul.formats).items() if tile.rows <= max(rows, GROUP_ROWS)]


def run_matmul(device: Device, operation: Product, tile: str, activations: Quantized, **tensors: Array | int) -> Array:
    """Run the matmul with this tile, and return its [rows, results]."""
    rows, chosen = len(activations.integers), device.tiles
    device.tiles = {operation.tuning_key(rows): tile}
    try:
        results = run_operation(device, operation, rows, {"quantized": activations.as_activations(), **tensors})
    finally:
        device.tiles = chosen
    return results["results"].reshape(rows, -1)


def matmul_error(device: Device) -> float:
    """Return 1 if any tile gets any bit wrong in a matmul with matrices of any formats, and otherwise 0."""
    generator, is_right = np.random.default_rng(0), True
    for formats, inputs, rows in product(_CHECKED_FORMATS, (3 * BLOCK, 41 * BLOCK), (1, 37)):
        matmul = Product(inputs, (80, 23)[: len(formats)], formats)
        shapes = zip(matmul.widths, matmul.formats, strict=True)
        matrices = [Quantized.random_matrix(generator, outputs, inputs, encoding) for outputs, encoding in shapes]
        activations = Quantized.random_activations(generator, rows, inputs)
        expected = np.concatenate([expected_matmul(activations, matrix) for matrix in matrices], axis=1)
        packed = {port: matrix.pack_on(device) for port, matrix in zip(("first", "second"), matrices, strict=False)}
        for tile in fitting_tiles(matmul, rows):
            found = run_matmul(device, matmul, tile, activations, **packed)
            is_right &= np.array_equal(found, expected)
    return float(not is_right)
