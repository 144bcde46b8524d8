"""Bundles of any tiny checkpoint in which each matrix has a chosen format, as if the checkpoint had been quantized.

    bundle = export_in_formats(folder, MINIMA_32)                        # every matrix alike
    bundle = export_in_formats(folder, mixed, drafter=drafter)           # all formats, differing by matrix and layer
    bundle = export_in_formats(folder, lambda name: INT8 if "v_proj" in name else BLOCK_32)

`stored_weights.model_with_stored_weights(folder, bundle)` is the reference for such a bundle.
"""

import re
import zlib
from dataclasses import replace
from unittest import mock

import numpy as np

from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.pipeline import export
from treespec_export.quantization.blocks import BlockFormat, QuantizedRows
from treespec_export.steps import model_files

BLOCK_64, BLOCK_32 = BlockFormat(4, 64), BlockFormat(4, 32)
MINIMA_64, MINIMA_32 = BlockFormat(4, 64, has_minima=True), BlockFormat(4, 32, has_minima=True)
INT4_FORMATS = {"block-64": BLOCK_64, "block-32": BLOCK_32, "minima-64": MINIMA_64, "minima-32": MINIMA_32}
INT8 = "int8"  # with a scale for each row, which a bundle keeps
SIX_BITS, EIGHT_BITS = 6, 8  # types that a bundle cannot keep, like Q6_K and Q8_0. None leaves a matrix wide


def mixed(name):
    """Give the matrices of one layer different formats, and each layer others. Stacked ones are kept as they are."""
    layer = int(match[1]) if (match := re.search(r"layers\.(\d+)\.", name)) else 0
    groups = ["v_proj", "o_proj|out_proj|dense", r"experts\.(\d+\.)?down", "down_proj", "experts", "gate_|up_proj", ""]
    group = next(index for index, pattern in enumerate(groups) if re.search(pattern, name))
    return [INT8, BLOCK_32, MINIMA_64, BLOCK_64, MINIMA_32][(group + 2 * layer) % 5]


def quantize(matrix, chosen, seed=0):
    """Return `QuantizedRows` near the matrix, and their weights. Half of the scales are negative, where they may be."""
    block = matrix.shape[1] if chosen == INT8 else chosen.block
    blocks = matrix.reshape(len(matrix), -1, block).astype(np.float64)
    is_flipped = np.random.default_rng(seed).random(blocks.shape[:2]) < (0 if chosen in (INT8, BLOCK_64) else 0.5)
    low, high, minima = blocks.min(2), blocks.max(2), None
    if chosen != INT8 and chosen.has_minima:
        lowest, highest, steps = 0, 15, (high - low) / 15
        minima = np.where(is_flipped, high, low).astype(np.float16)
    else:
        lowest, highest = (-128, 127) if chosen == INT8 else (-8, 7)
        steps = np.maximum(high, -low) / -lowest
    scales = (np.maximum(steps, 1e-6) * np.where(is_flipped, -1, 1)).astype(np.float16)
    offsets = 0 if minima is None else minima[..., None].astype(np.float32)
    integers = np.rint((blocks - offsets) / scales[..., None]).clip(lowest, highest).astype(np.int8)
    weights = (integers * scales[..., None].astype(np.float32) + offsets).reshape(matrix.shape)
    stored = integers.reshape(matrix.shape).view(np.uint8)
    if chosen != INT8:
        stored = stored[:, 0::2] % 16 + stored[:, 1::2] % 16 * 16
    return QuantizedRows(8 if chosen == INT8 else 4, stored, scales, minima), weights


class FormattedCheckpoint(Checkpoint):
    """A checkpoint whose matrices are quantized as it is opened. `formats` is one, or a function of a tensor's name."""

    def __init__(self, folder, formats):
        super().__init__(folder)
        self.is_standard, self._quantized = False, {}
        for name, tensor in self.tensors.items():
            chosen, width = formats(name) if callable(formats) else formats, tensor.shape[-1]
            if chosen is None or len(tensor.shape) < 2 or width % getattr(chosen, "block", 32):
                continue
            self.quantization = "TEST"
            if chosen in (SIX_BITS, EIGHT_BITS):
                self.tensors[name] = replace(tensor, dtype="TEST", bits=chosen)
                continue
            rows, weights = quantize(self.read(name).reshape(-1, width), chosen, zlib.crc32(name.encode()))
            self._quantized[name] = rows, weights.reshape(tensor.shape)
            self.tensors[name] = replace(tensor, dtype="TEST", bits=rows.bits, block_format=rows.format)

    def slices(self, name, rows=None):
        if name not in self._quantized:
            return super().slices(name, rows)
        weights = self._quantized[name][1]
        return iter([weights[rows or range(len(weights))]])

    def quantized_slices(self, name, rows=None):
        whole, weights = self._quantized[name]
        arrays = (array.reshape(len(weights), -1, array.shape[1]) for array in whole.arrays)
        chosen = (array[rows or range(len(weights))] for array in arrays)
        yield QuantizedRows(whole.bits, *(array.reshape(-1, array.shape[2]) for array in chosen))


def quantized_as(formats, drafter=None, drafter_formats=None):
    """Return a context in which an export opens each checkpoint in `formats`, and `drafter` in `drafter_formats`."""

    def open_checkpoint(folder):
        return FormattedCheckpoint(folder, drafter_formats if folder == drafter else formats)

    return mock.patch.object(model_files, "open_checkpoint", open_checkpoint)


def export_in_formats(folder, formats, destination=None, drafter=None, **settings):
    """Export a checkpoint with its matrices in `formats`, by default to a folder beside it, and for the CPU alone.

    A drafter has the same formats.
    """
    settings = {"backends": ["cpu"], "warm_prompts": 0, "drafter": drafter} | settings
    with quantized_as(formats):
        return export(folder, destination or folder.parent / "bundle", **settings)[0]
