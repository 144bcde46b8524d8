"""Pieces of graph that several lowerings share."""

from collections.abc import Sequence

import numpy as np

from treespec.bundle.schema import TARGET, Manifest
from treespec.core.layers import AttentionSpec, RopeSpec
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, Graph


class CacheTensors:
    """Declares each layer's KV cache as inputs and outputs of the graph, which the runtime binds to one address."""

    def __init__(self, graph: Graph, manifest: Manifest, part: str, dtype: ir.DataType, length: str) -> None:
        self._graph, self._manifest, self._dtype, self._length = graph, manifest, dtype, length
        self._spec = manifest.decoder(part)
        self._written: dict[int, Sequence[ir.Value]] = {}  # by layer

    def _shape(self, layer: int) -> list[int | str]:
        attention = self._spec.attention(layer)
        return [1, attention.kv_heads, self._length, attention.head_dim]

    def _suffix(self, layer: int) -> str:
        return f"{self._spec.part}{self._spec.cache_index(layer)}"

    def past(self, layer: int) -> list[ir.Value]:
        """Return the inputs that hold a layer's cached keys and values."""
        names = (f"past_{kind}.{self._suffix(layer)}" for kind in ("keys", "values"))
        return [self._graph.input(name, self._dtype, self._shape(layer)) for name in names]

    def shared(self, source: int) -> Sequence[ir.Value]:
        """Return the keys and values of one of the target model's layers, with any that this pass has written."""
        if self._spec.part == TARGET:
            return self._written[source]
        return CacheTensors(self._graph, self._manifest, TARGET, self._dtype, self._length).past(source)

    def present(self, layer: int, cache: Sequence[ir.Value]) -> None:
        """Make a layer's updated keys and values outputs of the graph."""
        self._written[layer] = cache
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


def attend_stepwise(
    graph: Graph, spec: AttentionSpec, inputs: Sequence[ir.Value], dtype: ir.DataType, sinks: ir.Value | None
) -> ir.Value:
    """Attend in plain operators, with the softmax in float32, where a fused operator cannot.

    `inputs` are the queries [1, kv_heads, group * tokens, head_dim], the keys and values [1, kv_heads, slots, head_dim]
    and the additive mask [1, 1, group * tokens, slots]. The result has the queries' shape.
    """
    op, (queries, keys, values, mask) = graph.op, inputs
    scale, mask = graph.cast(graph.scalar(spec.scale), FLOAT, dtype), graph.cast(mask, dtype, FLOAT)
    scores = op("MatMul", op("Mul", queries, scale), op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = graph.cast(scores, dtype, FLOAT)
    scores = op("Add", soft_cap(graph, scores, spec.softcap) if spec.softcap else scores, mask)
    weights = op("Softmax", scores, axis=3)
    if sinks:  # the slots' share of the softmax is the sigmoid of their log-sum-exp less the sink
        best_score, best_weight = (op("ReduceMax", each, graph.constant([3])) for each in (scores, weights))
        totals = graph.reshape(op("Sub", best_score, op("Log", best_weight)), spec.heads, -1)
        shares = op("Sigmoid", op("Sub", totals, graph.reshape(sinks, -1, 1)))
        weights = op("Mul", weights, graph.reshape(shares, 1, spec.kv_heads, -1, 1))
    if spec.committed_only:  # there may be no slot to attend to
        weights = op("Where", op("Less", mask, graph.scalar(0)), graph.scalar(0), weights)
    return op("MatMul", graph.cast(weights, FLOAT, dtype), values)


def split_heads(graph: Graph, packed: ir.Value, counts: Sequence[int], head_dim: int) -> Sequence[ir.Value]:
    """Split [1, tokens, width] into groups of heads: [1, count, tokens, head_dim] for each of the `counts`."""
    by_head = graph.op("Transpose", graph.reshape(packed, 1, -1, sum(counts), head_dim), perm=[0, 2, 1, 3])
    if len(counts) == 1:
        return [by_head]
    return graph.node("Split", by_head, graph.constant(counts), outputs=len(counts), axis=1)


def join_heads(graph: Graph, attended: ir.Value, spec: AttentionSpec) -> ir.Value:
    """Turn [1, kv_heads, group * tokens, head_dim] into [1, tokens, heads * head_dim]."""
    by_token = graph.op("Transpose", graph.reshape(attended, 1, spec.heads, -1, spec.head_dim), perm=[0, 2, 1, 3])
    return graph.reshape(by_token, 1, -1, spec.heads * spec.head_dim)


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
