"""Reading a bundle's weights back in the checkpoint's layout, and checking them against the checkpoint.

Errors are measured in rounding steps, the distance between two neighbouring values that an encoding can hold. The
steps are worked out from the checkpoint, because the stored scales may be the thing that is wrong.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import StoredTensor
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.steps.locating import open_files
from treespec_export.weights.mapping import plan_tensors
from treespec_export.weights.planned import PlannedTensor
from treespec_export.weights.writer import kept_format

_INTEGER_RANGES = {"int4": (-8, 7), "int8": (-127, 127)}
_FP16_RELATIVE_STEP = float(np.finfo(np.float16).eps)
_FP16_SMALLEST_STEP = float(np.finfo(np.float16).smallest_subnormal)
_MAX_ERROR = 0.51  # rounding to nearest moves no weight by more than half a step
# GPTQ moves the weights of little-used inputs by several steps on purpose, so only its mean error is limited. That is
# at most 0.72 steps in SmolLM2-135M's matrices, and at least 2.6 if their nibbles are swapped.
_MAX_MEAN_GPTQ_ERROR = 1.75


def read_checked_weights(checkpoint: Checkpoint, bundle: Bundle, allow_gptq: bool) -> dict[str, Floats]:
    """Return the target model's dequantized weights, with the names and shapes that they have in the checkpoint.

    Raise if any is further from the checkpoint's than rounding can take it, or for int4 than GPTQ can, if allowed.
    """
    architecture, manifest = open_files(checkpoint.folder).architecture(None, checkpoint.vocab), bundle.manifest
    weights: dict[str, Floats] = {}
    with (bundle.folder / WEIGHTS).open("rb") as file:
        reader = WeightReader(file, manifest.tensors)
        for tensor in plan_tensors(architecture, checkpoint, manifest.requested_precision):
            stored = manifest.tensors[tensor.name]
            is_kept = kept_format(tensor, stored) is not None
            input_axis = -2 if tensor.experts and tensor.experts.is_transposed else -1
            if stored.block and not is_kept:
                _check_scales(tensor, reader)
            for source, values in tensor.split_into_sources(reader.whole(tensor.name)).items():
                if source not in weights:
                    weights[source] = np.empty(checkpoint.tensors[source].shape, np.float32)
                rows = tensor.row_ranges(source)
                weights[source][np.concatenate(rows)] = values
                steps = _scale_steps if is_kept else partial(_rounding_steps, stored=stored, axis=input_axis)
                mean, largest = _measure_errors(checkpoint, source, rows, values, steps)
                is_gptq = allow_gptq and stored.encoding == "int4"
                error, limit = (mean, _MAX_MEAN_GPTQ_ERROR) if is_gptq else (largest, _MAX_ERROR)
                if not error <= limit:
                    _refuse(f"{tensor.name} is {error:.3g} rounding steps from {source} in the checkpoint")
    return weights


def _check_scales(tensor: PlannedTensor, reader: WeightReader) -> None:
    """Raise unless each scale takes its block's largest weight to an end of the integers' range. GPTQ keeps scales."""
    stored, start = reader.tensors[tensor.name], 0
    lowest, highest = _INTEGER_RANGES[stored.encoding]
    for values in tensor.slices():
        scales = reader.scales(tensor.name, range(start, start + len(values)))
        start += len(values)
        peaks = np.abs(values).reshape(*scales.shape, -1).max(axis=2)
        slack = scales * _FP16_RELATIVE_STEP + _FP16_SMALLEST_STEP
        if not ((peaks / -lowest - slack <= scales) & (scales <= peaks / highest + slack)).all():
            _refuse(f"{tensor.name} has scales that do not fit the checkpoint's weights")


def _measure_errors(
    checkpoint: Checkpoint, source: str, rows: list[range], found: Floats, steps: Callable[[Floats], Floats]
) -> tuple[float, float]:
    """Return the mean and the largest distance of `found` from these rows of the checkpoint's tensor, in steps."""
    means, largest, start = [], [], 0
    for original in (values for each in rows for values in checkpoint.slices(source, each)):
        errors = np.abs(found[start : start + len(original)] - original) / steps(original)
        start += len(original)
        means.append(errors.mean(dtype=np.float64) * len(original) / len(found))
        largest.append(errors.max())
    return float(sum(means)), float(np.max(largest))


def _rounding_steps(original: Floats, stored: StoredTensor, axis: int) -> Floats:
    """Return, for each weight, the largest step that a correct encoding may have there. Blocks run along `axis`."""
    magnitudes: Floats = np.abs(original)
    if stored.block is None:
        # The constant also covers a norm's offset, which is added and removed again in float32.
        return magnitudes * _FP16_RELATIVE_STEP + 4 * _FP16_SMALLEST_STEP
    width = original.shape[axis]  # an expert's last block may be partly padding, which the checkpoint lacks
    peaks = np.maximum.reduceat(magnitudes, np.arange(0, width, stored.block), axis=axis)
    steps: Floats = peaks / _INTEGER_RANGES[stored.encoding][1] + _FP16_SMALLEST_STEP
    return steps.take(np.arange(width) // stored.block, axis=axis)


def _scale_steps(original: Floats) -> Floats:
    """Return each row's step in a matrix that keeps its integers, where only scales and minima are rounded, to fp16."""
    steps: Floats = 4 * _FP16_RELATIVE_STEP * np.abs(original).max(axis=-1, keepdims=True) + 128 * _FP16_SMALLEST_STEP
    return steps


def _refuse(problem: str) -> NoReturn:
    raise TreespecError(
        f"The bundle's {problem}. That is too far off, so no bundle was written. Export again. "
        "If it happens again, treespec converts this model wrongly; try another --precision."
    )
