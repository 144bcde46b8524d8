"""Writing a program of treespec's own GPU kernels as an ONNX graph of TensorRT plugins."""

import numpy as np

from treespec_export.graph import ir
from treespec_export.graph.builder import Graph
from treespec_trt.plugin_node import NAMESPACE, NODE_FIELD, VERSION, PluginNode, plugin_name
from treespec_trt.program import Program


def add_program(graph: Graph, program: Program) -> None:
    """Add a plugin node for each of the program's nodes. The weights become inputs, so an engine holds none."""

    def describe(name: str) -> tuple[str, ir.DataType, tuple[int | str, ...]]:
        tensor = program.tensors[name]
        return name, ir.DataType.from_numpy(np.dtype(tensor.dtype)), tensor.shape

    values = {name: graph.input(*describe(name)) for name in (*program.inputs, *program.weights)}
    for node in program.nodes:
        results = graph.node(
            plugin_name(type(node.operation)),
            *(values[name] for name in node.inputs.values()),
            outputs=len(node.outputs),
            domain=NAMESPACE,
            plugin_namespace=NAMESPACE,
            plugin_version=VERSION,
            **{NODE_FIELD: PluginNode.of(node, program.tensors).to_json()},
        )
        for name, result in zip(node.outputs.values(), results, strict=True):
            result.name, values[name] = name, result
    for name in program.outputs:
        graph.output(values[name], *describe(name))
