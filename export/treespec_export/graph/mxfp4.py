"""Dequantizing MXFP4 experts exactly, by table lookups, in NumPy and in standard ONNX operators."""

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats
from treespec_export.graph import ir
from treespec_export.graph.builder import INT32, Graph

_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)  # by nibble
_PAIRS = np.stack([np.tile(_VALUES, 16), _VALUES.repeat(16)], axis=1)  # by byte, the low nibble first
_SCALES = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(np.float32)  # by byte. The last is no number


def dequantize(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Floats:
    """Return the weights [rows, inputs] of `codes` [rows, inputs / 2] and `scales` [rows, blocks]."""
    weights: Floats = _PAIRS.take(codes, axis=0).reshape(*scales.shape, -1)
    weights *= _SCALES[scales][..., None]
    return weights.reshape(len(codes), -1)


class Mxfp4Stack:
    """A layer's stack of matrices in a graph. It stays four bits wide, and only a chosen expert is widened."""

    def __init__(self, graph: Graph, name: str, count: int) -> None:
        stored, uint8 = graph.tensors[name], ir.DataType.UINT8
        assert stored.block and stored.scales_offset is not None
        self._graph, self._shape = graph, (stored.shape[0] // count, stored.shape[1])
        blocks = [count, self._shape[0], stored.shape[1] // stored.block]
        mapped = (
            graph.external(name, stored.offset, uint8, [*blocks, stored.block // 2]),
            graph.external(f"{name}.scales", stored.scales_offset, uint8, [*blocks, 1, 1]),
        )
        # The bytes are copied as the graph is loaded, so that the weights file never stays mapped.
        self._stacks = [graph.op("BitwiseXor", each, graph.constant(0, np.uint8)) for each in mapped]

    def dequantize(self, expert: ir.Value) -> ir.Value:
        """Return the float32 matrix that the scalar `expert` names."""
        graph, op = self._graph, self._graph.op
        values, scales = (
            op("Gather", graph.constant(table, np.float32), op("Cast", op("Gather", stack, expert), to=INT32))
            for table, stack in zip((_PAIRS, _SCALES), self._stacks, strict=True)
        )
        return graph.reshape(op("Mul", values, scales), *self._shape)
