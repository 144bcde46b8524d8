"""Reading a bundle's weights back in the checkpoint's layout, and checking them against the checkpoint."""

from pathlib import Path

import numpy as np

from treespec.bundle.manifest import WEIGHTS, Bundle, StoredTensor
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.models.architecture import read_architecture
from treespec_export.weights.mapping import plan_tensors

_STEPS_TO_PEAK = {"int4": 7, "int8": 127}
_SMALLEST_STEP = float(np.finfo(np.float16).smallest_subnormal)
# Rounding to nearest leaves a root-mean-square error of 0.29 steps, and never more than half a step. GPTQ, which
# only int4 gets, moves weights further on purpose. Unrelated int4 weights are more than three steps apart.
_MAX_ERROR_IN_STEPS = {"int4": 0.75, "int8": 0.51, "fp16": 0.51, "fp32": 0.51}


def read_checked_weights(folder: Path, bundle: Bundle) -> dict[str, Floats]:
    """Return the target model's dequantized weights, with the names and shapes that they have in the checkpoint.

    Raise if one of them is further from the checkpoint's tensor than rounding can take it.
    """
    checkpoint, manifest = Checkpoint(folder), bundle.manifest
    weights: dict[str, Floats] = {}
    with (bundle.folder / WEIGHTS).open("rb") as file:
        reader = WeightReader(file, manifest.tensors)
        for tensor in plan_tensors(read_architecture(folder), checkpoint, manifest.precision):
            stored = manifest.tensors[tensor.name]
            for source, values in tensor.split_into_sources(reader.whole(tensor.name)).items():
                rows = tensor.rows or range(len(values))
                error = _error_in_steps(np.concatenate(list(checkpoint.slices(source, rows))), values, stored)
                if not error <= _MAX_ERROR_IN_STEPS[stored.encoding]:
                    raise TreespecError(
                        f"The bundle's {tensor.name} is {error:.3g} rounding steps from {source} in the checkpoint. "
                        f"That is too far off for {stored.encoding}, so no bundle was written. Export again. "
                        "If it happens again, treespec converts this model wrongly; try another --precision."
                    )
                if source not in weights:
                    weights[source] = np.empty(checkpoint.tensors[source].shape, np.float32)
                weights[source][rows.start : rows.stop] = values
    return weights


def _error_in_steps(original: Floats, found: Floats, stored: StoredTensor) -> float:
    """Return the root-mean-square error, in units of the distance between two values that the encoding can hold.

    The steps come from the original weights and not from the stored scales, which may be the thing that is wrong.
    """
    original, found = (values.reshape(-1, values.shape[-1]) for values in (original, found))
    if stored.block is None:
        # fp16 has ten bits of mantissa. The constant covers a norm's offset, which is added and removed in float32.
        steps = np.abs(original) / 1024 + 4 * _SMALLEST_STEP
    else:
        width = original.shape[1]
        peaks = np.maximum.reduceat(np.abs(original), np.arange(0, width, stored.block), axis=1)
        steps = np.repeat(peaks / _STEPS_TO_PEAK[stored.encoding] + _SMALLEST_STEP, stored.block, axis=1)[:, :width]
    return float(np.sqrt(np.square((found - original) / steps).mean(dtype=np.float64)))
