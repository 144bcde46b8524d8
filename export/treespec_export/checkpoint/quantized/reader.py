"""Reading a quantized safetensors checkpoint as if it held floats under transformers' names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.quantized.arrays import DTYPES, StoredArray, locate_arrays
from treespec_export.checkpoint.quantized.gptq_awq import open_awq, open_gptq
from treespec_export.checkpoint.quantized.matrices import FloatMatrix, Matrix
from treespec_export.checkpoint.quantized.mlx import MlxCheckpoint, is_changed_by_mlx, open_mlx
from treespec_export.checkpoint.quantized.mxfp4 import open_mxfp4
from treespec_export.checkpoint.quantized.parts import Parts
from treespec_export.checkpoint.quantized.scaled import open_scaled
from treespec_export.checkpoint.quantized.settings import Layout, Quantization, read_quantization
from treespec_export.checkpoint.reader import FLOAT_TYPES, Checkpoint, SourceTensor
from treespec_export.checkpoint.tensor_names import is_encoder, is_mtp
from treespec_export.quantization.blocks import QuantizedRows

_OPENERS: dict[Layout, Callable[[Parts, Quantization], Matrix]] = {
    "gptq": open_gptq,
    "gptq_v2": open_gptq,
    "awq": open_awq,
    "scaled": open_scaled,
    "mlx": open_mlx,
    "mxfp4": open_mxfp4,
}
_PART_OF_MODULE = re.compile(r"(.+)\.(qweight|qzeros|scales|biases|g_idx)")
_PART_OF_MXFP4 = re.compile(r"(.+\.experts\.\w+_proj)_(blocks|scales)")
_PART_OF_WEIGHT = re.compile(
    r"(.+\.weight|.+\.experts\.\w+_proj)(_packed|_shape|_scale|_scale_inv|_scale_2|_global_scale|_zero_point|_g_idx)?"
)
# treespec rounds activations in its own way, and keeps the KV cache wide.
_FOR_ACTIVATIONS = re.compile(
    r"[._](?:(?:input|output|activation|q|k|v|kv|prob)_(?:scale|scale_ub|global_scale|zero_point)|[kv]_bias)$"
)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Open the safetensors of a checkpoint's folder, whether they are quantized or not."""
    quantization = read_quantization(folder)
    checkpoint = QuantizedCheckpoint(folder, quantization) if quantization else Checkpoint(folder)
    return MlxCheckpoint(checkpoint) if is_changed_by_mlx(checkpoint) else checkpoint


class QuantizedCheckpoint(Checkpoint):
    """A checkpoint in which the tensors of each quantized module appear as its one weight.

    Opening it reads the scales and zero points, which decide whether a bundle can keep a matrix's integers.
    """

    def __init__(self, folder: Path, quantization: Quantization) -> None:
        super().__init__(folder)
        self.is_standard = False
        self.tensors = {name: each for name, each in self.tensors.items() if not _FOR_ACTIVATIONS.search(name)}
        self._matrices: dict[str, list[Matrix]] = {}  # a stack of experts has one for each
        files = {path: locate_arrays(path) for path in {tensor.path for tensor in self.tensors.values()}}
        for name, stored_names in self._group_by_weight().items():
            stored = {part: self.tensors[each] for part, each in stored_names.items()}
            parts = Parts(folder, name, {part: files[each.path][each.key] for part, each in stored.items()})
            try:
                tensor = self._open(parts, quantization) if _is_quantized(parts, quantization) else stored["weight"]
            except TreespecError:
                if is_mtp(name):  # its tensors stay as they are, so the head is left out, and the model still runs
                    continue
                raise
            for each in stored_names.values():
                del self.tensors[each]
            self.tensors[name] = tensor
        self.quantization = quantization.name if self._matrices else None
        # AutoGPTQ has given every quantized module a bias, even in models that have none.
        biases = {name.removesuffix("weight") + "bias" for name in self._matrices} & self.tensors.keys()
        arrays = {name: files[self.tensors[name].path][self.tensors[name].key] for name in biases}
        self.optional = frozenset(
            name for name, each in arrays.items() if each.dtype in DTYPES and not each.read().any()
        )

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        if name not in self._matrices:
            return super().slices(name, rows)
        matrices = self._matrices[name]
        if len(self.tensors[name].shape) == 2:
            return matrices[0].slices(rows)
        return (np.concatenate(list(matrices[each].slices(None)))[None] for each in rows or range(len(matrices)))

    def quantized_slices(self, name: str, rows: range | None = None) -> Iterator[QuantizedRows]:
        matrices = self._matrices[name]
        if len(self.tensors[name].shape) == 3 and rows:
            matrices, rows = matrices[rows.start : rows.stop], None
        for matrix in matrices:
            assert not isinstance(matrix, FloatMatrix)
            yield from matrix.quantized_slices(rows)

    def _group_by_weight(self) -> dict[str, dict[str, str]]:
        """Return the names of the text model's tensors, by the weight that they make and then by their part in it."""
        weights: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.tensors:
            if is_encoder(name):
                continue
            if match := _PART_OF_MODULE.fullmatch(name):
                weights[f"{match[1]}.weight"][match[2]] = name
            elif match := _PART_OF_MXFP4.fullmatch(name):
                weights[f"{match[1]}_blocks"][match[2]] = name
            elif match := _PART_OF_WEIGHT.fullmatch(name):
                weights[match[1]][f"weight{match[2] or ''}"] = name
        return weights

    def _open(self, parts: Parts, quantization: Quantization) -> SourceTensor:
        first = next(iter(parts.arrays.values()))
        experts = _split_stack(parts)
        matrices = []
        for each in experts or [parts]:
            matrices.append(_OPENERS[quantization.layout](each, quantization))
            if each.arrays:
                each.refuse(f"has a {min(each.arrays)}, which its format does not use")
        formats = {matrix.block_format for matrix in matrices}
        self._matrices[parts.name] = matrices
        return SourceTensor(
            first.path,
            parts.name,
            [len(experts), *matrices[0].shape] if experts else list(matrices[0].shape),
            quantization.name,
            matrices[0].bits,
            formats.pop() if len(formats) == 1 else None,
        )


def _is_quantized(parts: Parts, quantization: Quantization) -> bool:
    """Tell whether a weight is stored as anything but floats. Beside those, compressed-tensors may save its scales."""
    is_wide = "weight" in parts and parts.arrays["weight"].dtype in FLOAT_TYPES
    return not is_wide or not (len(parts.arrays) == 1 or (quantization.is_simulated and "weight_packed" not in parts))


def _split_stack(parts: Parts) -> list[Parts]:
    """Return the parts of each expert, or nothing if the weight is a single matrix."""
    weight = parts.arrays.get("weight") or parts.arrays.get("blocks")
    if weight is None or len(weight.shape) < 3:
        return []
    count = weight.shape[0]

    def of_expert(array: StoredArray, expert: int) -> StoredArray:
        return array.at(expert) if array.shape[:1] == (count,) and array.dtype in DTYPES else array

    return [
        Parts(parts.folder, parts.name, {part: of_expert(array, expert) for part, array in parts.arrays.items()})
        for expert in range(count)
    ]
