"""Multiplying by a quantized matrix in ONNX Runtime's own operators.

The weights file holds signed integers and float16 scales, as standard ONNX wants them. These operators want unsigned
integers and a scale for every block. ONNX Runtime folds the conversions when it loads the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, MICROSOFT, Graph
from treespec_export.quantization.rtn import block_for

_ZERO_POINT = 8  # what MatMulNBits subtracts from an int4


@dataclass(frozen=True)
class NBitsMatrix:
    """A quantized matrix as MatMulNBits takes it, or a stack of such matrices along a first axis.

    MatMulNBits takes an int4 weight as `scale * (integer - 8)`. With minima, that leaves an offset of
    `minimum + 8 * scale` for each block, which multiplies the sum of the block's inputs in a second, small product.
    The operator's zero points cannot stand in: they are whole numbers on its fast paths, and a scale may be zero.
    """

    graph: Graph
    dtype: ir.DataType
    outputs: int
    width: int
    bits: int
    block: int
    integers: ir.Value  # [outputs, blocks, bytes]
    scales: ir.Value  # [outputs, blocks]
    offsets: ir.Value | None  # [outputs, blocks]

    @classmethod
    def of(cls, graph: Graph, name: str, dtype: ir.DataType, count: int | None = None) -> "NBitsMatrix":
        """Describe a stored matrix, which with `count` is a stack of that many."""
        stored, offsets = graph.tensors[name], None
        outputs, width, bits = stored.shape[0] // (count or 1), stored.shape[1], 4 if stored.encoding == "int4" else 8
        block = stored.block if bits == 4 else block_for(width)
        assert block and stored.block
        shape = [*([count] if count else []), outputs, width // block]
        integers = unsigned_integers(graph, name, [*shape, block * bits // 8])
        scales = graph.scales(name, dtype, [*shape[:-1], width // stored.block])
        if stored.block != block:
            scales = graph.op("Expand", scales, graph.constant(shape))
        if stored.minima_offset is not None:
            minima = graph.cast(graph.external(f"{name}.minima", stored.minima_offset, HALF, shape), HALF, FLOAT)
            shifts = graph.op("Mul", graph.scales(name, FLOAT, shape), graph.scalar(_ZERO_POINT))
            offsets = graph.cast(graph.op("Add", minima, shifts), FLOAT, dtype)
        return cls(graph, dtype, outputs, width, bits, block, integers, scales, offsets)

    def select(self, index: ir.Value) -> "NBitsMatrix":
        """Return the matrix of a stack that the scalar `index` names."""

        def gather(stack: ir.Value) -> ir.Value:
            return self.graph.op("Gather", stack, index)

        offsets = self.offsets and gather(self.offsets)
        return replace(self, integers=gather(self.integers), scales=gather(self.scales), offsets=offsets)

    def multiply(self, inputs: ir.Value, accuracy_level: int = 0) -> ir.Value:
        """Multiply [tokens, width] or [1, tokens, width], in the matrix's `dtype`."""
        graph = self.graph
        layout = {"K": self.width, "N": self.outputs, "bits": self.bits, "block_size": self.block}
        product = graph.op(
            "MatMulNBits", inputs, self.integers, self.scales, domain=MICROSOFT, **layout, accuracy_level=accuracy_level
        )
        if self.offsets is None:
            return product
        blocks = graph.reshape(graph.cast(inputs, self.dtype, FLOAT), -1, self.width // self.block, self.block)
        sums, factor = graph.op("ReduceSum", blocks, graph.constant([2]), keepdims=0), 1
        if self.dtype == HALF:  # a sum could overflow, so the product takes the mean
            sums, factor = graph.cast(graph.op("Div", sums, graph.scalar(self.block)), FLOAT, HALF), self.block
        return graph.op("Add", product, graph.op("Gemm", sums, self.offsets, transB=1, alpha=float(factor)))


def unsigned_integers(graph: Graph, name: str, shape: Sequence[int]) -> ir.Value:
    """Return a quantized matrix's bytes, shifted to the unsigned range.

    Those with minima are unsigned already. They are copied all the same, so that the weights file never stays mapped.
    """
    stored = graph.tensors[name]
    sign_bits = 0 if stored.minima_offset is not None else 0x88 if stored.encoding == "int4" else 0x80
    integers = graph.external(name, stored.offset, ir.DataType.UINT8, shape)
    return graph.op("BitwiseXor", integers, graph.constant(sign_bits, np.uint8))
