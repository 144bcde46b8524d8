"""Pieces of graph that several lowerings share."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from treespec.core.layers import DecoderSpec, RopeSpec
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, MICROSOFT, Graph
from treespec_export.quantization.rtn import block_for


class CacheTensors:
    """Declares each layer's KV cache as inputs and outputs of the graph, which the runtime binds to one address."""

    def __init__(self, graph: Graph, spec: DecoderSpec, dtype: ir.DataType, length: str) -> None:
        self._graph, self._spec, self._dtype, self._length = graph, spec, dtype, length

    def _shape(self, layer: int) -> list[int | str]:
        attention = self._spec.attention(layer)
        return [1, attention.kv_heads, self._length, attention.head_dim]

    def _suffix(self, layer: int) -> str:
        return f"{self._spec.part}{self._spec.cache_index(layer)}"

    def past(self, layer: int) -> list[ir.Value]:
        """Return the inputs that hold a layer's cached keys and values."""
        names = (f"past_{kind}.{self._suffix(layer)}" for kind in ("keys", "values"))
        return [self._graph.input(name, self._dtype, self._shape(layer)) for name in names]

    def present(self, layer: int, cache: Sequence[ir.Value]) -> None:
        """Make a layer's updated keys and values outputs of the graph."""
        for kind, present in zip(("keys", "values"), cache, strict=True):
            self._graph.output(present, f"present_{kind}.{self._suffix(layer)}", self._dtype, self._shape(layer))

    def write(self, layer: int, keys_and_values: Sequence[ir.Value], first_slot: ir.Value) -> list[ir.Value]:
        """Write new keys and values [1, kv_heads, tokens, head_dim] from `first_slot` on. Return the whole cache."""
        pairs = zip(self.past(layer), keys_and_values, strict=True)
        cache = [self._graph.op("TensorScatter", past, new, first_slot, axis=2) for past, new in pairs]
        self.present(layer, cache)
        return cache


def rotary_tables(graph: Graph, rope: RopeSpec, positions: ir.Value) -> list[ir.Value]:
    """Return the cosines and sines for these positions, each float32 [tokens, pairs]."""
    column = graph.reshape(graph.op("Cast", positions, to=FLOAT), -1, 1)
    angles = graph.op("Mul", column, graph.constant(rope.frequencies, np.float32))
    factor = graph.constant(rope.attention_factor, np.float32)
    return [graph.op("Mul", graph.op(wave, angles), factor) for wave in ("Cos", "Sin")]


def silu(graph: Graph, value: ir.Value) -> ir.Value:
    return graph.op("Mul", value, graph.op("Sigmoid", value))


def softplus(graph: Graph, value: ir.Value) -> ir.Value:
    """Return log(1 + exp(value)). It is spelled out because a backend's Softplus need not guard against overflow."""
    small = graph.op("Exp", graph.op("Neg", graph.op("Abs", value)))
    return graph.op("Add", graph.op("Relu", value), graph.op("Log", graph.op("Add", small, graph.scalar(1))))


def gelu(graph: Graph, value: ir.Value) -> ir.Value:
    return graph.op("Gelu", value, approximate="tanh")


def soft_cap(graph: Graph, value: ir.Value, cap: float) -> ir.Value:
    """Return cap * tanh(value / cap), for a float32 value."""
    bound = graph.scalar(cap)
    return graph.op("Mul", graph.op("Tanh", graph.op("Div", value, bound)), bound)


def apply_rope(
    graph: Graph, heads: ir.Value, rope: RopeSpec, tables: Sequence[ir.Value], head_dim: int, **layout: int
) -> ir.Value:
    """Rotate the heads by the cosines and sines in `tables`. A layer without RoPE gets its heads back unchanged."""
    width = 2 * len(rope.frequencies)
    partial = {"rotary_embedding_dim": width} if width < head_dim else {}
    return graph.op("RotaryEmbedding", heads, *tables, **partial, **layout) if width else heads


