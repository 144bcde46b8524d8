"""Runs one of treespec's CPU operators by itself."""

from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

import treespec_cpu
from stored_weights import dequantized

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


def random_matrix(generator, outputs, inputs, block_format):
    """Return a random quantized matrix twice: packed for the operators, and dequantized as ONNX would."""
    bits, block, has_minima, is_mxfp4 = block_format
    integers = generator.integers(0, 256, (outputs, inputs * bits // 8), np.uint8)
    packed = np.empty(block_format.packed_shape(outputs, inputs), np.uint8)
    if is_mxfp4:
        LIBRARY.pack(
            block_format, packed, integers, scales := generator.integers(119, 123, (outputs, inputs // 32), np.uint8)
        )
        return packed, mxfp4_values(integers, scales)
    scales = generator.normal(0, 0.3 / 2**bits, (outputs, inputs // block if bits == 4 else 1)).astype(np.float16)
    minima = (generator.normal(-7, 2, scales.shape) * scales).astype(np.float16) if has_minima else None
    LIBRARY.pack(block_format, packed, integers, scales, minima)
    if minima is None:
        return packed, dequantized(integers, scales, [outputs, inputs], bits)
    unsigned = np.stack([integers & 15, integers >> 4], axis=-1).reshape(outputs, -1, block)
    return packed, (unsigned * scales[..., None].astype(float) + minima[..., None]).reshape(outputs, inputs)


def mxfp4_values(integers, scales):
    """Decode MXFP4 with ml_dtypes' two formats."""
    nibbles = np.stack([integers & 15, integers >> 4], axis=-1).reshape(*scales.shape, 32)
    values = (
        nibbles.view(ml_dtypes.float4_e2m1fn).astype(float)
        * scales.view(ml_dtypes.float8_e8m0fnu).astype(float)[..., None]
    )
    return values.reshape(len(integers), -1)


def round_to_int8(values, block_format, kernels):
    """Quantize activations as these kernels do for a matrix of this format, and return what they stand for."""
    blocks = values.reshape(-1, block_format.block)
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    if block_format.bits == 8 and kernels[0] in map(LIBRARY.kernels.get, ["avx2", "avx512"]):
        peaks = np.maximum(peaks, np.abs(blocks[:, ::2] + blocks[:, 1::2]).max(axis=1, keepdims=True))
    return (np.rint(blocks * (127 / np.maximum(peaks, 1e-9))) * (peaks / 127)).reshape(values.shape).astype(float)
