"""A mixture of experts in ONNX Runtime's operators, for its CPU and CUDA providers.

`MoE` and `QMoE` route by a softmax alone. So the choice is made before them, in float32, and they are given logits
whose softmax is that choice.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from treespec.core.layers import DecoderSpec
from treespec_export.graph.builder import FLOAT, HALF, MICROSOFT, Graph
from treespec_export.graph.operators import offset_integers

_BARRED = -1e4  # within fp16's range


def mixture(
    graph: Graph, spec: DecoderSpec, inputs: ir.Value, layer: int, dtype: ir.DataType, **quantised: int
) -> ir.Value:
    """The experts run in `dtype`. `quantised` are further attributes of `QMoE`."""
    experts = spec.layers[layer].experts
    assert experts
    sigmoid = experts.scoring == "sigmoid"
    rows = graph.reshape(inputs, -1, spec.hidden)
    logits = graph.op("MatMul", rows, graph.op("Transpose", graph.weight(spec.tensor(layer, "router")), perm=[1, 0]))
    scores = graph.op("Sigmoid" if sigmoid else "Softmax", logits)
    merits = graph.op("Add", scores, graph.weight(spec.tensor(layer, "expert_bias"))) if sigmoid else scores
    if experts.kept_groups < experts.groups:
        merits = _in_best_groups(graph, merits, experts.groups, experts.kept_groups)
    _, chosen = graph.node("TopK", merits, graph.constant([experts.chosen]), outputs=2)
    weights = graph.op("Add", graph.op("GatherElements", scores, chosen, axis=1), _number(graph, 1e-20))
    choice = graph.op("ScatterElements", _like(graph, scores, _BARRED), chosen, graph.op("Log", weights), axis=1)

    operands: list[ir.Value | None] = [graph.cast(value, FLOAT, dtype) for value in (rows, choice)]
    for name in ("gate_up", "down"):
        operands += _stacked(graph, spec.tensor(layer, f"experts.{name}"), experts.count, dtype)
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
        settings |= quantised
    mixed = graph.op("QMoE" if stored.block else "MoE", *operands, domain=MICROSOFT, **settings)
    mixed = graph.op("Mul", graph.cast(mixed, dtype, FLOAT), _number(graph, experts.scale))
    if not experts.normalize:
        mixed = graph.op("Mul", mixed, graph.op("ReduceSum", weights, graph.constant([1])))
    return graph.reshape(mixed, 1, -1, spec.hidden)


def _in_best_groups(graph: Graph, merits: ir.Value, groups: int, kept: int) -> ir.Value:
    """Bar the experts of the other groups. A group's merit is the sum of its best two."""
    grouped = graph.reshape(merits, 0, groups, -1)
    best_two, _ = graph.node("TopK", grouped, graph.constant([2]), outputs=2)
    totals = graph.op("ReduceSum", best_two, graph.constant([2]), keepdims=0)
    best, ids = graph.node("TopK", totals, graph.constant([kept]), outputs=2)
    bars = graph.op("ScatterElements", _like(graph, totals, _BARRED), ids, _like(graph, best, 0), axis=1)
    return graph.reshape(graph.op("Add", grouped, graph.reshape(bars, 0, groups, 1)), 0, -1)


def _stacked(graph: Graph, name: str, count: int, dtype: ir.DataType) -> list[ir.Value | None]:
    """[experts, outputs, inputs], its scales if it has any, and no bias."""
    stored = graph.tensors[name]
    outputs, width = stored.shape[0] // count, stored.shape[1]
    if stored.block is None:
        stored_type = HALF if stored.encoding == "fp16" else FLOAT
        matrices = graph.external(name, stored.offset, stored_type, [count, outputs, width])
        return [graph.cast(matrices, stored_type, dtype), None]
    is_int4 = stored.encoding == "int4"
    integers = offset_integers(graph, name, [count, outputs, width // (1 + is_int4)])
    return [integers, graph.scales(name, dtype, [count, outputs, width // stored.block][: 2 + is_int4]), None]


def _number(graph: Graph, value: float) -> ir.Value:
    return graph.constant([value], np.float32)


def _like(graph: Graph, values: ir.Value, number: float) -> ir.Value:
    """That number in their shape. Asking for the shape would leave the GPU."""
    return graph.op("Add", graph.op("Mul", values, _number(graph, 0)), _number(graph, number))
