"""The decoder's operations in the stock operators of ONNX Runtime's CPU provider.

Fused operators are used wherever they exist. Streaming the weights evicts everything else from the processor's caches,
so even a trivial node costs about 10 µs.
"""

from functools import cache, cached_property

import numpy as np

from treespec.bundle.schema import Manifest
from treespec.core.layers import RopeSpec
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, INT32, INT64, MICROSOFT, Graph
from treespec_export.graph.lowering.standard import OnnxLowering
from treespec_export.graph.moe import add_mixture
from treespec_export.graph.operators import (
    CacheTensors,
    apply_rope,
    attend_stepwise,
    join_heads,
    rotary_tables,
    split_heads,
)
from treespec_export.graph.quantized_matmul import NBitsMatrix


class CpuLowering(OnnxLowering):
    """Lowers one part to ONNX Runtime's own CPU operators, with a float32 KV cache."""

    on_gpu = False
    accuracy_level = 4  # makes MatMulNBits and QMoE round their activations to int8

    def __init__(self, graph: Graph, manifest: Manifest, part: str) -> None:
        super().__init__(graph, manifest, part)
        self._cache = CacheTensors(graph, manifest, part, FLOAT, "capacity")
        self._shared_slots = cache(self._slice_shared_cache)
        self._rope_tables = cache(self._make_rope_tables)

    @property
    def _used_slots(self) -> ir.Value:
        """The number of KV cache slots that are in use once this forward pass has written its tokens."""
        return self._graph.input("slots", INT32, [1])

    @cached_property
    def _last_slot(self) -> ir.Value:
        return self._graph.op("Sub", self._used_slots, self._graph.constant([1], np.int32))

    @cached_property
    def _first_slot(self) -> ir.Value:
        num_tokens = self._graph.op("Shape", self._graph.input("positions", INT64, ["rows"]))
        return self._graph.op("Sub", self._graph.op("Cast", self._used_slots, to=INT64), num_tokens)

    def _make_rope_tables(self, rope: RopeSpec) -> list[ir.Value]:
        """Return cosines and sines [slots, pairs], and each token's index in them [1, tokens].

        GroupQueryAttention expects tables that are indexed by position, but with an empty cache it ignores the indices
        and uses 0, 1, 2, ... Tables that hold the tokens' angles in batch order are right in both cases, and put no
        limit on the context.
        """
        graph = self._graph
        positions = graph.input("positions", INT64, ["rows"])
        # GroupQueryAttention requires the tables to have a row for each slot.
        padding = graph.op("Concat", graph.constant([0, 0]), self._first_slot, graph.constant([0]), axis=0)
        tables = [graph.op("Pad", table, padding) for table in rotary_tables(graph, rope, positions)]
        indices = graph.op(
            "Range", graph.constant(0), graph.op("Squeeze", graph.op("Shape", positions)), graph.constant(1)
        )
        return [*tables, graph.reshape(indices, 1, -1)]

    def _matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        if self._graph.tensors[name].block is None:
            return self._graph.op("FusedMatMul", inputs, self._graph.weight(name), domain=MICROSOFT, transB=1)
        return NBitsMatrix.of(self._graph, name, FLOAT).multiply(inputs, self.accuracy_level)

    def _mixture(self, inputs: ir.Value, layer: int, router_inputs: ir.Value) -> ir.Value:
        level = self.accuracy_level
        return add_mixture(self._graph, self._spec, inputs, router_inputs, layer, FLOAT, accuracy_level=level)

    def _add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        normed, mean, inverse_deviation, total = self._graph.node(
            "SkipSimplifiedLayerNormalization",
            residual,
            update,
            self._graph.weight(name),
            outputs=4,
            domain=MICROSOFT,
            epsilon=self._spec.norm_epsilon,
        )
        mean.name = inverse_deviation.name = ""  # these optional outputs are only for training
        return total, normed

    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        graph, spec = self._graph, self._spec.attention(layer)
        mask, rope = graph.input(self._mask_name(layer), FLOAT, [1, 1, "rows", "slots"]), spec.rope
        if spec.kv_source is not None:
            return self._attend_to_shared(layer, packed, mask)
        pairs = len(rope.frequencies)
        fuses_rope = pairs and pairs % 8 == spec.head_dim % 16 == 0  # the operator's own RoPE supports only these sizes
        attended, *written = graph.node(
            "GroupQueryAttention",
            packed if fuses_rope or not pairs else self._apply_rope(layer, packed),
            None,
            None,
            *self._cache.past(layer),
            self._last_slot,
            self._used_slots,
            *(self._rope_tables(rope) if fuses_rope else [None] * 3),
            mask,
            self._sinks(layer),
            outputs=3,
            domain=MICROSOFT,
            num_heads=spec.heads,
            kv_num_heads=spec.kv_heads,
            do_rotary=int(fuses_rope),
            scale=spec.scale,
            softcap=spec.softcap,
            **({} if spec.causal else {"causal": 0}),
        )
        self._cache.present(layer, written)
        return attended

    def _attend_to_shared(self, layer: int, queries: ir.Value, mask: ir.Value) -> ir.Value:
        """Attend to another layer's KV cache. GroupQueryAttention cannot, since it always writes its cache."""
        graph, spec = self._graph, self._spec.attention(layer)
        (queries,) = split_heads(graph, queries, [spec.heads], spec.head_dim)
        queries = apply_rope(graph, queries, spec.rope, self._rope_tables(spec.rope), spec.head_dim)
        inputs = (
            graph.reshape(queries, 1, spec.kv_heads, -1, spec.head_dim),
            *self._shared_slots(spec.kv_source),
            graph.op("Tile", mask, graph.constant([1, 1, spec.heads // spec.kv_heads, 1])),
        )
        return join_heads(graph, attend_stepwise(graph, spec, inputs, FLOAT, self._sinks(layer)), spec)

    def _slice_shared_cache(self, source: int) -> list[ir.Value]:
        used = self._graph.cast(self._used_slots, INT32, INT64)
        return [self._graph.slice(whole, 2, 0, used) for whole in self._cache.shared(source)]

    def _store_kv(self, layer: int, packed: ir.Value) -> None:
        graph, spec = self._graph, self._spec.attention(layer)
        keys, values = split_heads(graph, packed, [spec.kv_heads] * 2, spec.head_dim)
        self._cache.write(
            layer,
            [apply_rope(graph, keys, spec.rope, self._rope_tables(spec.rope), spec.head_dim), values],
            self._first_slot,
        )

    def _apply_rope(self, layer: int, packed: ir.Value) -> ir.Value:
        """Rotate the queries and keys in a separate node, for sizes that GroupQueryAttention cannot rotate itself."""
        graph, spec = self._graph, self._spec.attention(layer)
        heads = spec.heads + spec.kv_heads
        widths = graph.constant([heads * spec.head_dim, spec.kv_heads * spec.head_dim])
        queries_and_keys, values = graph.node("Split", packed, widths, outputs=2, axis=2)
        rotated = apply_rope(
            graph, queries_and_keys, spec.rope, self._rope_tables(spec.rope), spec.head_dim, num_heads=heads
        )
        return graph.op("Concat", rotated, values, axis=2)
