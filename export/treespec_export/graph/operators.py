"""Pieces of graph that several lowerings share."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from treespec.core.layers import DecoderSpec, RopeSpec
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, MICROSOFT, Graph
from treespec_export.quantization.rtn import block_for


class CacheTensors:
    """A layer's keys and values are inputs and outputs of the graph, which the runtime binds to one address."""

    def __init__(self, graph: Graph, spec: DecoderSpec, dtype: ir.DataType, length: str) -> None:
        self._graph, self._spec, self._dtype, self._length = graph, spec, dtype, length

    def _shape(self, layer: int) -> list[int | str]:
        attention = self._spec.layers[layer].attention
        return [1, attention.kv_heads, self._length, attention.head_dim]

    def past(self, layer: int) -> list[ir.Value]:
        names = (f"past_{kind}.{self._spec.part}{layer}" for kind in ("keys", "values"))
        return [self._graph.input(name, self._dtype, self._shape(layer)) for name in names]

    def present(self, layer: int, cache: Sequence[ir.Value]) -> None:
        for kind, present in zip(("keys", "values"), cache, strict=True):
            self._graph.output(present, f"present_{kind}.{self._spec.part}{layer}", self._dtype, self._shape(layer))

    def write(self, layer: int, keys_and_values: Sequence[ir.Value], first_slot: ir.Value) -> list[ir.Value]:
        """They are [1, kv_heads, rows, head_dim]. Return the whole cache."""
        pairs = zip(self.past(layer), keys_and_values, strict=True)
        cache = [self._graph.op("TensorScatter", past, new, first_slot, axis=2) for past, new in pairs]
        self.present(layer, cache)
        return cache


def rotary_tables(graph: Graph, rope: RopeSpec, positions: ir.Value) -> list[ir.Value]:
    """Cosines and sines, float32 [rows, pairs]."""
    column = graph.reshape(graph.op("Cast", positions, to=FLOAT), -1, 1)
    angles = graph.op("Mul", column, graph.constant(rope.frequencies, np.float32))
    factor = graph.constant(rope.attention_factor, np.float32)
    return [graph.op("Mul", graph.op(wave, angles), factor) for wave in ("Cos", "Sin")]


def silu(graph: Graph, value: ir.Value) -> ir.Value:
    return graph.op("Mul", value, graph.op("Sigmoid", value))


def gelu(graph: Graph, value: ir.Value) -> ir.Value:
    return graph.op("Gelu", value, approximate="tanh")


def soft_capped(graph: Graph, value: ir.Value, cap: float) -> ir.Value:
    """Of float32."""
    bound = graph.constant([cap], np.float32)
    return graph.op("Mul", graph.op("Tanh", graph.op("Div", value, bound)), bound)


def rotated(
    graph: Graph, heads: ir.Value, rope: RopeSpec, tables: Sequence[ir.Value], head_dim: int, **layout: int
) -> ir.Value:
    width = 2 * len(rope.frequencies)
    partial = {"rotary_embedding_dim": width} if width < head_dim else {}
    return graph.op("RotaryEmbedding", heads, *tables, **partial, **layout) if width else heads


def lookup(graph: Graph, name: str, tokens: ir.Value) -> ir.Value:
    """The rows of a stored table for int32 [count] tokens, in float32. Only they are widened."""
    stored, op = graph.tensors[name], graph.op
    rows, width = stored.shape
    if stored.block is None:
        dtype = HALF if stored.encoding == "fp16" else FLOAT
        return graph.cast(op("Gather", graph.weight(name, dtype), tokens), dtype, FLOAT)
    # TensorRT lets nothing but DequantizeLinear read int8 constants. So four are read as one word, and taken apart.
    # It also refuses two views from one address, as a tied head would make, so this one begins a row early.
    table = graph.external(name, stored.offset - width, INT32, [rows + 1, width // 4, 1])
    words = op("Gather", table, op("Add", tokens, graph.constant([1], np.int32)))
    positive = op("Add", graph.cast(words, INT32, INT64), graph.constant([[[1 << 32]]]))
    shifted, base = op("Div", positive, graph.constant([[256 ** np.arange(4)]])), graph.constant([[[256]]])
    signed = op("Sub", shifted, op("Mul", base, op("Div", op("Add", shifted, graph.constant([[[128]]])), base)))
    scales = graph.cast(op("Gather", graph.scales(name, HALF, [rows, 1]), tokens), HALF, FLOAT)
    return op("Mul", graph.reshape(graph.cast(signed, INT64, FLOAT), -1, width), scales)


def offset_integers(graph: Graph, name: str, shape: Sequence[int]) -> ir.Value:
    """A quantised matrix's bytes in that shape, unsigned as ONNX Runtime's own operators take them."""
    stored = graph.tensors[name]
    signed = graph.external(name, stored.offset, ir.DataType.UINT8, shape)
    return graph.op("BitwiseXor", signed, graph.constant(0x88 if stored.encoding == "int4" else 0x80, np.uint8))


def packed_product(graph: Graph, inputs: ir.Value, name: str, dtype: ir.DataType, accuracy_level: int = 0) -> ir.Value:
    """The product with a quantised matrix, by ONNX Runtime's MatMulNBits."""
    stored = graph.tensors[name]
    (outputs, width), bits = stored.shape, {"int4": 4, "int8": 8}[stored.encoding]
    block = block_for(width)
    assert block and stored.block
    blocks = width // block
    # The file holds signed integers and float16 scales, as standard ONNX wants them. MatMulNBits wants offset
    # integers and a scale for every block. ONNX Runtime folds these conversions when it loads the graph.
    integers = offset_integers(graph, name, [outputs, blocks, block * bits // 8])
    scales = graph.scales(name, dtype, [outputs, width // stored.block])
    if stored.block != block:
        scales = graph.op("Expand", scales, graph.constant([outputs, blocks]))
    layout = {"K": width, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": accuracy_level}
    return graph.op("MatMulNBits", inputs, integers, scales, domain=MICROSOFT, **layout)
