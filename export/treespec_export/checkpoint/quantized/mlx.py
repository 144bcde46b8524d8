"""MLX's layout of a quantized matrix, and undoing what mlx-lm changes when it converts a model."""

import re
from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.quantized.matrices import Bytes, FloatMatrix, IntegerMatrix, Matrix, Mxfp4Matrix
from treespec_export.checkpoint.quantized.parts import Parts
from treespec_export.checkpoint.quantized.settings import Quantization
from treespec_export.checkpoint.reader import FLOAT_TYPES, Checkpoint
from treespec_export.checkpoint.tensor_names import name_in_text_model
from treespec_export.quantization.blocks import QuantizedRows

# For the bits and the group size of NVFP4 and MXFP8: the types of the weights and of the scales.
_FLOAT_MODES = {
    (4, 16): (ml_dtypes.float4_e2m1fn, "F8_E4M3"),
    (8, 32): (ml_dtypes.float8_e4m3fn, "F8_E8M0"),
}
_STACKED_EXPERTS = re.compile(r"\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+_proj)(?:\.weight|\.(bias))$")
_SHIFTED_NORM = re.compile(
    r"(norm|layers\.\d+\.(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm))\.weight"
)


def open_mlx(parts: Parts, quantization: Quantization) -> Matrix:
    weight = parts.take("weight", ["U32"], [None, None])
    outputs, words = weight.shape
    default = quantization.bits, quantization.tiles[0][1]
    bits, group = quantization.modules.get(name_in_text_model(parts.name).removesuffix(".weight"), default)
    scales = parts.take("scales", (*FLOAT_TYPES, "U8"), [outputs, None])
    shape = outputs, scales.shape[1] * group
    if shape[1] * bits != words * 32:
        parts.refuse(f"has {words} words and {scales.shape[1]} scales a row, not {bits} bits in groups of {group}")

    def read_packed(rows: range) -> Bytes:
        return weight.read(rows).view(np.uint8)

    if scales.dtype != "U8":
        biases = parts.take("biases", FLOAT_TYPES, scales.shape)
        return IntegerMatrix(parts, shape, bits, group, read_packed, scales.read, minima=biases.read)
    if (bits, group) == (4, 32):
        return Mxfp4Matrix(parts, shape, read_packed, scales.read)
    if (bits, group) not in _FLOAT_MODES:
        parts.refuse(f"has scales of one byte, which {bits} bits in groups of {group} never have")
    dtype, scale_type = _FLOAT_MODES[bits, group]
    return FloatMatrix(parts, shape, dtype, bits, group, read_packed, replace(scales, dtype=scale_type).read)


def is_changed_by_mlx(checkpoint: Checkpoint) -> bool:
    return any(map(_STACKED_EXPERTS.search, checkpoint.tensors)) or bool(_find_turned_convolutions(checkpoint))


class MlxCheckpoint(Checkpoint):
    """A checkpoint that mlx-lm converted, quantized or not, with the tensors that transformers would have.

    mlx-lm makes a module of each stack of experts, under a name that depends on the family. In Qwen3.5, it also swaps
    the last two axes of the convolutions, and adds to the norms the 1 that transformers adds as it runs. Only the
    convolutions show that this was done.
    """

    def __init__(self, stored: Checkpoint) -> None:
        self.folder, self.quantization, self.is_standard = stored.folder, stored.quantization, False
        self._stored, self._convolutions = stored, _find_turned_convolutions(stored)
        self._names = {_STACKED_EXPERTS.sub(_name_stack, name): name for name in stored.tensors}
        self.tensors = {name: stored.tensors[own] for name, own in self._names.items()}
        for name in self._convolutions:
            channels, kernel, _ = self.tensors[name].shape
            self.tensors[name] = replace(self.tensors[name], shape=[channels, 1, kernel])

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        is_shifted = self._convolutions and _SHIFTED_NORM.fullmatch(name_in_text_model(name))
        for values in self._stored.slices(self._names[name], rows):
            if name in self._convolutions:
                yield values.swapaxes(1, 2)
            else:
                yield values - 1 if is_shifted else values

    def quantized_slices(self, name: str, rows: range | None = None) -> Iterator[QuantizedRows]:
        return self._stored.quantized_slices(self._names[name], rows)


def _name_stack(match: re.Match[str]) -> str:
    return f".experts.{match[1]}{'_bias' if match[2] else ''}"


def _find_turned_convolutions(checkpoint: Checkpoint) -> set[str]:
    shapes = {name: each.shape for name, each in checkpoint.tensors.items() if name.endswith(".conv1d.weight")}
    return {name for name, shape in shapes.items() if shape[2:] == [1] and shape[1] > 1}
