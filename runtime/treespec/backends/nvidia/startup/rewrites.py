"""Rewriting a bundle's graph for TensorRT. This happens at each build, so that older bundles benefit too."""

import onnx
from onnx import TensorProto, helper


def rewrite_for_tensorrt(model: onnx.ModelProto, fp32_sums: bool) -> None:
    """Rewrite the model in place. Its results change only by rounding."""
    nodes = _sum_in_fp32(model.graph) if fp32_sums else list(model.graph.node)
    nodes = _scale_queries(model.graph, nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _sum_in_fp32(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes with casts around each product with fp16 weights.

    TensorRT may add up such a product in fp16, and for a wide model that error alone fails the check on first use.
    A cast of both operands to fp32 asks TensorRT for fp32 sums, and the weights stay in fp16.
    """
    weight_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in weight_types:
            weight_types[node.output[0]] = helper.get_node_attr_value(node, "to")
        elif node.op_type in ("Transpose", "DequantizeLinear") and node.input[-1] in weight_types:
            weight_types[node.output[0]] = weight_types[node.input[-1]]  # DequantizeLinear has its scales' type
        if node.op_type != "MatMul" or weight_types.get(node.input[1]) != TensorProto.FLOAT16:
            nodes.append(node)
            continue
        # Each product has casts of its own. With a shared one, TensorRT-RTX stores fp16 weights in fp32.
        left, right, sums = (f"{node.output[0]}.{role}" for role in ("left", "right", "sums"))
        for operand, widened in zip(node.input, (left, right), strict=True):
            nodes.append(_node("Cast", [operand], widened, to=TensorProto.FLOAT))
        nodes.append(_node("MatMul", [left, right], sums))
        nodes.append(_node("Cast", [sums], node.output[0], to=TensorProto.FLOAT16))
    return nodes


def _scale_queries(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the nodes with each Attention's scale moved to its queries.

    TensorRT's parser multiplies the whole key cache by the scale's square root. A scale of 1 avoids that.
    """
    input_types = {value.name: value.type.tensor_type for value in graph.input}
    rewritten = []
    for node in nodes:
        if node.op_type == "Attention":
            queries, present_keys, *_ = node.input
            keys = input_types[present_keys.replace("present_", "past_")]  # [1, heads, slots, head_dim]
            attributes = {attribute.name: attribute for attribute in node.attribute}
            scale = attributes["scale"].f if "scale" in attributes else keys.shape.dim[3].dim_value ** -0.5
            factor, scaled = f"{node.output[0]}.scale", f"{node.output[0]}.queries"
            value = helper.make_tensor(factor, keys.elem_type, [1], [scale])
            rewritten += [_node("Constant", [], factor, value=value), _node("Mul", [queries, factor], scaled)]
            node.input[0] = scaled
            if "scale" in attributes:
                node.attribute.remove(attributes["scale"])
            node.attribute.append(helper.make_attribute("scale", 1.0))
        rewritten.append(node)
    return rewritten


def _node(operator: str, inputs: list[str], output: str, **attributes: int | TensorProto) -> onnx.NodeProto:
    node = helper.make_node(operator, inputs, [output], f"node_{output}")
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    return node
