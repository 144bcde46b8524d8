"""Checks the matmul kernel against NumPy. The order of the kernel's sums is fixed, so every bit must match."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from treespec_trt.arrays import Array, run_operation, to_device
from treespec_trt.driver import Device
from treespec_trt.matmul import GROUP_ROWS, TILES, Product
from treespec_trt.packing import BLOCK, packed_size, repack

_WARPS = 8


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix or quantized activations: integers, and the scales that multiply them."""

    integers: Array  # int8 [rows, inputs]
    scales: Array  # [rows, blocks], or for an int8 matrix [rows, 1]; fp16 for a matrix, and fp32 for activations
    bits: int = 8

    @classmethod
    def random_matrix(cls, generator: np.random.Generator, outputs: int, inputs: int, bits: int) -> "Quantized":
        lowest, highest = (-8, 7) if bits == 4 else (-127, 127)
        integers = generator.integers(lowest, highest, (outputs, inputs), np.int8, endpoint=True)
        scales = generator.uniform(0.5, 2, (outputs, inputs // BLOCK if bits == 4 else 1)) / (highest * inputs**0.5)
        return cls(integers, scales.astype(np.float16), bits)

    @classmethod
    def random_activations(cls, generator: np.random.Generator, rows: int, inputs: int) -> "Quantized":
        integers = generator.integers(-127, 127, (rows, inputs), np.int8, endpoint=True)
        return cls(integers, (generator.uniform(0.5, 2, (rows, inputs // BLOCK)) / 127).astype(np.float32))

    def __getitem__(self, rows: Array | slice) -> "Quantized":
        return Quantized(self.integers[rows], self.scales[rows], self.bits)

    def dequantized(self) -> Array:
        blocks: Array = self.integers.reshape(*self.scales.shape, -1) * self.scales[..., None].astype(float)
        return blocks.reshape(self.integers.shape)

    def as_activations(self) -> Array:
        """Return these activations in the layout of kernels/quantized.cuh."""
        by_block = self.integers.reshape(len(self.integers), -1, BLOCK).swapaxes(0, 1)
        return np.concatenate([by_block.ravel().view(np.int32), self.scales.T.ravel().view(np.int32)])

    def pack_on(self, device: Device) -> int:
        """Upload this matrix in a bundle's layout, pack it on the GPU, and return the packed matrix's address."""
        (outputs, inputs), stored = self.integers.shape, self.integers.view(np.uint8)
        if self.bits == 4:
            stored = (stored[:, 0::2] & 15 | stored[:, 1::2] << 4).astype(np.uint8)
        packed = device.allocate(packed_size(outputs, inputs, self.bits))
        with device.temporary():
            sources = to_device(device, stored), to_device(device, self.scales)
            repack(device, *sources, packed, (outputs, inputs), self.bits, range(outputs))(device.stream)
        return packed


def expected_matmul(activations: Quantized, matrix: Quantized) -> Array:
    """Return the kernel's exact result, float32 [rows, outputs], by adding in the kernel's order.

    Each of eight warps adds its share of the blocks in order, and then the eight totals are added in order.
    """
    blocks = activations.scales.shape[1]
    scales = np.broadcast_to(matrix.scales.astype(np.float32), (len(matrix.scales), blocks))
    result = np.zeros((len(activations.integers), len(matrix.integers)), np.float32)
    for begin, end in pairwise(warp * blocks // _WARPS for warp in range(_WARPS + 1)):
        total = np.zeros_like(result)
        for block in range(begin, end):
            left, right = (each.integers[:, block * BLOCK :][:, :BLOCK].astype(float) for each in (activations, matrix))
            total = _fused_multiply_add(left @ right.T, activations.scales[:, block, None] * scales[:, block], total)
        result += total
    return result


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


def fitting_tiles(rows: int) -> list[str]:
    """Return every tile that can run this many rows, fast or not."""
    return [name for name, tile in TILES.items() if tile.rows == GROUP_ROWS or tile.rows <= rows]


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
    """Return 1 if any tile gets any bit wrong in a matmul with an int4 and an int8 matrix, and otherwise 0."""
    generator, is_right = np.random.default_rng(0), True
    for inputs, rows in product((3 * BLOCK, 41 * BLOCK), (1, 37)):
        matrices = [Quantized.random_matrix(generator, outputs, inputs, bits) for outputs, bits in ((80, 4), (23, 8))]
        activations = Quantized.random_activations(generator, rows, inputs)
        expected = np.concatenate([expected_matmul(activations, matrix) for matrix in matrices], axis=1)
        first, second = (matrix.pack_on(device) for matrix in matrices)
        for tile in fitting_tiles(rows):
            found = run_matmul(device, Product(inputs, (80, 23), (4, 8)), tile, activations, first=first, second=second)
            is_right &= np.array_equal(found, expected)
    return float(not is_right)
