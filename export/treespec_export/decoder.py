"""The one decoder. A family changes it only through its `Architecture`, and a backend through its `Lowering`.

Activations are float32 [1, rows, width] throughout. A lowering may narrow them within its own operations.
"""

from typing import Protocol

import numpy as np
import onnx_ir as ir

from treespec.backends import TOP_LOGITS
from treespec_export.architecture import Architecture
from treespec_export.graph.builder import FLOAT, INT32, INT64, Graph
from treespec_export.operators import gelu, silu, soft_capped


class Lowering(Protocol):
    """The operations that backends spell differently. They declare the inputs and outputs that they need."""

    on_gpu: bool  # then shapes depend on the rows alone, and only a summary of the logits is meant for the host

    def matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        """Multiply by the stored matrix of that name."""

    def gated_matmul(self, inputs: ir.Value, name: str, gate: str) -> ir.Value | None:
        """The same, times the activation of the product with `gate`, if it has an operator for that."""

    def joined_matmul(self, inputs: ir.Value, name: str, further: str) -> ir.Value | None:
        """Two products side by side, if it has an operator for that."""

    def experts(self, inputs: ir.Value, layer: str) -> ir.Value:
        """The weighted sum of each row's chosen experts, in the layer of that name."""

    def add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        """The sum, and its RMS norm with the weights of that name."""

    def attention(self, layer: int, packed: ir.Value) -> ir.Value:
        """Rotate the packed queries, keys and values, write the layer's cache, and attend."""

    def store(self, layer: int, packed: ir.Value) -> None:
        """The same for keys and values alone, without attending."""


