"""Pieces of graph that several lowerings share."""

from collections.abc import Sequence

import numpy as np

from treespec.core.layers import DecoderSpec, RopeSpec
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, Graph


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
