"""The decoder's operations in treespec's own CPU operators. The runtime packs their matrices and passes them in."""

from functools import partial
from typing import cast

import numpy as np

import treespec_cpu
from treespec.backends.cpu.native import format_of
from treespec.bundle.schema import Manifest
from treespec.core.layers import Activation
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, INT32, Graph
from treespec_export.graph.lowering.cpu import CpuLowering


class NativeLowering(CpuLowering):
    """Lowers one part to treespec's CPU operators, and falls back to ONNX Runtime's for unquantized matrices."""

    def __init__(self, graph: Graph, matrices: dict[str, None], manifest: Manifest, part: str) -> None:
        """Start a lowering that adds to `matrices` each matrix that the runtime must pack, in order of first use."""
        super().__init__(graph, manifest, part)
        self._matrices = matrices

    def _matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        return (
            self._quantized_matmul(inputs, name) if self._graph.tensors[name].block else super()._matmul(inputs, name)
        )

    def linear(self, inputs: ir.Value, *names: str) -> ir.Value:
        if len(names) == 2 and self._are_fusable(*names):
            return self._quantized_matmul(inputs, names[0], further=names[1])
        return super().linear(inputs, *names)

    def gated_linear(self, inputs: ir.Value, gate: str, up: str, activation: Activation) -> ir.Value:
        if self._are_fusable(gate, up):
            return self._quantized_matmul(inputs, up, gate=gate, gelu=activation == "gelu")
        return super().gated_linear(inputs, gate, up, activation)

    def _are_fusable(self, *names: str) -> bool:
        """Tell whether the matrices can share one node, for which all must be quantized and have no bias."""
        return all(self._graph.tensors[name].block and f"{name}.bias" not in self._graph.tensors for name in names)

    def _quantized_matmul(
        self, inputs: ir.Value, name: str, gate: str | None = None, further: str | None = None, gelu: bool = False
    ) -> ir.Value:
        """Add a Product node, which multiplies by the matrix `name`.

        With `gate`, the result is multiplied by that matrix's activated output. With `further`, that matrix's output is
        appended. If an RMSNorm produced `inputs`, the node computes that norm itself, and the norm's own node is pruned
        unless something else reads it.
        """
        tensors, producer, norm = self._graph.tensors, inputs.producer, None
        if producer and producer.op_type == "RMSNormalization":
            inputs, norm = cast(list[ir.Value], producer.inputs)
        return self._add_node(
            "Product",
            inputs,
            self._packed_matrix(name),
            norm,
            *(self._packed_matrix(each) if each else None for each in (gate, further)),
            None,  # the residual, which `_add_and_norm` may fill in
            columns=tensors[name].shape[0],
            further_columns=tensors[further].shape[0] if further else 0,
            epsilon=float(self._spec.norm_epsilon),
            gelu=int(gelu),
        )

    def _mixture(self, inputs: ir.Value, layer: int, router_inputs: ir.Value) -> ir.Value:
        graph, experts, tensor = self._graph, self._spec.layers[layer].experts, partial(self._spec.tensor, layer)
        assert experts
        if not graph.tensors[tensor("experts.down")].block:
            return super()._mixture(inputs, layer, router_inputs)

        def optional(name: str) -> ir.Value | None:
            return graph.weight(tensor(name)) if tensor(name) in graph.tensors else None

        further = [None if router_inputs is inputs else router_inputs]
        further += map(optional, ("expert_scales", "router.bias", "experts.gate_up.bias", "experts.down.bias"))
        return self._add_node(
            "Experts",
            inputs,
            graph.weight(tensor("router")),
            self._packed_matrix(tensor("experts.gate_up")),
            self._packed_matrix(tensor("experts.down")),
            optional("expert_bias"),
            *(further if any(further) else ()),  # the first release refuses these inputs, even if they are empty
            width=experts.width,
            experts=experts.count,
            chosen=experts.chosen,
            groups=experts.groups,
            kept_groups=experts.kept_groups,
            sigmoid=int(experts.scoring == "sigmoid"),
            normalises=int(experts.normalize),
            scale=experts.scale,
            activation=treespec_cpu.ACTIVATIONS.index(experts.activation),
            limit=float(experts.swiglu_limit),
        )

    def _add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        """Fuse the sum into the preceding Product node if possible, since even a trivial node costs about 10 µs.

        `_quantized_matmul` later fuses the norm into the following Product node.
        """
        graph, producer = self._graph, update.producer
        if producer and producer.op_type == "Product" and not update.is_used:
            producer.inputs[-1] = residual
        else:
            update = graph.op("Add", residual, update)
        return update, self.norm(update, name)

    def _packed_matrix(self, name: str) -> ir.Value:
        """Return the graph input through which the runtime passes the matrix, repacked for the kernels."""
        self._matrices[name] = None
        stored = self._graph.tensors[name]
        panels, blocks, _ = format_of(stored).packed_shape(*stored.shape)
        return self._graph.input(f"packed.{name}", ir.DataType.UINT8, [panels, blocks, f"{name}.bytes"])

    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        return self._tree_attention(layer, packed, self._spec.attention(layer).heads)

    def _store_kv(self, layer: int, packed: ir.Value) -> None:
        # The node's empty result is made a graph output, so that the node is not pruned.
        empty = self._tree_attention(layer, packed, heads=0)
        self._graph.output(empty, f"stored.{self._spec.part}{layer}", FLOAT, [1, "rows", 0])

    def _tree_attention(self, layer: int, packed: ir.Value, heads: int) -> ir.Value:
        graph, spec = self._graph, self._spec.attention(layer)
        *leading, _, tile = treespec_cpu.cache_shape(spec.kv_heads, spec.head_dim, 0)
        part, index = self._manifest.cache_of(self._spec.part, layer)
        return self._add_node(
            "TreeAttention",
            packed,
            graph.input(f"cache.{part}{index}", HALF, [*leading, f"{part}{index}.tiles", tile]),
            graph.input("layout", INT32, ["layout_words"]),
            graph.input("visible", INT32, ["rows", "mask_words"]),  # the attention mask, one bit for each entry
            graph.constant(spec.rope.frequencies, np.float32),
            *([self._sinks(layer)] if spec.sinks and heads else ()),
            heads=heads,
            head_dim=spec.head_dim,
            window=spec.window,
            amplitude=float(spec.rope.attention_factor),  # the attribute's stored name
            scale=spec.scale,
            softcap=spec.softcap,
            causal=int(spec.causal),
            skips_first=int(spec.skips_first),
            shares_kv=int(spec.kv_source is not None),
            committed_only=int(spec.committed_only),
            window_from_root=int(spec.window_from_root),
        )

    def _add_node(self, name: str, *inputs: ir.Value | None, **attributes: float) -> ir.Value:
        """Add one of treespec's operators. Its first input, "kernels", selects the ISA variant at run time."""
        kernels = self._graph.input("kernels", INT32, [1])
        return self._graph.op(name, kernels, *inputs, domain=treespec_cpu.DOMAIN, **attributes)
