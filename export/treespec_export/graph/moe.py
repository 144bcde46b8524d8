"""A mixture of experts in ONNX Runtime's operators, for its CPU and CUDA providers.

`MoE` and `QMoE` can route only by a softmax. So the graph chooses the experts itself, in float32, and gives the
operator router logits whose softmax reproduces that choice and its weights.
"""

from typing import Any

import onnx_ir as ir

from treespec.core.layers import DecoderSpec
from treespec_export.graph.builder import FLOAT, HALF, MICROSOFT, Graph
from treespec_export.graph.operators import unsigned_integers

_MASKED = -1e4  # stands for minus infinity, and is within fp16's range


def add_mixture(
    graph: Graph, spec: DecoderSpec, inputs: ir.Value, layer: int, dtype: ir.DataType, **qmoe_attributes: int
) -> ir.Value:
    """Add one layer's router and experts, and return their weighted output. The experts run in `dtype`."""
    experts = spec.layers[layer].experts
    assert experts
    sigmoid = experts.scoring == "sigmoid"
    tokens = graph.reshape(inputs, -1, spec.hidden)
    logits = graph.op("MatMul", tokens, graph.op("Transpose", graph.weight(spec.tensor(layer, "router")), perm=[1, 0]))
    scores = graph.op("Sigmoid" if sigmoid else "Softmax", logits)
    choice_scores = graph.op("Add", scores, graph.weight(spec.tensor(layer, "expert_bias"))) if sigmoid else scores
    if experts.kept_groups < experts.groups:
        choice_scores = _mask_other_groups(graph, choice_scores, experts.groups, experts.kept_groups)
    _, chosen = graph.node("TopK", choice_scores, graph.constant([experts.chosen]), outputs=2)
    weights = graph.op("Add", graph.op("GatherElements", scores, chosen, axis=1), graph.scalar(1e-20))
    router_logits = graph.op(
        "ScatterElements", _full_like(graph, scores, _MASKED), chosen, graph.op("Log", weights), axis=1
    )

    operands: list[ir.Value | None] = [graph.cast(value, FLOAT, dtype) for value in (tokens, router_logits)]
    for name in ("gate_up", "down"):
        operands += _expert_operands(graph, spec.tensor(layer, f"experts.{name}"), experts.count, dtype)
    stored = graph.tensors[spec.tensor(layer, "experts.down")]
    settings: dict[str, Any] = {
        "k": experts.chosen,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
    }
    settings |= {"activation_alpha": 1.0, "activation_beta": 0.0}
    if stored.block:
        settings |= {"expert_weight_bits": 8} if stored.encoding == "int8" else {"block_size": stored.block}
        settings |= qmoe_attributes
    mixed = graph.op("QMoE" if stored.block else "MoE", *operands, domain=MICROSOFT, **settings)
    mixed = graph.op("Mul", graph.cast(mixed, dtype, FLOAT), graph.scalar(experts.scale))
    if not experts.normalize:
        mixed = graph.op("Mul", mixed, graph.op("ReduceSum", weights, graph.constant([1])))
    return graph.reshape(mixed, 1, -1, spec.hidden)


def _mask_other_groups(graph: Graph, choice_scores: ir.Value, groups: int, kept: int) -> ir.Value:
    """Mask the experts outside the `kept` best groups. A group's score is the sum of its two best experts' scores."""
    grouped = graph.reshape(choice_scores, 0, groups, -1)
    best_two, _ = graph.node("TopK", grouped, graph.constant([2]), outputs=2)
    totals = graph.op("ReduceSum", best_two, graph.constant([2]), keepdims=0)
    best, ids = graph.node("TopK", totals, graph.constant([kept]), outputs=2)
    group_mask = graph.op(
        "ScatterElements", _full_like(graph, totals, _MASKED), ids, _full_like(graph, best, 0), axis=1
    )
    return graph.reshape(graph.op("Add", grouped, graph.reshape(group_mask, 0, groups, 1)), 0, -1)


def _expert_operands(graph: Graph, name: str, count: int, dtype: ir.DataType) -> list[ir.Value | None]:
    """Return the operator's inputs for one stack of matrices: the weights, their scales if quantized, and no bias."""
    stored = graph.tensors[name]
    outputs, width = stored.shape[0] // count, stored.shape[1]
    if stored.block is None:
        stored_type = HALF if stored.encoding == "fp16" else FLOAT
        matrices = graph.external(name, stored.offset, stored_type, [count, outputs, width])
        return [graph.cast(matrices, stored_type, dtype), None]
    is_int4 = stored.encoding == "int4"
    integers = unsigned_integers(graph, name, [count, outputs, width // (1 + is_int4)])
    return [integers, graph.scales(name, dtype, [count, outputs, width // stored.block][: 2 + is_int4]), None]


def _full_like(graph: Graph, values: ir.Value, number: float) -> ir.Value:
    """Return `number` in the shape of `values`. It uses arithmetic, because a Shape node would run on the CPU."""
    return graph.op("Add", graph.op("Mul", values, graph.scalar(0)), graph.scalar(number))