def lookup(graph: Graph, name: str, tokens: ir.Value) -> ir.Value:
    """Return a stored table's rows for int32 [count] tokens, in float32. Only those rows are dequantized."""
    stored, op = graph.tensors[name], graph.op
    rows, width = stored.shape
    if stored.block is None:
        dtype = HALF if stored.encoding == "fp16" else FLOAT
        return graph.cast(op("Gather", graph.weight(name, dtype), tokens), dtype, FLOAT)
    # TensorRT lets only DequantizeLinear read int8 constants, so four values are gathered as one int32 and unpacked.
    # TensorRT also refuses two initializers at one offset, which a tied head would cause, so this view starts one
    # row early and the token ids are raised by one.
    table = graph.external(name, stored.offset - width, INT32, [rows + 1, width // 4, 1])
    words = op("Gather", table, op("Add", tokens, graph.constant([1], np.int32)))
    positive = op("Add", graph.cast(words, INT32, INT64), graph.constant([[[1 << 32]]]))
    shifted, base = op("Div", positive, graph.constant([[256 ** np.arange(4)]])), graph.constant([[[256]]])
    signed = op("Sub", shifted, op("Mul", base, op("Div", op("Add", shifted, graph.constant([[[128]]])), base)))
    scales = graph.cast(op("Gather", graph.scales(name, HALF, [rows, 1]), tokens), HALF, FLOAT)
    return op("Mul", graph.reshape(graph.cast(signed, INT64, FLOAT), -1, width), scales)


def unsigned_integers(graph: Graph, name: str, shape: Sequence[int]) -> ir.Value:
    """Return a quantized matrix's bytes, shifted to the unsigned range that ONNX Runtime's own operators take.

    Those with minima are unsigned already. They are copied all the same, so that the weights file never stays mapped.
    """
    stored = graph.tensors[name]
    sign_bits = 0 if stored.minima_offset is not None else 0x88 if stored.encoding == "int4" else 0x80
    integers = graph.external(name, stored.offset, ir.DataType.UINT8, shape)
    return graph.op("BitwiseXor", integers, graph.constant(sign_bits, np.uint8))


def matmul_nbits(graph: Graph, inputs: ir.Value, name: str, dtype: ir.DataType, accuracy_level: int = 0) -> ir.Value:
    """Multiply [tokens, width] or [1, tokens, width] by a quantized matrix, with ONNX Runtime's MatMulNBits."""
    stored = graph.tensors[name]
    (outputs, width), bits = stored.shape, {"int4": 4, "int8": 8}[stored.encoding]
    block = stored.block if bits == 4 else block_for(width)
    assert block and stored.block
    blocks = width // block
    # The file holds signed integers and float16 scales, as standard ONNX wants them. MatMulNBits wants unsigned
    # integers and a scale for every block. ONNX Runtime folds these conversions when it loads the graph.
    integers = unsigned_integers(graph, name, [outputs, blocks, block * bits // 8])
    scales = graph.scales(name, dtype, [outputs, width // stored.block])
    if stored.block != block:
        scales = graph.op("Expand", scales, graph.constant([outputs, blocks]))
    layout = {"K": width, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": accuracy_level}
    product = graph.op("MatMulNBits", inputs, integers, scales, domain=MICROSOFT, **layout)
    if stored.minima_offset is None:
        return product
    return graph.op("Add", product, _multiply_by_offsets(graph, inputs, name, dtype))


def _multiply_by_offsets(graph: Graph, inputs: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
    """Return [tokens, outputs]: what MatMulNBits leaves out for a matrix that has minima.

    MatMulNBits takes a weight as `scale * (integer - 8)`, which leaves the offset `minimum + 8 * scale` for each block.
    Its zero points cannot stand in: they are whole numbers on its fast paths, and a scale may be zero.
    """
    stored, op = graph.tensors[name], graph.op
    assert stored.block and stored.minima_offset is not None
    shape = [stored.shape[0], stored.shape[1] // stored.block]
    minima = graph.cast(graph.external(f"{name}.minima", stored.minima_offset, HALF, shape), HALF, FLOAT)
    offsets = op("Add", minima, op("Mul", graph.scales(name, FLOAT, shape), graph.scalar(8)))
    # A block's sum could overflow fp16, so the inputs are averaged, and the offsets are multiplied by the block's size.
    offsets = graph.cast(op("Transpose", op("Mul", offsets, graph.scalar(stored.block)), perm=[1, 0]), FLOAT, dtype)
    means = op("ReduceMean", graph.reshape(inputs, -1, shape[1], stored.block), graph.constant([2]), keepdims=0)
    return op("MatMul", means, offsets)
