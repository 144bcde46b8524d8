"""Formulas for the work of a forward pass in treespec's GPU kernels, to compare with what the simulated GPU counts."""

import math
from typing import NamedTuple

from treespec.bundle.schema import ModelDims

_QUANTIZED = 1 + 4 / 64  # bytes of an int8 activation, with its share of a scale
_LEAST_ROWS = 8  # that the tensor cores multiply by a matrix
_SPLITS = 8  # of the cache in attention, on the GPU that the tests simulate
_TILE_KEYS = 64  # slots that a split takes at a time, so a short cache leaves some splits empty


class KernelWork(NamedTuple):
    """What a pass in treespec's kernels does. Bytes are those read plus those written, as if no launch found any in L2.

    Tests hold these to counts under emulation.
    """

    launches: int
    product_bytes: float  # of everything but attention
    attention_bytes: float
    int8_operations: float


def kernel_work(shape: ModelDims, precision: str, rows: int, context: int) -> KernelWork:
    """Return the work of a pass that computes logits for all its `rows` tokens, after `context` cached tokens."""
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
        product_bytes=shape.matrices_size(precision, batch_size=rows) + routers + rows * row_bytes,
        attention_bytes=shape.layers * (2 * 2 * keys * (context + rows) + rows * attention_row),
        int8_operations=2 * max(rows * sum(shape.matrix_weights(1)), _LEAST_ROWS * sum(shape.matrix_weights(rows))),
    )
