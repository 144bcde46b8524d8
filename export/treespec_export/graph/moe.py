"""A mixture of experts in ONNX Runtime's operators, for its CPU and CUDA providers.

`MoE` and `QMoE` can route only by a softmax. So the graph chooses the experts itself, in float32, and gives the
operator router logits whose softmax reproduces that choice and its weights. Experts that those operators cannot
compute run one after another, which only the CPU provider can do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treespec.bundle.schema import StoredTensor
from treespec.core.layers import SWIGLU_OAI_ALPHA, DecoderSpec, MoeSpec
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, HALF, MICROSOFT, Graph
from treespec_export.graph.mxfp4 import Mxfp4Stack
from treespec_export.graph.operators import gelu, silu
from treespec_export.graph.quantized_matmul import NBitsMatrix, unsigned_integers

_MASKED = -1e4  # stands for minus infinity, and is within fp16's range


def unfused_arithmetic(experts: MoeSpec) -> str | None:
    """Say what keeps experts from `MoE` and `QMoE` in any encoding, as the rest of a sentence, or return None."""
    if experts.activation != "silu":
        return "use GELU" if experts.activation == "gelu" else "use gpt-oss's SwiGLU"
    return "have biases or scales of their own" if experts.has_biases or experts.own_norms else None


def unfused_feature(experts: MoeSpec, gate_up: StoredTensor, down: StoredTensor) -> str | None:
    """Say the same of experts in these encodings."""
    if arithmetic := unfused_arithmetic(experts):
        return arithmetic
    if down.encoding == "mxfp4":
        return "are in MXFP4"
    has_minima = gate_up.minima_offset is not None or down.minima_offset is not None
    if has_minima or gate_up.encoding != down.encoding or (down.encoding == "int4" and gate_up.block != down.block):
        return "have minima or mix formats"
    return None


def add_mixture(
    graph: Graph,
    spec: DecoderSpec,
    inputs: ir.Value,
    router_inputs: ir.Value,
    layer: int,
    dtype: ir.DataType,
    **qmoe_attributes: int,
) -> ir.Value:
    """Add one layer's router and experts, and return their weighted output. The experts run in `dtype`."""
    experts = spec.layers[layer].experts
    assert experts
    sigmoid = experts.scoring == "sigmoid"
    tokens = graph.reshape(inputs, -1, spec.hidden)
    routed = tokens if router_inputs is inputs else graph.reshape(router_inputs, -1, spec.hidden)
    logits = graph.op("MatMul", routed, graph.op("Transpose", graph.weight(spec.tensor(layer, "router")), perm=[1, 0]))
    if experts.has_biases:
        logits = graph.op("Add", logits, graph.weight(spec.tensor(layer, "router.bias")))
    scores = graph.op("Sigmoid" if sigmoid else "Softmax", logits)
    choice_scores = graph.op("Add", scores, graph.weight(spec.tensor(layer, "expert_bias"))) if sigmoid else scores
    if experts.kept_groups < experts.groups:
        choice_scores = _mask_other_groups(graph, choice_scores, experts.groups, experts.kept_groups)
    _, chosen = graph.node("TopK", choice_scores, graph.constant([experts.chosen]), outputs=2)
    weights = graph.op("Add", graph.op("GatherElements", scores, chosen, axis=1), graph.scalar(1e-20))

    stacks = [spec.tensor(layer, f"experts.{name}") for name in ("gate_up", "down")]
    if not unfused_feature(experts, *(graph.tensors[name] for name in stacks)):
        masked = _full_like(graph, scores, _MASKED)
        router_logits = graph.op("ScatterElements", masked, chosen, graph.op("Log", weights), axis=1)
        mixed = _add_fused_operator(graph, experts, stacks, tokens, router_logits, dtype, qmoe_attributes)
    else:
        assert dtype == FLOAT
        shares = graph.op("Div", weights, graph.op("ReduceSum", weights, graph.constant([1])))
        if experts.own_norms:
            scales = graph.op("Gather", graph.weight(spec.tensor(layer, "expert_scales")), chosen)
            shares = graph.op("Mul", shares, scales)
        mixed = _add_loop(graph, experts, stacks, tokens, chosen, shares)
    mixed = graph.op("Mul", mixed, graph.scalar(experts.scale))
    if not experts.normalize:
        mixed = graph.op("Mul", mixed, graph.op("ReduceSum", weights, graph.constant([1])))
    return graph.reshape(mixed, 1, -1, spec.hidden)


def _add_fused_operator(
    graph: Graph,
    experts: MoeSpec,
    stacks: Sequence[str],
    tokens: ir.Value,
    router_logits: ir.Value,
    dtype: ir.DataType,
    qmoe_attributes: Mapping[str, int],
) -> ir.Value:
    """Return the weighted mean [tokens, hidden] of each token's experts, from `MoE` or `QMoE`."""
    operands: list[ir.Value | None] = [graph.cast(value, FLOAT, dtype) for value in (tokens, router_logits)]
    for name in stacks:
        operands += _expert_operands(graph, name, experts.count, dtype)
    stored = graph.tensors[stacks[0]]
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
    return graph.cast(mixed, dtype, FLOAT)


