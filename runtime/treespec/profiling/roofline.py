"""Estimating what a pass costs on a GPU from its data sheet, until it has been measured."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from treespec.bundle.manifest import ModelDims

# For a backend whose products are a library's, in fp16.
FORMULA = (
    "Not measured. Seconds = (max(weight bytes / bandwidth, 2 * weights * rows / flops) + max(cache bytes read / "
    "bandwidth, 4 * layers * heads * head_dim * slots read * rows / flops)) / 0.7 + 0.00002 * layers"
)
KERNELS_FORMULA = (
    "Not measured. Seconds = (max(weight and activation bytes / bandwidth, 2 * weights * max(rows, 8) / int8 rate) + "
    "max(attention's bytes / bandwidth, 4 * layers * heads * head_dim * slots read * rows / flops)) / 0.7 + "
    "0.0000025 * launches. The int8 rate is 4 * flops on GeForce, and else 2 * flops. The formulas for bytes and "
    "launches follow counts of treespec's kernels under emulation."
)

_EFFICIENCY = 0.7  # llama.cpp reaches 62-85% of a card's bandwidth
_LAUNCHES_PER_LAYER_S = 20e-6  # an assumed ten kernels of 2 µs
_LAUNCH_S = 2.5e-6  # assumed, for each of treespec's kernels

_QUANTIZED = 1 + 4 / 64  # bytes of an int8 activation, with its share of a scale
_LEAST_ROWS = 8  # that the tensor cores multiply by a matrix
_SPLITS = 8  # of the cache in attention. A card has up to 16, and a data sheet does not say how many
_TILE_KEYS = 64  # slots that a split takes at a time, so a short cache leaves some splits empty


class KernelWork(NamedTuple):
    """What a pass in treespec's kernels does. Bytes are those read plus those written, as if no launch found any in L2.

    Tests hold all but the operations of attention to counts under emulation.
    """

    launches: int
    product_bytes: float  # of everything but attention
    attention_bytes: float
    int8_operations: float
    fp16_operations: float


def kernel_work(shape: ModelDims, precision: str, rows: int, context: int) -> KernelWork:
    """Work it out for a pass that scores all its rows, after `context` cached tokens."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    packed, experts = queries + 2 * keys, shape.experts

    # Each of these is the bytes for one row. A tensor is written once and read once, and a float has 4 bytes.
    norm = (3 * 4 + 2 * _QUANTIZED) * hidden  # it reads the residual and an update, and writes their sum
    around_attention = 4 * packed + _QUANTIZED * queries + 4 * hidden
    middle = 2 * (4 + _QUANTIZED)  # for each number between an MLP's two products
    row_bytes = shape.layers * (2 * norm + around_attention + middle * shape.intermediate + 4 * hidden)
    row_bytes += norm + 2 * 4 * shape.vocab
    launches, routers = 10 * shape.layers + 5, 0  # the five are the embedding, a norm, the head and two to rank logits
    if experts:
        widths = experts.chosen * experts.width + experts.shared - shape.intermediate
        floats = 1 + experts.chosen + bool(experts.shared)  # the router's input, and each expert's result
        row_bytes += experts.layers * (middle * widths + 2 * 4 * hidden * floats)
        launches += experts.layers * (7 if experts.shared else 4)
        routers = 4 * experts.layers * experts.count * hidden

    parts = 1 + min(math.ceil(context / _TILE_KEYS), _SPLITS)  # each has a result in fp16 for every query
    attention_row = 4 * packed + 2 * 2 * keys + 2 * 2 * queries * (1 + parts) + _QUANTIZED * queries
    attention_row += 2 * 8 * shape.heads * (1 + _SPLITS)  # the parts' best scores and weights, of empty ones too
    return KernelWork(
        launches,
        product_bytes=shape.matrices_size(precision, rows=rows) + routers + rows * row_bytes,
        attention_bytes=shape.layers * (2 * 2 * keys * (context + rows) + rows * attention_row),
        int8_operations=2 * max(rows * sum(shape.matrix_weights(1)), _LEAST_ROWS * sum(shape.matrix_weights(rows))),
        fp16_operations=4 * shape.layers * queries * (context + rows) * rows,
    )


@dataclass(frozen=True)
class Roofline:
    gigabytes_per_second: float
    teraflops: float  # dense fp16 with fp32 accumulation

    def __post_init__(self) -> None:
        if not (self.gigabytes_per_second > 0 and self.teraflops > 0):
            raise ValueError("a roofline's figures must be above zero")

    def milliseconds(self, shape: ModelDims, precision: str, rows: int, slots_read: int) -> float:
        """Estimate a pass by FORMULA."""
        products = self._seconds(shape.matrices_size(precision, rows=rows), 2 * sum(shape.matrix_weights(1)) * rows)
        numbers = 2 * shape.layers * shape.head_dim * slots_read  # keys and values, for one head
        attention = self._seconds(2 * numbers * shape.kv_heads, 2 * numbers * shape.heads * rows)
        return round(1000 * ((products + attention) / _EFFICIENCY + shape.layers * _LAUNCHES_PER_LAYER_S), 3)

    def kernel_milliseconds(self, device: str, shape: ModelDims, precision: str, rows: int, context: int) -> float:
        """Estimate a pass in treespec's kernels by KERNELS_FORMULA, on the device of this name."""
        work = kernel_work(shape, precision, rows, context)
        # Tensor cores take int8 twice as fast as fp16. GeForce alone halves fp16's rate when it sums in fp32.
        products = self._seconds(work.product_bytes, work.int8_operations / (4 if "GeForce" in device else 2))
        attention = self._seconds(work.attention_bytes, work.fp16_operations)
        return round(1000 * ((products + attention) / _EFFICIENCY + work.launches * _LAUNCH_S), 3)

    def _seconds(self, size: float, operations: float) -> float:
        return max(size / (self.gigabytes_per_second * 1e9), operations / (self.teraflops * 1e12))
