"""The decoder's operations in treespec's own CPU operators. The runtime packs their matrices and passes them in."""

from typing import cast

import numpy as np
import onnx_ir as ir

import treespec_cpu
from treespec_export.architecture import Architecture
from treespec_export.graph.builder import FLOAT, HALF, INT32, Graph
from treespec_export.lowering_cpu import CpuLowering


class NativeLowering(CpuLowering):
    def __init__(self, graph: Graph, matrices: dict[str, None], architecture: Architecture) -> None:
        """It notes in `matrices` those that it needs packed, in the order of their use."""
        super().__init__(graph, architecture)
        self._matrices = matrices

    def matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        return self._product(inputs, name) if self._graph.tensors[name].block else super().matmul(inputs, name)

    def gated_matmul(self, inputs: ir.Value, name: str, gate: str) -> ir.Value | None:
        return self._product(inputs, name, gate=gate) if self._are_plain(name, gate) else None

    def joined_matmul(self, inputs: ir.Value, name: str, further: str) -> ir.Value | None:
        return self._product(inputs, name, further=further) if self._are_plain(name, further) else None

    def _are_plain(self, *names: str) -> bool:
        return all(self._graph.tensors[name].block and f"{name}.bias" not in self._graph.tensors for name in names)

    def _product(self, inputs: ir.Value, name: str, gate: str | None = None, further: str | None = None) -> ir.Value:
        """It takes over a norm that comes just before it. That node is dropped if nothing else needs it."""
        tensors, before, norm = self._graph.tensors, inputs.producer(), None
        if before and before.op_type == "RMSNormalization":
            inputs, norm = cast(list[ir.Value], before.inputs)
        return self._operator(
            "Product",
            inputs,
            self._packed(name),
            norm,
            *(self._packed(each) if each else None for each in (gate, further)),
            None,  # the addend
            columns=tensors[name].shape[0],
            further_columns=tensors[further].shape[0] if further else 0,
            epsilon=float(self._architecture.norm_epsilon),
            gelu=int(self._architecture.family.activation == "gelu"),
        )

    def experts(self, inputs: ir.Value, layer: str) -> ir.Value:
        graph, experts, routing = self._graph, self._architecture.shape.experts, self._architecture.routing
        assert experts and routing
        if not graph.tensors[f"{layer}.experts.down"].block:
            return super().experts(inputs, layer)
        return self._operator(
            "Experts",
            inputs,
            graph.weight(f"{layer}.router"),
            self._packed(f"{layer}.experts.gate_up"),
            self._packed(f"{layer}.experts.down"),
            graph.weight(f"{layer}.expert_bias") if routing.sigmoid else None,
            width=experts.width,
            experts=experts.count,
            chosen=experts.chosen,
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            sigmoid=int(routing.sigmoid),
            normalises=int(routing.normalises),
            scale=routing.scale,
        )

    def add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        """Both go into the products on either side, since even a trivial node costs about 10 µs."""
        graph, before = self._graph, update.producer()
        if before and before.op_type == "Product" and not update.uses():
            before.replace_input_with(len(before.inputs) - 1, residual)
        else:
            update = graph.op("Add", residual, update)
        return update, graph.op("RMSNormalization", update, graph.weight(name), epsilon=self._architecture.norm_epsilon)

    def _packed(self, name: str) -> ir.Value:
        self._matrices[name] = None
        outputs, inputs = self._graph.tensors[name].shape
        panels, blocks, _ = treespec_cpu.packed_shape(outputs, inputs, 8)
        return self._graph.input(f"packed.{name}", ir.DataType.UINT8, [panels, blocks, f"{name}.bytes"])

    def attention(self, layer: int, packed: ir.Value) -> ir.Value:
        return self._attention(layer, packed, self._architecture.shape.heads)

    def store(self, layer: int, packed: ir.Value) -> None:
        nothing = self._attention(layer, packed, heads=0)  # as an output, it keeps the node from being pruned
        self._graph.output(nothing, f"stored.{self._architecture.part}{layer}", FLOAT, [1, "rows", 0])

    def _attention(self, layer: int, packed: ir.Value, heads: int) -> ir.Value:
        graph, architecture, shape = self._graph, self._architecture, self._architecture.shape
        *leading, _, tile = treespec_cpu.cache_shape(shape.kv_heads, shape.head_dim, 0)
        return self._operator(
            "TreeAttention",
            packed,
            graph.input(f"cache.{architecture.part}{layer}", HALF, [*leading, "tiles", tile]),
            graph.input("layout", INT32, ["layout_words"]),
            graph.input("visible", INT32, ["rows", "mask_words"]),
            graph.constant(architecture.ropes[layer].frequencies, np.float32),
            heads=heads,
            head_dim=shape.head_dim,
            window=architecture.window_of(layer),
            amplitude=float(architecture.ropes[layer].amplitude),
            scale=architecture.score_scale,
            softcap=architecture.score_cap,
        )

    def _operator(self, name: str, *inputs: ir.Value | None, **attributes: float) -> ir.Value:
        kernels = self._graph.input("kernels", INT32, [1])
        return self._graph.op(name, kernels, *inputs, domain=treespec_cpu.DOMAIN, **attributes)
