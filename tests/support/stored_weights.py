"""A bundle's weights as ONNX reads them, a transformers model that holds exactly those, and faults to plant in them."""

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from checkpoints import reference_model
from gpt_oss_checkpoints import decode_mxfp4
from treespec.bundle.hashing import describe_file
from treespec.core.layers import DecoderSpec
from treespec_export import pipeline
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import read_architecture
from treespec_export.weights.mapping import plan_tensors


def dequantized(integers, scales, shape, bits, minima=None):
    """Dequantize with ONNX's own reference implementation, which defines the meaning of the stored bytes."""
    kind = getattr(onnx.TensorProto, f"INT{bits}" if minima is None else f"UINT{bits}")
    stored = [
        onnx.helper.make_tensor("integers", kind, shape, integers.tobytes(), raw=True),
        onnx.numpy_helper.from_array(scales.astype(np.float32), "scales"),
    ]
    block = shape[1] // scales.shape[1]
    node = onnx.helper.make_node("DequantizeLinear", ["integers", "scales"], ["matrix"], axis=1, block_size=block)
    output = onnx.helper.make_tensor_value_info("matrix", onnx.TensorProto.FLOAT, shape)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [output], stored))
    matrix = ReferenceEvaluator(model).run(None, {})[0]
    return matrix if minima is None else matrix + minima.astype(np.float32).repeat(block, axis=1)


def stored_tensor(bundle, name):
    stored, path = bundle.manifest.tensors[name], bundle.folder / "weights.bin"
    count, bits = int(np.prod(stored.shape)), int(stored.encoding.lstrip("intfpmx"))
    data = np.fromfile(path, np.uint8, count * bits // 8, offset=stored.offset)
    if stored.encoding == "mxfp4":
        exponents = np.fromfile(path, np.uint8, count // 32, offset=stored.scales_offset)
        return decode_mxfp4(data.reshape(-1, 16), exponents).reshape(stored.shape)
    if stored.block is None:
        return data.view(f"float{bits}").reshape(stored.shape)

    def per_block(offset):
        return np.fromfile(path, np.float16, count // stored.block, offset=offset).reshape(stored.shape[0], -1)

    minima = stored.minima_offset and per_block(stored.minima_offset)
    return dequantized(data, per_block(stored.scales_offset), stored.shape, bits, minima)


def stored_as_planned(bundle, tensor):
    """Return a tensor of a plan for fp32, whether the bundle has it whole or in two parts."""
    parts = dict.fromkeys(tensor.name.replace(".qkv", part) for part in (".qkv", ".qk", ".v", ".q", ".kv"))
    names = [name for name in parts if name in bundle.manifest.tensors]
    return np.concatenate([stored_tensor(bundle, name) for name in names]).astype(np.float32)


def model_with_stored_weights(folder, bundle):
    """Return the checkpoint's model in transformers, with the bundle's dequantized weights in place of its own."""
    model = reference_model(folder)
    parameters = model.state_dict()
    for tensor in plan_tensors(read_architecture(folder), Checkpoint(folder), "fp32"):
        for source, part in tensor.split_into_sources(stored_as_planned(bundle, tensor)).items():
            parameters[source][np.concatenate(tensor.row_ranges(source))] = torch.tensor(part)
    return model


FAULTY = "layers.1.up"  # each fault below affects this matrix alone


def edit_after_writing(monkeypatch, edit):
    """Make exports call `edit` with the faulty matrix's bytes and scales, mapped from the new weights file."""
    write_weights = pipeline.write_weights

    def write_and_edit(path, plan, tensors, progress):
        write_weights(path, plan, tensors, progress)
        stored = tensors[FAULTY]
        count = int(np.prod(stored.shape))
        integers = np.memmap(path, np.uint8, "r+", stored.offset, count // (2 if stored.encoding == "int4" else 1))
        edit(integers, np.memmap(path, np.float16, "r+", stored.scales_offset, count // stored.block))
        return describe_file(path)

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
