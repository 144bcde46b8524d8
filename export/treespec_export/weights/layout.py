"""Placing the planned tensors in the weights file, before any is read."""

import math
from dataclasses import replace

from treespec.bundle.schema import BYTES_PER_NUMBER, TENSOR_ALIGNMENT, Precision, StoredTensor
from treespec_export.quantization.blocks import BlockFormat
from treespec_export.weights.encodings import Encoding, choose_encodings
from treespec_export.weights.planned import PlannedTensor


def lay_out(plan: list[PlannedTensor], precision: Precision | None) -> dict[str, StoredTensor]:
    """Return where and how each tensor is stored. Its values come first, and then any scales and any minima."""
    encodings, tensors, end = choose_encodings(plan, precision), {}, 0
    for tensor in plan:
        tensors[tensor.name] = stored = _place(tensor.shape, encodings[tensor.name], _align(end))
        end = stored.extents[-1][1]
    return tensors


def view_last_rows(stored: StoredTensor, count: int) -> StoredTensor:
    """Describe the last `count` rows of a stored tensor as a tensor of their own, which shares its bytes."""
    starts = [end - (end - start) * count // stored.shape[0] for start, end in stored.extents]
    return StoredTensor(stored.encoding, [count, *stored.shape[1:]], starts[0], stored.block, *starts[1:])


def _place(shape: list[int], encoding: Encoding, offset: int) -> StoredTensor:
    if not isinstance(encoding, BlockFormat):
        return StoredTensor(encoding, shape, offset)
    scales_offset = _align(offset + int(math.prod(shape) * BYTES_PER_NUMBER[encoding.encoding]))
    stored = StoredTensor(encoding.encoding, shape, offset, encoding.block, scales_offset)
    return replace(stored, minima_offset=_align(stored.extents[-1][1])) if encoding.has_minima else stored


def _align(offset: int) -> int:
    return offset + -offset % TENSOR_ALIGNMENT