class Decoder:
    def __init__(self, graph: Graph, architecture: Architecture, lowering: Lowering) -> None:
        self.graph = graph
        self.architecture = architecture
        self.lowering = lowering
        self._layers = f"{architecture.part}layers"

    def hidden_states(self) -> list[ir.Value]:
        """As transformers lists them: the embeddings, then each layer's output, the last through the final norm."""
        shape, add_and_norm, layers = self.architecture.shape, self.lowering.add_and_norm, self._layers
        residual = self.graph.input("embeddings", FLOAT, [1, "rows", shape.hidden])
        if self.architecture.family.gemma:
            residual = self.graph.op("Mul", residual, self.graph.constant([shape.hidden**0.5], np.float32))
        normed, states = self.norm(residual, f"{layers}.0.attention_norm"), []
        for layer in range(shape.layers):
            states.append(residual)
            update = self._norm_if_stored(self._attention(normed, layer), f"{layers}.{layer}.after_attention_norm")
            residual, normed = add_and_norm(residual, update, f"{layers}.{layer}.mlp_norm")
            last = layer + 1 == shape.layers
            next_norm = f"{self.architecture.part}final_norm" if last else f"{layers}.{layer + 1}.attention_norm"
            update = self._norm_if_stored(self._mlp_or_experts(normed, layer), f"{layers}.{layer}.after_mlp_norm")
            residual, normed = add_and_norm(residual, update, next_norm)
        return [*states, normed]

    def _norm_if_stored(self, inputs: ir.Value, name: str) -> ir.Value:
        return self.norm(inputs, name) if name in self.graph.tensors else inputs

    def _attention(self, inputs: ir.Value, layer: int) -> ir.Value:
        whole, *parts = (f"{self._layers}.{layer}.{name}" for name in ("qkv", "qk", "v"))  # values may be stored apart
        packed = (
            self.linear(inputs, whole) if whole in self.graph.tensors else self.lowering.joined_matmul(inputs, *parts)
        )
        if packed is None:
            packed = self.graph.op("Concat", *(self.linear(inputs, name) for name in parts), axis=2)
        packed = self._norm_heads(packed, layer, self.architecture.shape.heads)
        return self.linear(self.lowering.attention(layer, packed), f"{self._layers}.{layer}.attention_out")

    def store_context(self, context: ir.Value) -> None:
        """Cache these rows' keys and values in every layer, without running the layers on them."""
        for layer in range(self.architecture.shape.layers):
            self.lowering.store(layer, self._norm_heads(self.linear(context, f"{self._layers}.{layer}.kv"), layer, 0))

    def _norm_heads(self, packed: ir.Value, layer: int, query_heads: int) -> ir.Value:
        if not self.architecture.family.qk_norm:
            return packed
        graph, shape = self.graph, self.architecture.shape
        normed = {"q_norm": query_heads, "k_norm": shape.kv_heads} if query_heads else {"k_norm": shape.kv_heads}
        counts = [*normed.values(), shape.kv_heads]
        heads = graph.reshape(packed, 0, 0, -1, shape.head_dim)
        *groups, values = graph.node("Split", heads, graph.constant(counts), outputs=len(counts), axis=2)
        groups = [self.norm(each, f"{self._layers}.{layer}.{name}") for each, name in zip(groups, normed, strict=True)]
        return graph.reshape(graph.op("Concat", *groups, values, axis=2), 0, 0, -1)

    def _mlp_or_experts(self, inputs: ir.Value, layer: int) -> ir.Value:
        if not self.architecture.has_experts(layer):
            return self._mlp(inputs, layer)
        mixed = self.lowering.experts(inputs, name := f"{self._layers}.{layer}")
        return self.graph.op("Add", mixed, self._mlp(inputs, layer)) if f"{name}.up" in self.graph.tensors else mixed

    def _mlp(self, inputs: ir.Value, layer: int) -> ir.Value:
        gate, up, down = (f"{self._layers}.{layer}.{name}" for name in ("gate", "up", "down"))
        if (gated := self.lowering.gated_matmul(inputs, up, gate)) is None:
            activation = gelu if self.architecture.family.activation == "gelu" else silu
            gated = self.graph.op("Mul", activation(self.graph, self.linear(inputs, gate)), self.linear(inputs, up))
        return self.linear(gated, down)

    def score(self, normed: ir.Value, token_count: int) -> None:
        """The target's outputs."""
        graph, on_gpu = self.graph, self.lowering.on_gpu
        if not on_gpu:
            normed = graph.slice(normed, 1, graph.input("first_scored", INT64, [1]))
        logits = self.linear(normed, "head")
        if token_count < self.architecture.shape.vocab:  # the other rows of the head are padding
            logits = graph.slice(logits, 2, 0, token_count)
        if self.architecture.logit_cap:
            logits = soft_capped(graph, logits, self.architecture.logit_cap)
        _, top_logits = self.rank(logits, "rows" if on_gpu else "scored", token_count, TOP_LOGITS)
        if on_gpu:
            self.total(logits, top_logits, "rows", graph.input("temperature", FLOAT, [1]))

    def rank(self, logits: ir.Value, rows: int | str, width: int, top: int) -> tuple[ir.Value, ir.Value]:
        """Make outputs of the logits, and of each row's best ids and logits. Return those two."""
        graph, part, top = self.graph, self.architecture.part, min(top, width)
        id_type = INT32 if self.lowering.on_gpu else INT64
        top_logits, top_ids = graph.node("TopK", logits, graph.constant([top]), outputs=2)
        graph.output(top_ids := graph.cast(top_ids, INT64, id_type), f"{part}top_ids", id_type, [1, rows, top])
        graph.output(top_logits, f"{part}top_logits", FLOAT, [1, rows, top])
        graph.output(logits, f"{part}logits", FLOAT, [1, rows, width])
        return top_ids, top_logits

    def total(self, logits: ir.Value, top_logits: ir.Value, rows: int | str, temperature: ir.Value) -> ir.Value:
        """Make an output of each row's log-sum-exp. An importer need not guard ReduceLogSumExp against overflow."""
        graph, best = self.graph, self.graph.slice(top_logits, 2, 0, 1)
        weights = graph.op("Exp", graph.op("Div", graph.op("Sub", logits, best), temperature))
        log_sums = graph.op("Log", graph.op("ReduceSum", weights, graph.constant([2])))
        totals = graph.op("Add", log_sums, graph.op("Div", best, temperature))
        graph.output(totals, f"{self.architecture.part}log_totals", FLOAT, [1, rows, 1])
        return totals

    def linear(self, inputs: ir.Value, name: str) -> ir.Value:
        product = self.lowering.matmul(inputs, name)
        if f"{name}.bias" in self.graph.tensors:
            return self.graph.op("Add", product, self.graph.weight(f"{name}.bias"))
        return product

    def norm(self, inputs: ir.Value, name: str) -> ir.Value:
        epsilon = self.architecture.norm_epsilon
        return self.graph.op("RMSNormalization", inputs, self.graph.weight(name), epsilon=epsilon)
