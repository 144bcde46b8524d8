"""GPTQ: rounding a matrix one input at a time, while the inputs still to come make up for the errors so far.

It is written in the equivalent form of QuIP's LDLQ, which takes one Cholesky factor and no inverse.
"""

import numpy as np
from numpy.typing import NDArray

from treespec.utils.arrays import Floats

_DAMPING = 0.2  # of each input's own variance, since a few inputs' are thousands of times the others'
_BATCH = 128  # inputs whose errors reach later ones in one matrix product


class GptqQuantizer:
    def __init__(self, moments: Floats) -> None:
        """`moments` is [inputs, inputs], the sum of the outer products of what the matrix was given."""
        self._order = np.argsort(-moments.diagonal(), kind="stable")  # the strongest first
        backwards = self._order[::-1]
        sizes = np.sqrt(np.maximum(moments.diagonal()[backwards], 1e-6 * np.median(moments.diagonal()) + 1e-30))
        correlations = moments[np.ix_(backwards, backwards)] / sizes / sizes[:, None]
        np.fill_diagonal(correlations, 1 + _DAMPING)
        factor = np.linalg.cholesky(correlations) * sizes[:, None]
        # [input, earlier input]: how much of the earlier one's error the input takes on.
        self._feedback = np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T)

    def round(self, matrix: Floats, scales: Floats) -> NDArray[np.int8]:
        """int4 values for `matrix` [outputs, inputs], under its `scales` [outputs, blocks]."""
        block, steps = matrix.shape[1] // scales.shape[1], np.ascontiguousarray(scales.T, np.float32)
        errors = matrix.T[self._order]  # a row holds an input's weights until they are rounded
        integers = np.empty(errors.shape, np.int8)
        for start in range(0, len(errors), _BATCH):
            batch = slice(start, start + _BATCH)
            wanted = errors[batch] + self._feedback[batch, :start] @ errors[:start]
            for at, (source, values) in enumerate(zip(self._order[batch], wanted, strict=True), start):
                values += self._feedback[at, start:at] @ errors[start:at]
                integers[source] = rounded = np.rint(values / steps[source // block]).clip(-8, 7)
                errors[at] -= rounded * steps[source // block]
        return np.ascontiguousarray(integers.T)
