"""Listing the tensors of a decoder's layers, which models, block drafters and MTP heads all have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from treespec.bundle.schema import Precision
from treespec.core.layers import BlockConvSpec, LinearAttentionSpec
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture
from treespec_export.quantization.rtn import block_for
from treespec_export.weights.expert_tensors import ExpertStack
from treespec_export.weights.planned import PlannedTensor


def plan_layers(architecture: Architecture, checkpoint: Checkpoint, prefix: str) -> list[PlannedTensor]:
    """List the layers' tensors, the final norm, and then any experts. `prefix` starts their checkpoint names."""
    layers = [
        _Layer(architecture, checkpoint, index, f"{prefix}layers.{index}.")
        for index in range(architecture.shape.layers)
    ]
    final_norm = PlannedTensor(
        f"{architecture.part}final_norm",
        checkpoint,
        {f"{prefix}norm.weight": [architecture.shape.hidden]},
        offset=architecture.family.norm_offset,
    )
    dense = [tensor for layer in layers for tensor in layer.tensors()]
    return [*dense, final_norm, *(tensor for layer in layers for tensor in layer.experts())]


@dataclass(frozen=True)
class _Layer:
    """Plans one layer. Its methods name tensors within the layer, and sources in Llama's convention."""

    architecture: Architecture
    checkpoint: Checkpoint
    index: int
    prefix: str

    def tensors(self) -> Iterator[PlannedTensor]:
        """Yield all but the experts and their router."""
        architecture, linear = self.architecture, self.architecture.shape.linear
        yield from self._norms()
        if linear and self.index in architecture.linear_layers:
            yield from self._linear_attention(linear.spec)
        else:
            yield from self._attention()
        yield from self._mlp()
        if width := architecture.shape.per_layer_width:
            yield from self._per_layer_step(width)
        if architecture.family.has_scalar:
            yield self._tensor("scalar", {"layer_scalar": [1]})
        if architecture.block_conv:
            yield from self._block_convs(architecture.block_conv)

    def experts(self) -> Iterator[PlannedTensor]:
        experts, routing = self.architecture.shape.experts, self.architecture.routing
        if not (experts and routing and self.index in routing.layers):
            return
        hidden = self.architecture.shape.hidden
        yield self._tensor("router", {"mlp.gate.weight": [experts.count, hidden]}, "fp32")
        if routing.has_biases:
            yield self._tensor("router.bias", {"mlp.gate.bias": [experts.count]})
        if routing.own_norms:
            yield replace(self._tensor("router_norm", {"router.scale": [hidden]}), scale=hidden**-0.5)
            yield self._tensor("expert_scales", {"router.per_expert_scale": [experts.count]})
            yield self._norm("experts_norm", "pre_feedforward_layernorm_2", hidden)
            yield self._norm("after_dense_norm", "post_feedforward_layernorm_1", hidden)
            yield self._norm("after_experts_norm", "post_feedforward_layernorm_2", hidden)
        if routing.sigmoid:
            yield self._tensor("expert_bias", {"mlp.gate.expert_bias": [experts.count]})
        if routing.shared_gate:
            gate = self._tensor("shared_gate", {"mlp.shared_expert_gate.weight": [1, hidden]})
            yield replace(gate, reshaped=[hidden])
        min_precision: Precision = "int4" if block_for(hidden) else "fp32"  # both matrices are quantized, or neither
        for name in ["gate_up", "down"] + ["gate_up.bias", "down.bias"] * routing.has_biases:
            stack = ExpertStack(
                checkpoint=self.checkpoint,
                prefix=self.architecture.family.checkpoint_name(f"{self.prefix}mlp.experts"),
                is_down=name.startswith("down"),
                experts=experts,
                hidden=hidden,
                width=routing.unpadded_width,
                interleaves=self.architecture.family.interleaves_experts,
                is_bias=name.endswith(".bias"),
            )
            yield replace(self._tensor(f"experts.{name}", {}, min_precision), sources=stack.sources, experts=stack)

    def _norms(self) -> Iterator[PlannedTensor]:
        norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self.architecture.family.post_norms:
            norms |= {
                "after_attention_norm": "post_attention_layernorm",
                "mlp_norm": "pre_feedforward_layernorm",
                "after_mlp_norm": "post_feedforward_layernorm",
            }
        return (self._norm(name, module, self.architecture.shape.hidden) for name, module in norms.items())

    def _attention(self) -> Iterator[PlannedTensor]:
        family, dims, own = (
            self.architecture.family,
            self.architecture.shape,
            self.architecture.layer_config(self.index),
        )
        size, queries, keys = own.head_dim, dims.heads * own.head_dim, own.kv_heads * own.head_dim
        if family.qk_norm:
            norms = ("q_norm", "k_norm") if own.kv_source is None else ("q_norm",)
            yield from (self._norm(name, f"self_attn.{name}", size) for name in norms)
        if family.sinks:
            yield self._tensor("sinks", {"self_attn.sinks": [dims.heads]})
        others = {"self_attn.k_proj": keys, "self_attn.v_proj": keys}
        if own.kv_source is not None:
            yield from self._matrix("q", {"self_attn.q_proj": queries}, dims.hidden)
        elif own.k_eq_v:
            for tensor in self._matrix("qkv", {"self_attn.q_proj": queries, "self_attn.k_proj": keys}, dims.hidden):
                yield replace(tensor, rows={list(tensor.sources)[-1]: [range(keys)] * 2})
        elif "qkv" in family.fused:
            yield from self._matrix("qkv", {"self_attn.qkv_proj": queries + 2 * keys}, dims.hidden)
        elif family.output_gate:
            # For each head, q_proj has the rows of its query and then those of its gate.
            halves = [range(start, start + size) for start in range(0, 2 * queries, size)]
            doubled = {"self_attn.q_proj": 2 * queries}
            yield from self._matrix("qkv", doubled | others, dims.hidden, halves[::2])
            yield from self._matrix("attention_gate", doubled, dims.hidden, halves[1::2])
        else:
            yield from self._matrix("qkv", {"self_attn.q_proj": queries} | others, dims.hidden)
        yield from self._matrix("attention_out", {"self_attn.o_proj": dims.hidden}, queries)

    def _linear_attention(self, spec: LinearAttentionSpec) -> Iterator[PlannedTensor]:
        hidden, heads = self.architecture.shape.hidden, spec.value_heads

        def tensor(name: str, sources: Mapping[str, list[int]], min_precision: Precision = "fp32") -> PlannedTensor:
            return self._tensor(name, {f"linear_attn.{each}": shape for each, shape in sources.items()}, min_precision)

        inputs = {"in_proj_qkv.weight": [spec.conv_width, hidden], "in_proj_z.weight": [spec.value_width, hidden]}
        yield tensor("attention_in", inputs, "int4")
        conv = tensor("conv", {"conv1d.weight": [spec.conv_width, 1, spec.conv_kernel]})
        yield replace(conv, reshaped=[spec.conv_kernel, spec.conv_width], is_transposed=True)
        yield tensor("decay_and_beta", {"in_proj_a.weight": [heads, hidden], "in_proj_b.weight": [heads, hidden]})
        yield tensor("a_log", {"A_log": [heads]})
        yield tensor("dt_bias", {"dt_bias": [heads]})
        yield tensor("state_norm", {"norm.weight": [spec.value_dim]})  # the one norm without the family's offset
        yield tensor("attention_out", {"out_proj.weight": [hidden, spec.value_width]}, "int4")

    def _mlp(self) -> Iterator[PlannedTensor]:
        dims, width = self.architecture.shape, self.architecture.layer_config(self.index).intermediate
        mlp = "mlp.shared_experts" if self.architecture.has_experts(self.index) else "mlp"
        if not width:
            return
        for name, half in (("gate", range(width)), ("up", range(width, 2 * width))):
            if "gate_up" in self.architecture.family.fused:
                yield from self._matrix(name, {f"{mlp}.gate_up_proj": 2 * width}, dims.hidden, [half])
            else:
                yield from self._matrix(name, {f"{mlp}.{name}_proj": width}, dims.hidden)
        yield from self._matrix("down", {f"{mlp}.down_proj": dims.hidden}, width)

    def _per_layer_step(self, width: int) -> Iterator[PlannedTensor]:
        hidden = self.architecture.shape.hidden
        gate = self._tensor("per_layer_gate", {"per_layer_input_gate.weight": [width, hidden]})
        out = self._tensor("per_layer_out", {"per_layer_projection.weight": [hidden, width]})
        yield from (gate, out, self._norm("after_per_layer_norm", "post_per_layer_input_norm", hidden))

    def _block_convs(self, spec: BlockConvSpec) -> Iterator[PlannedTensor]:
        hidden = self.architecture.shape.hidden
        for name in ("attention_conv", "mlp_conv"):
            # The matrix is small, and its errors multiply everything that the step reads and writes.
            shape = [2 * spec.kernel * (hidden // spec.group_size), hidden]
            yield self._tensor(name, {f"{name}.kernel_projection.weight": shape}, "int8")
            base = self._tensor(f"{name}.base", {f"{name}.base_kernel": [2, spec.kernel, hidden]}, "fp32")
            yield replace(base, reshaped=[2 * spec.kernel, hidden])

    def _norm(self, name: str, module: str, size: int) -> PlannedTensor:
        return replace(self._tensor(name, {f"{module}.weight": [size]}), offset=self.architecture.family.norm_offset)

    def _matrix(
        self, name: str, outputs: Mapping[str, int], inputs: int, rows: list[range] | None = None
    ) -> Iterator[PlannedTensor]:
        """Yield a matrix and any bias, stacked from modules with these `outputs`. The first gives only its `rows`."""
        tensors = [self._tensor(name, {f"{module}.weight": [size, inputs] for module, size in outputs.items()})]
        if ("qkv" if name == "q" else name) in self.architecture.biased:
            tensors.append(self._tensor(f"{name}.bias", {f"{module}.bias": [size] for module, size in outputs.items()}))
        for tensor in tensors:
            yield replace(tensor, rows={next(iter(tensor.sources)): rows}) if rows else tensor

    def _tensor(self, name: str, sources: Mapping[str, list[int]], min_precision: Precision = "int4") -> PlannedTensor:
        family, part = self.architecture.family, self.architecture.part
        renamed = {family.checkpoint_name(self.prefix + source): shape for source, shape in sources.items()}
        return PlannedTensor(f"{part}layers.{self.index}.{name}", self.checkpoint, renamed, min_precision)