def _add_loop(
    graph: Graph, experts: MoeSpec, stacks: Sequence[str], tokens: ir.Value, chosen: ir.Value, shares: ir.Value
) -> ir.Value:
    """Return the weighted sum from a loop over the experts in use. `chosen` and their `shares` are [tokens, chosen].

    It is slower, since each of those experts is dequantized in every pass, and a CUDA graph cannot hold a loop.
    """
    op, (gate_up, down) = graph.op, (_expert_product(graph, name, experts) for name in stacks)
    shares, choices = graph.reshape(shares, -1, 1), graph.reshape(chosen, -1)
    in_use = op("Unique", choices)

    def add_expert(iteration: ir.Value, mixed: ir.Value) -> ir.Value:
        expert = op("Gather", in_use, iteration)
        picks = graph.reshape(op("NonZero", op("Equal", choices, expert)), -1)
        rows = op("Div", picks, graph.constant(experts.chosen))
        both = graph.reshape(gate_up(op("Gather", tokens, rows), expert), -1, experts.width, 2)
        gates, ups = (op("Gather", both, graph.constant(index), axis=2) for index in (0, 1))  # they are interleaved
        weighted = op("Mul", down(_activate(graph, experts, gates, ups), expert), op("Gather", shares, picks))
        return op("ScatterND", mixed, graph.reshape(rows, -1, 1), weighted, reduction="add")

    hidden = graph.tensors[stacks[0]].shape[1]
    return graph.loop(op("Size", in_use), _full_like(graph, tokens, 0), ["rows", hidden], add_expert)


def _expert_product(graph: Graph, name: str, experts: MoeSpec) -> Callable[[ir.Value, ir.Value], ir.Value]:
    """Prepare a stack outside the loop. Return a function that applies one expert's matrix and any bias."""
    op, encoding = graph.op, graph.tensors[name].encoding
    biases = graph.reshape(graph.weight(f"{name}.bias"), experts.count, -1) if experts.has_biases else None
    stack: NBitsMatrix | Mxfp4Stack | ir.Value
    if encoding in ("int4", "int8"):
        stack = NBitsMatrix.of(graph, name, FLOAT, experts.count)
    elif encoding == "mxfp4":
        stack = Mxfp4Stack(graph, name, experts.count)
    else:
        stack = _float_stack(graph, name, experts.count, FLOAT)

    def multiply(inputs: ir.Value, expert: ir.Value) -> ir.Value:
        if isinstance(stack, NBitsMatrix):
            product = stack.select(expert).multiply(inputs)
        else:
            matrix = stack.dequantize(expert) if isinstance(stack, Mxfp4Stack) else op("Gather", stack, expert)
            product = op("Gemm", inputs, matrix, transB=1)
        return op("Add", product, op("Gather", biases, expert)) if biases else product

    return multiply


def _activate(graph: Graph, experts: MoeSpec, gates: ir.Value, ups: ir.Value) -> ir.Value:
    op = graph.op
    if experts.activation != "swiglu_oai":
        return op("Mul", (gelu if experts.activation == "gelu" else silu)(graph, gates), ups)
    limit = graph.scalar(experts.swiglu_limit)
    gates, ups = op("Min", gates, limit), op("Max", op("Min", ups, limit), op("Neg", limit))
    activated = op("Mul", gates, op("Sigmoid", op("Mul", gates, graph.scalar(SWIGLU_OAI_ALPHA))))
    return op("Mul", activated, op("Add", ups, graph.scalar(1)))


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
        return [_float_stack(graph, name, count, dtype), None]
    is_int4 = stored.encoding == "int4"
    integers = unsigned_integers(graph, name, [count, outputs, width // (1 + is_int4)])
    return [integers, graph.scales(name, dtype, [count, outputs, width // stored.block][: 2 + is_int4]), None]


def _float_stack(graph: Graph, name: str, count: int, dtype: ir.DataType) -> ir.Value:
    """Return unquantized experts [count, outputs, inputs], cast to `dtype`."""
    stored = graph.tensors[name]
    stored_type, shape = (
        HALF if stored.encoding == "fp16" else FLOAT,
        [count, stored.shape[0] // count, stored.shape[1]],
    )
    return graph.cast(graph.external(name, stored.offset, stored_type, shape), stored_type, dtype)


def _full_like(graph: Graph, values: ir.Value, number: float) -> ir.Value:
    """Return `number` in the shape of `values`. It uses arithmetic, because a Shape node would run on the CPU."""
    return graph.op("Add", graph.op("Mul", values, graph.scalar(0)), graph.scalar(number))
