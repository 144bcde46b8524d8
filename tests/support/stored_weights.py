"""A bundle's weights as ONNX reads them, and a transformers model that holds exactly those."""

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from checkpoints import reference_model
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import read_architecture
from treespec_export.weights.mapping import plan_tensors


def dequantized(integers, scales, shape, bits):
    """By ONNX's own reference implementation, which fixes the meaning of the stored bytes."""
    kind = onnx.TensorProto.INT4 if bits == 4 else onnx.TensorProto.INT8
    stored = [
        onnx.helper.make_tensor("integers", kind, shape, integers.tobytes(), raw=True),
        onnx.numpy_helper.from_array(scales.astype(np.float32), "scales"),
    ]
    block = shape[1] // scales.shape[1]
    node = onnx.helper.make_node("DequantizeLinear", ["integers", "scales"], ["matrix"], axis=1, block_size=block)
    output = onnx.helper.make_tensor_value_info("matrix", onnx.TensorProto.FLOAT, shape)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [output], stored))
    return ReferenceEvaluator(model).run(None, {})[0]


def stored_tensor(bundle, name):
    stored, path = bundle.manifest.tensors[name], bundle.folder / "weights.bin"
    count, bits = int(np.prod(stored.shape)), int(stored.encoding.lstrip("intfp"))
    data = np.fromfile(path, np.uint8, count * bits // 8, offset=stored.offset)
    if stored.block is None:
        return data.view(f"float{bits}").reshape(stored.shape)
    scales = np.fromfile(path, np.float16, count // stored.block, offset=stored.scales_offset)
    return dequantized(data, scales.reshape(stored.shape[0], -1), stored.shape, bits)


def model_with_stored_weights(folder, bundle):
    model = reference_model(folder)
    parameters = model.state_dict()
    for tensor in plan_tensors(read_architecture(folder), Checkpoint(folder), bundle.manifest.precision):
        spans = [tensor.rows or range(shape[0]) for shape in tensor.sources.values()]
        parts = torch.tensor(stored_tensor(bundle, tensor.name)).split(list(map(len, spans)))
        for source, span, part in zip(tensor.sources, spans, parts, strict=True):
            parameters[source][span.start : span.stop] = part - tensor.offset
    return model
