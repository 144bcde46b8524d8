"""The decoder's operations for the three GPU backends.

Matrix products and attention run in fp16. The residual stream, the norms and the MLP's gate stay in fp32, since they
are where fp16 overflows, and cost next to nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from treespec.bundle import FloatType
from treespec_export.architecture import Architecture
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, Graph
from treespec_export.mixture import mixture
from treespec_export.operators import CacheTensors, packed_product, rotary_tables, rotated, soft_capped
from treespec_export.rope import Rope
from treespec_trt import plugin
from treespec_trt.attention import AttentionSettings
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS


class StandardLowering:
    """Standard operators alone, for TensorRT-RTX."""

    on_gpu = True

    def __init__(
        self, graph: Graph, architecture: Architecture, cache_type: FloatType, fp32_matrices: Collection[str]
    ) -> None:
        self._graph = graph
        self._architecture = architecture
        self._cache_type = HALF if cache_type == "fp16" else FLOAT
        self._cache = CacheTensors(graph, architecture, self._cache_type, "slots")
        self._fp32_matrices = fp32_matrices
        self._transposed: dict[ir.Value, ir.Value] = {}
        self._rotation = cache(self._rotation_of)

    def matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        graph, dtype = self._graph, FLOAT if name in self._fp32_matrices else HALF
        inputs = graph.cast(inputs, FLOAT, dtype)
        if graph.tensors[name].block is None:
            return graph.cast(self._product(inputs, graph.weight(name, dtype)), dtype, FLOAT)
        return graph.cast(self._quantised_product(inputs, name, dtype), dtype, FLOAT)

    def gated_matmul(self, inputs: ir.Value, name: str, gate: str) -> ir.Value | None:
        return None

    def _product(self, inputs: ir.Value, matrix: ir.Value) -> ir.Value:
        if matrix not in self._transposed:  # or an engine would hold a copy for each use
            self._transposed[matrix] = self._graph.op("Transpose", matrix, perm=[1, 0])
        return self._graph.op("MatMul", inputs, self._transposed[matrix])

    def _quantised_product(self, inputs: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
        graph, stored = self._graph, self._graph.tensors[name]
        assert stored.block
        outputs, width = stored.shape
        if stored.encoding == "int4":
            integer, scales, layout = (
                ir.DataType.INT4,
                [outputs, width // stored.block],
                {"axis": 1, "block_size": stored.block},
            )
        else:
            integer, scales, layout = ir.DataType.INT8, [outputs], {"axis": 0}
        integers = graph.external(name, stored.offset, integer, stored.shape)
        return self._product(
            inputs, graph.op("DequantizeLinear", integers, graph.scales(name, dtype, scales), **layout)
        )

    def joined_matmul(self, inputs: ir.Value, name: str, further: str) -> ir.Value | None:
        return None

    def experts(self, inputs: ir.Value, layer: str) -> ir.Value:
        """ONNX Runtime's alone, so the TensorRT backends are refused before they come here."""
        is_float = self._graph.tensors[name := f"{layer}.experts.down"].block is None
        dtype = FLOAT if is_float and name in self._fp32_matrices else HALF
        return mixture(self._graph, self._architecture, inputs, layer, dtype, weights_prepacked=0)

    def add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        graph, total = self._graph, self._graph.op("Add", residual, update)
        return total, graph.op("RMSNormalization", total, graph.weight(name), epsilon=self._architecture.norm_epsilon)

    def attention(self, layer: int, packed: ir.Value) -> ir.Value:
        graph, shape, dtype = self._graph, self._architecture.shape, self._cache_type
        queries, keys, values = self._by_head(packed, [shape.heads, shape.kv_heads, shape.kv_heads])
        queries, written = self._rotated(layer, queries), self._write(layer, keys, values)
        # A group's heads become further rows of one head. Left as heads, they make TensorRT copy the cache for each.
        group = shape.heads // shape.kv_heads
        name = "window_mask" if layer in self._architecture.sliding_layers else "mask"
        mask = graph.input(self._architecture.part + name, dtype, [1, 1, graph.rows(group), "slots"])
        attend = self._attend_with_cap if self._architecture.score_cap else self._attend
        attended = attend(graph.reshape(queries, 1, shape.kv_heads, -1, shape.head_dim), *written, mask)
        by_row = graph.op("Transpose", graph.reshape(attended, 1, shape.heads, -1, shape.head_dim), perm=[0, 2, 1, 3])
        return graph.cast(graph.reshape(by_row, 1, -1, shape.heads * shape.head_dim), dtype, FLOAT)

    def store(self, layer: int, packed: ir.Value) -> None:
        self._write(layer, *self._by_head(packed, [self._architecture.shape.kv_heads] * 2))

    def _by_head(self, packed: ir.Value, counts: list[int]) -> Sequence[ir.Value]:
        """[1, count, rows, head_dim] for each count."""
        graph, head_dim = self._graph, self._architecture.shape.head_dim
        heads = graph.reshape(graph.cast(packed, FLOAT, self._cache_type), 1, -1, sum(counts), head_dim)
        by_head = graph.op("Transpose", heads, perm=[0, 2, 1, 3])
        return graph.node("Split", by_head, graph.constant(counts), outputs=len(counts), axis=1)

    def _write(self, layer: int, keys: ir.Value, values: ir.Value) -> list[ir.Value]:
        return self._cache.write(
            layer, [self._rotated(layer, keys), values], self._graph.input("first_slot", INT64, [1])
        )

    def _attend(self, *inputs: ir.Value) -> ir.Value:
        """Over every slot, since TensorRT-RTX drops a valid length."""
        return self._graph.op("Attention", *inputs, scale=self._architecture.score_scale)

    def _attend_with_cap(self, *inputs: ir.Value) -> ir.Value:
        """In plain operators, since TensorRT-RTX rejects a soft cap."""
        graph, dtype, (queries, keys, values, mask) = self._graph, self._cache_type, inputs
        scale = graph.cast(graph.constant([self._architecture.score_scale], np.float32), FLOAT, dtype)
        scores = graph.op("MatMul", graph.op("Mul", queries, scale), graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = soft_capped(graph, graph.cast(scores, dtype, FLOAT), self._architecture.score_cap)
        weights = graph.op("Softmax", graph.op("Add", scores, graph.cast(mask, dtype, FLOAT)), axis=3)
        return graph.op("MatMul", graph.cast(weights, FLOAT, dtype), values)

    def _rotated(self, layer: int, heads: ir.Value) -> ir.Value:
        rope = self._architecture.ropes[layer]
        return rotated(self._graph, heads, rope, self._rotation(rope), self._architecture.shape.head_dim)

    def _rotation_of(self, rope: Rope) -> list[ir.Value]:
        graph, pairs = self._graph, len(rope.frequencies)
        tables = rotary_tables(graph, rope, graph.input("positions", INT32, ["rows"]))
        return [graph.reshape(graph.cast(table, FLOAT, self._cache_type), 1, -1, pairs) for table in tables]


class CudaLowering(StandardLowering):
    """For ONNX Runtime's CUDA provider, which would carry out DequantizeLinear in every pass."""

    def _quantised_product(self, inputs: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
        return packed_product(self._graph, inputs, name, dtype)

    def _attend(self, *inputs: ir.Value) -> ir.Value:
        used_slots = self._graph.input("used_slots", INT64, [1])
        return self._graph.op("Attention", *inputs, None, None, used_slots, scale=self._architecture.score_scale)


class PluginLowering(StandardLowering):
    """For TensorRT with the TreeAttention plugin, which is fp16 throughout."""

    def attention(self, layer: int, packed: ir.Value) -> ir.Value:
        *_, attended = self._plugin(layer, packed, attention_settings(self._architecture, layer))
        return self._graph.cast(attended, HALF, FLOAT)

    def store(self, layer: int, packed: ir.Value) -> None:
        self._plugin(layer, packed, replace(attention_settings(self._architecture, layer), heads=0))

    def _plugin(self, layer: int, packed: ir.Value, settings: AttentionSettings) -> Sequence[ir.Value]:
        graph = self._graph
        outputs = graph.node(
            plugin.NAME,
            graph.cast(packed, FLOAT, HALF),
            *self._cache.past(layer),
            graph.input("layout", INT32, [LAYOUT_WORDS]),
            graph.input("visible", INT32, ["rows", MASK_WORDS]),
            outputs=3 if settings.heads else 2,
            domain=plugin.NAMESPACE,
            plugin_namespace=plugin.NAMESPACE,
            plugin_version=plugin.VERSION,
            **{plugin.FIELD: settings.to_json()},
        )
        self._cache.present(layer, outputs[:2])
        return outputs


def attention_settings(architecture: Architecture, layer: int) -> AttentionSettings:
    """Raises a ValueError if the plugin cannot serve the model."""
    shape, rope = architecture.shape, architecture.ropes[layer]
    return AttentionSettings(
        shape.heads,
        shape.kv_heads,
        shape.head_dim,
        tuple(rope.frequencies.tolist()),
        rope.amplitude,
        architecture.score_scale,
        architecture.score_cap,
        architecture.window_of(layer),
    )


LOWERINGS: dict[str, type[StandardLowering]] = {
    "tensorrt": PluginLowering,
    "tensorrt-rtx": StandardLowering,
    "cuda": CudaLowering,
}
