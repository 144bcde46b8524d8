"""Runs one of treespec's CPU operators by itself."""

from functools import cache

import numpy as np
import onnx
import onnxruntime

import treespec_cpu
from stored_weights import dequantized
from treespec_export.quantization.rtn import quantize_int4, quantize_int8

LIBRARY = treespec_cpu.load_library()
assert LIBRARY, "The CPU operators are not compiled. Run pip install -e ."


@cache
def make_session(operator, types, **attributes):
    inputs = [onnx.helper.make_tensor_value_info(str(at), each, None) for at, each in enumerate(types) if each]
    node = onnx.helper.make_node(
        operator, [str(at) if each else "" for at, each in enumerate(types)], ["y"], domain="treespec.cpu", **attributes
    )
    graph = onnx.helper.make_graph([node], "g", inputs, [onnx.helper.make_tensor_value_info("y", 1, None)])
    opsets = [onnx.helper.make_opsetid(*each) for each in [("", 23), ("treespec.cpu", 1)]]
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(LIBRARY.path))
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run(operator, *inputs, **attributes):
    """Run an operator, and return its output without the batch dimension. An input of None is left out."""
    types = tuple(None if each is None else onnx.helper.np_dtype_to_tensor_dtype(each.dtype) for each in inputs)
    attributes = ({"further_columns": 0, "epsilon": 1e-5} if operator == "Product" else {}) | attributes
    given = {str(at): each for at, each in enumerate(inputs) if each is not None}
    return make_session(operator, types, **attributes).run(None, given)[0][0]


def random_matrix(generator, outputs, inputs, bits):
    """Return a random quantized matrix twice: packed for the operators, and dequantized as ONNX would."""
    integers, scales = (quantize_int4 if bits == 4 else quantize_int8)(generator.normal(0, 0.1, (outputs, inputs)))
    packed = np.empty(treespec_cpu.packed_shape(outputs, inputs, bits), np.uint8)
    LIBRARY.pack(integers, scales, bits, packed)
    return packed, dequantized(integers, scales, [outputs, inputs], bits)


def round_to_int8(values):
    """Quantize activations as the kernels do, in blocks of 64, and return the floats that the result stands for."""
    blocks = values.reshape(-1, 64)
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    return (np.rint(blocks * (127 / np.maximum(peaks, 1e-9))) * (peaks / 127)).reshape(values.shape).astype(float)
