"""GPTQ: quantizing a matrix one input column index a time, while the later columns compensate for the errors so far.

It is written in the equivalent form of QuIP's LDLQ, which needs one Cholesky factorization and no inverse.
"""

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats

# Each diagonal entry of the Hessian grows by this share of itself. GPTQ's usual share of the mean entry would swamp
# most inputs, because a few have thousands of times the variance of the others.
_DAMPING = 0.2
_COLUMNS_PER_UPDATE = 128  # this many columns receive the errors of all earlier ones in one matrix product


class GptqQuantizer:
    """Quantizes matrices to int4. One quantizer serves all the matrices that take the same inputs."""

    def __init__(self, hessian: Floats) -> None:
        """Factor the Hessian [inputs, inputs], which is the sum of the outer products of the calibration inputs."""
        self._order = np.argsort(-hessian.diagonal(), kind="stable")  # the largest inputs first (GPTQ's act-order)
        reverse_order = self._order[::-1]
        input_norms = np.sqrt(
            np.maximum(hessian.diagonal()[reverse_order], 1e-6 * np.median(hessian.diagonal()) + 1e-30)
        )
        correlations = hessian[np.ix_(reverse_order, reverse_order)] / input_norms / input_norms[:, None]
        np.fill_diagonal(correlations, 1 + _DAMPING)
        factor = np.linalg.cholesky(correlations) * input_norms[:, None]
        # Entry [i, j] is the share of earlier column j's error that is added to column i, both in `_order`.
        self._feedback = np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T)

    def quantize(self, matrix: Floats, scales: Floats) -> NDArray[np.int8]:
        """Return the unpacked int4 values of `matrix` [outputs, inputs], for the given `scales` [outputs, blocks]."""
        block_size, block_scales = matrix.shape[1] // scales.shape[1], np.ascontiguousarray(scales.T, np.float32)
        errors = matrix.T[self._order]  # each row holds a column's weights, and its errors once it is quantized
        integers = np.empty(errors.shape, np.int8)
        for start in range(0, len(errors), _COLUMNS_PER_UPDATE):
            batch = slice(start, start + _COLUMNS_PER_UPDATE)
            compensated = errors[batch] + self._feedback[batch, :start] @ errors[:start]
            for index, (column, values) in enumerate(zip(self._order[batch], compensated, strict=True), start):
                values += self._feedback[index, start:index] @ errors[start:index]
                integers[column] = rounded = np.rint(values / block_scales[column // block_size]).clip(-8, 7)
                errors[index] -= rounded * block_scales[column // block_size]
        return np.ascontiguousarray(integers.T)
