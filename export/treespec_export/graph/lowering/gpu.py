"""The decoder's operations in ONNX, for the GPU backends that do not run the whole model in treespec's kernels.

Matrix products and attention run in fp16. The residual stream, the norms and the MLP's gate stay in fp32, since they
are where fp16 overflows, and cost next to nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from treespec.backends.masks import mask_spec
from treespec.bundle.schema import FloatType, Manifest
from treespec.core.layers import AttentionSpec, RopeSpec
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, INT32, INT64, Graph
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
from treespec_trt.attention import AttentionSettings
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS
from treespec_trt.plugin_node import NAMESPACE, SETTINGS_FIELD, TREE_ATTENTION, VERSION

_MAX_FUSED_HEAD_DIM = 256  # where the GPU backends' fused attention kernels end


class StandardLowering(OnnxLowering):
    """Lowers one part to standard ONNX operators alone, for TensorRT-RTX."""

    on_gpu = True
    scatters_logs = False  # TensorRT-RTX 1.7's compiler crashes on a log's TensorScatter among those of the KV cache

    def __init__(
        self, graph: Graph, manifest: Manifest, part: str, cache_type: FloatType, fp32_matrices: Collection[str]
    ) -> None:
        super().__init__(graph, manifest, part)
        self._cache_type = HALF if cache_type == "fp16" else FLOAT
        self._cache = CacheTensors(graph, manifest, part, self._cache_type, "slots")
        self._fp32_matrices = fp32_matrices
        self._transposed: dict[ir.Value, ir.Value] = {}
        self._rope_tables, self._masks = cache(self._make_rope_tables), cache(self._make_mask)

    def _matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        graph, dtype = self._graph, FLOAT if name in self._fp32_matrices else HALF
        inputs = graph.cast(inputs, FLOAT, dtype)
        if graph.tensors[name].block is None:
            return graph.cast(self._matmul_transposed(inputs, graph.weight(name, dtype)), dtype, FLOAT)
        return graph.cast(self._quantized_matmul(inputs, name, dtype), dtype, FLOAT)

    def _matmul_transposed(self, inputs: ir.Value, matrix: ir.Value) -> ir.Value:
        if matrix not in self._transposed:  # an engine would hold a copy of the matrix for each Transpose node
            self._transposed[matrix] = self._graph.op("Transpose", matrix, perm=[1, 0])
        return self._graph.op("MatMul", inputs, self._transposed[matrix])

    def _quantized_matmul(self, inputs: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
        graph, stored = self._graph, self._graph.tensors[name]
        assert stored.block
        outputs, width = stored.shape
        if stored.encoding == "int4":
            integer, scales = ir.DataType.INT4, [outputs, width // stored.block]
            layout = {"axis": 1, "block_size": stored.block}
        else:
            integer, scales, layout = ir.DataType.INT8, [outputs], {"axis": 0}
        integers = graph.external(name, stored.offset, integer, stored.shape)
        return self._matmul_transposed(
            inputs, graph.op("DequantizeLinear", integers, graph.scales(name, dtype, scales), **layout)
        )

    def _mixture(self, inputs: ir.Value, layer: int, router_inputs: ir.Value) -> ir.Value:
        """Add ONNX Runtime's MoE operator. Only the cuda backend gets here, since these TensorRT graphs refuse MoE."""
        is_float = self._graph.tensors[name := self._spec.tensor(layer, "experts.down")].block is None
        dtype = FLOAT if is_float and name in self._fp32_matrices else HALF
        return add_mixture(self._graph, self._spec, inputs, router_inputs, layer, dtype, weights_prepacked=0)

    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        graph, spec, dtype = self._graph, self._spec.attention(layer), self._cache_type
        if spec.kv_source is None:
            queries, keys, values = self._split_heads(layer, packed, [spec.heads, spec.kv_heads, spec.kv_heads])
            queries, cached = self._apply_rope(layer, queries), self._write_cache(layer, keys, values)
        else:
            queries = self._apply_rope(layer, *self._split_heads(layer, packed, [spec.heads]))
            cached = self._cache.shared(spec.kv_source)
        # The query heads that share a KV head are folded into the token axis. Otherwise TensorRT would copy the KV
        # cache for each of them.
        mask = self._masks(self._mask_name(layer), spec.heads // spec.kv_heads)
        inputs = graph.reshape(queries, 1, spec.kv_heads, -1, spec.head_dim), *cached, mask
        # TensorRT-RTX rejects a soft cap on its Attention, and the operator has no sinks.
        if spec.softcap or spec.sinks or spec.committed_only or spec.head_dim > _MAX_FUSED_HEAD_DIM:
            attended = attend_stepwise(graph, spec, inputs, dtype, self._sinks(layer))
        else:
            attended = self._attend(spec, *inputs)
        return graph.cast(join_heads(graph, attended, spec), dtype, FLOAT)

    def _make_mask(self, name: str, group: int) -> ir.Value:
        """Return a mask, repeated for each query head of a group. The input is repeated for the first layer's group."""
        graph, dims = self._graph, self._manifest.parts[self._spec.part]
        given = dims.heads // dims.kv_heads
        mask = graph.input(name, self._cache_type, [1, 1, graph.token_dimension(given), "slots"])
        if group == given:
            return mask
        once = graph.slice(graph.reshape(mask, 1, given, -1, 0), 1, 0, 1)
        return graph.reshape(graph.op("Expand", once, graph.constant([1, group, 1, 1])), 1, 1, -1, 0)

    def _store_kv(self, layer: int, packed: ir.Value) -> None:
        self._write_cache(layer, *self._split_heads(layer, packed, [self._spec.attention(layer).kv_heads] * 2))

    def _split_heads(self, layer: int, packed: ir.Value, counts: list[int]) -> Sequence[ir.Value]:
        packed = self._graph.cast(packed, FLOAT, self._cache_type)
        return split_heads(self._graph, packed, counts, self._spec.attention(layer).head_dim)

    def _write_cache(self, layer: int, keys: ir.Value, values: ir.Value) -> Sequence[ir.Value]:
        return self._cache.write(
            layer, [self._apply_rope(layer, keys), values], self._graph.input("first_slot", INT64, [1])
        )

    def _attend(self, spec: AttentionSpec, *inputs: ir.Value) -> ir.Value:
        """Attend over every slot, relying on the mask, since TensorRT-RTX ignores the input for a valid length."""
        return self._graph.op("Attention", *inputs, scale=spec.scale)

    def _apply_rope(self, layer: int, heads: ir.Value) -> ir.Value:
        spec = self._spec.attention(layer)
        return apply_rope(self._graph, heads, spec.rope, self._rope_tables(spec.rope), spec.head_dim)

    def _make_rope_tables(self, rope: RopeSpec) -> list[ir.Value]:
        graph, pairs = self._graph, len(rope.frequencies)
        tables = rotary_tables(graph, rope, graph.input("positions", INT32, ["rows"]))
        return [graph.reshape(graph.cast(table, FLOAT, self._cache_type), 1, -1, pairs) for table in tables]


class CudaLowering(StandardLowering):
    """Lowers one part for ONNX Runtime's CUDA provider, which would run a DequantizeLinear in every forward pass."""

    scatters_logs = True

    def _quantized_matmul(self, inputs: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
        return NBitsMatrix.of(self._graph, name, dtype).multiply(inputs)

    def _attend(self, spec: AttentionSpec, *inputs: ir.Value) -> ir.Value:
        used_slots = self._graph.input("used_slots", INT64, [1])
        return self._graph.op("Attention", *inputs, None, None, used_slots, scale=spec.scale)


class PluginLowering(StandardLowering):
    """Lowers one part for TensorRT, with attention in the TreeAttention plugin, which is fp16 throughout."""

    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        *_, attended = self._add_plugin_node(layer, packed, self._settings(layer))
        return self._graph.cast(attended, HALF, FLOAT)

    def _store_kv(self, layer: int, packed: ir.Value) -> None:
        self._add_plugin_node(layer, packed, replace(self._settings(layer), heads=0))

    def _settings(self, layer: int) -> AttentionSettings:
        spec = self._spec.attention(layer)
        return replace(
            attention_settings(spec), hides_later=mask_spec(self._manifest, self._spec.part, spec).hides_later
        )

    def _add_plugin_node(self, layer: int, packed: ir.Value, settings: AttentionSettings) -> Sequence[ir.Value]:
        graph = self._graph
        outputs = graph.node(
            TREE_ATTENTION,
            graph.cast(packed, FLOAT, HALF),
            *self._cache.past(layer),
            graph.input("layout", INT32, [LAYOUT_WORDS]),
            graph.input("visible", INT32, ["rows", MASK_WORDS]),  # the attention mask, one bit for each entry
            outputs=3 if settings.heads else 2,
            domain=NAMESPACE,
            plugin_namespace=NAMESPACE,
            plugin_version=VERSION,
            **{SETTINGS_FIELD: settings.to_json()},
        )
        self._cache.present(layer, outputs[:2])
        return outputs


def attention_settings(spec: AttentionSpec) -> AttentionSettings:
    """Return the TreeAttention plugin's settings for a layer. Raise ValueError if the plugin cannot run it."""
    if spec.sinks or spec.kv_source is not None:
        raise ValueError(f"its layers {'have attention sinks' if spec.sinks else 'share keys and values'}")
    return AttentionSettings(
        spec.heads,
        spec.kv_heads,
        spec.head_dim,
        spec.rope.frequencies,
        spec.rope.attention_factor,
        spec.scale,
        spec.softcap,
        spec.window,
        skips_first=spec.skips_first,
        window_from_root=spec.window_from_root,
    )
