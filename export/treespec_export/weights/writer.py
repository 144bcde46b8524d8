"""Writing the bundle's one weights file, tensor by tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from treespec.bundle.schema import BYTES_PER_NUMBER, Precision, StoredTensor
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec.utils.progress import Progress
from treespec_export.quantization.rtn import block_for, quantize_int4, quantize_int8
from treespec_export.weights.planned import PlannedTensor

_ALIGNMENT = 64


def choose_encoding(tensor: PlannedTensor, precision: Precision) -> Precision:
    """Return the type in which a tensor is stored. Vectors, and matrices that cannot be quantized, stay fp32."""
    encoding = max(precision, tensor.min_precision, key=BYTES_PER_NUMBER.__getitem__)
    if len(tensor.shape) == 1 or (encoding.startswith("int") and not block_for(tensor.shape[1])):
        return "fp32"
    return encoding


def weights_size(plan: list[PlannedTensor], precision: Precision) -> int:
    """Estimate the size of the weights file in bytes, leaving out scales and padding."""
    return int(sum(math.prod(tensor.shape) * BYTES_PER_NUMBER[choose_encoding(tensor, precision)] for tensor in plan))


def write_weights(
    path: Path, plan: list[PlannedTensor], precision: Precision, progress: Progress
) -> dict[str, StoredTensor]:
    """Convert and write every planned tensor. Return where and how each is stored."""
    done, total = 0, sum(math.prod(tensor.shape) for tensor in plan)

    def read_with_progress(tensor: PlannedTensor) -> Iterator[Floats]:
        nonlocal done
        for values in tensor.slices():
            yield values
            done += values.size
            progress("Converting weights", done, total)

    with path.open("wb") as file:
        return {
            tensor.name: _write_tensor(file, tensor, choose_encoding(tensor, precision), read_with_progress(tensor))
            for tensor in plan
        }


def _write_tensor(file: BinaryIO, tensor: PlannedTensor, encoding: Precision, slices: Iterable[Floats]) -> StoredTensor:
    offset = _align(file)
    too_large = TreespecError(f"{tensor.name} has weights too large for {encoding}. Export with --precision fp32.")
    if encoding in ("fp16", "fp32"):
        for values in slices:
            if encoding == "fp16" and np.abs(values).max() > np.finfo(np.float16).max:
                raise too_large
            file.write(values.astype(np.float16 if encoding == "fp16" else np.float32, copy=False).data)
        return StoredTensor(encoding, tensor.shape, offset)

    quantize = quantize_int4 if encoding == "int4" else quantize_int8
    all_scales = []
    for values in slices:
        integers, scales = quantize(values)
        if not np.isfinite(scales).all():
            raise too_large
        file.write(integers.tobytes())
        all_scales.append(scales)
    scales_offset = _align(file)
    file.write(np.concatenate(all_scales).tobytes())
    return StoredTensor(encoding, tensor.shape, offset, tensor.shape[1] // scales.shape[1], scales_offset)


def view_last_rows(stored: StoredTensor, count: int) -> StoredTensor:
    """Describe the last `count` rows of a stored tensor as a tensor of their own, which shares its bytes."""
    skipped = math.prod([stored.shape[0] - count, *stored.shape[1:]])
    offset = stored.offset + int(skipped * BYTES_PER_NUMBER[stored.encoding])
    view = replace(stored, shape=[count, *stored.shape[1:]], offset=offset)
    if stored.block and stored.scales_offset is not None:
        return replace(view, scales_offset=stored.scales_offset + 2 * skipped // stored.block)
    return view


def _align(file: BinaryIO) -> int:
    """Pad the file to the next aligned offset, and return that offset."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    return file.tell()
