"""A bundle's weights as ONNX reads them, a transformers model that holds exactly those, and faults to plant in them."""

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from checkpoints import reference_model
from treespec.core.layers import DecoderSpec
from treespec_export import pipeline
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import read_architecture
from treespec_export.weights.mapping import plan_tensors


def dequantized(integers, scales, shape, bits):
    """Dequantize with ONNX's own reference implementation, which defines the meaning of the stored bytes."""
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
    """Return the checkpoint's model in transformers, with the bundle's dequantized weights in place of its own."""
    model = reference_model(folder)
    parameters = model.state_dict()
    for tensor in plan_tensors(read_architecture(folder), Checkpoint(folder), bundle.manifest.precision):
        values = stored_tensor(bundle, tensor.name).astype(np.float32)
        for source, part in tensor.split_into_sources(values).items():
            parameters[source][np.concatenate(tensor.row_ranges(source))] = torch.tensor(part)
    return model


FAULTY = "layers.1.up"  # each fault below affects this matrix alone


def edit_after_writing(monkeypatch, edit):
    """Make exports call `edit` with the faulty matrix's bytes and scales, mapped from the new weights file."""
    write_weights = pipeline.write_weights

    def write_and_edit(path, *arguments, **settings):
        tensors = write_weights(path, *arguments, **settings)
        stored = tensors[FAULTY]
        count = int(np.prod(stored.shape))
        integers = np.memmap(path, np.uint8, "r+", stored.offset, count // (2 if stored.encoding == "int4" else 1))
        edit(integers, np.memmap(path, np.float16, "r+", stored.scales_offset, count // stored.block))
        return tensors

    monkeypatch.setattr(pipeline, "write_weights", write_and_edit)


def swap_nibbles(monkeypatch):
    edit_after_writing(monkeypatch, lambda integers, scales: np.copyto(integers, integers << 4 | integers >> 4))


def inflate_scales(monkeypatch):
    edit_after_writing(monkeypatch, lambda integers, scales: np.copyto(scales, scales * 1.3))


def shift_scales(monkeypatch):
    """Give each block the scale of the block before it."""
    edit_after_writing(monkeypatch, lambda integers, scales: np.copyto(scales, np.roll(scales, 1)))


def read_the_wrong_layer(monkeypatch):
    """Leave the weights intact, and make the graphs use the first layer's matrix in the second layer."""
    tensor = DecoderSpec.tensor
    monkeypatch.setattr(DecoderSpec, "tensor", lambda *arguments: tensor(*arguments).replace(FAULTY, "layers.0.up"))
