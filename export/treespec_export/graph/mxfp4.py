"""Dequantizing MXFP4 experts exactly in standard ONNX operators, by table lookups."""

import numpy as np

from treespec_export.graph import ir
from treespec_export.graph.builder import INT32, Graph
from treespec_export.quantization.blocks import MXFP4_MAX_SCALE, MXFP4_PAIRS, MXFP4_UNIT_SCALE

_SCALES = np.exp2(np.arange(256).clip(max=MXFP4_MAX_SCALE) - float(MXFP4_UNIT_SCALE))  # by byte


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
            for table, stack in zip((MXFP4_PAIRS, _SCALES), self._stacks, strict=True)
        )
        return graph.reshape(op("Mul", values, scales), *self._shape)
