"""What a pass costs right now: the profile's figure, corrected by the passes that were actually timed."""

import math
from bisect import bisect

import numpy as np

from treespec.core.options import MAX_BUDGET
from treespec.profiling.profile import Profile
from treespec.utils.arrays import Floats

_CONTEXT_STEP = 32  # tokens of context after which the profiled costs are worked out again

# The correction is a Kalman filter over log(measured / profile) at these row counts. A change in the machine's load
# moves all of them together and quickly. An error in the curve's shape moves neighbours together, and slowly.
_OCTAVES = np.log2([1, 2, 3, 4, 6, 8, 16, 32, 64, 128])
_SHAPE_DOUBT = 0.1**2 * (np.minimum.outer(_OCTAVES, _OCTAVES) + np.outer(_OCTAVES, _OCTAVES))
_DRIFT = 0.03**2 + _SHAPE_DOUBT / 500
_JITTER = 0.1**2
_AS_PROFILED = 0.1
_HOPE = 3  # standard deviations
_HOPEFUL_EVERY = 12
# [rows - 1, knots]: interpolation between the knots.
_SPREAD = np.stack([np.interp(np.log2(np.arange(1, MAX_BUDGET + 2)), _OCTAVES, unit) for unit in np.eye(10)], axis=1)


class LatencyEstimator:
    def __init__(self, profile: Profile) -> None:
        # Costs are linear in the context between those that the profile lists, and past the last. Reading the profile
        # is slow beside the rest of a round, so each of those lines is read here, once.
        self._starts = sorted({0, *profile.contexts})
        contexts = [*self._starts, 2 * self._starts[-1] + 1]
        self._at_starts = np.array([profile.seconds(context) for context in contexts])  # [contexts, rows - 1]
        self._slopes = np.diff(self._at_starts, axis=0) / np.diff(contexts)[:, None]
        self._context = -1
        self._passes = 0
        self._spread = _SPREAD[profile.computed_rows() - 1]  # passes padded to one size share a correction
        self._log_correction = np.zeros(len(_OCTAVES))
        self._by_rows = np.zeros(MAX_BUDGET + 1)  # the same, spread over all row counts
        self._covariance = 0.3**2 + _SHAPE_DOUBT

    def seconds(self, context: int) -> Floats:
        """[MAX_BUDGET + 1]: for passes of 1, 2, ... rows.

        Now and then each is as low as its uncertainty allows, because a size that is never tried is never corrected.
        """
        context -= context % _CONTEXT_STEP
        if context != self._context:
            self._context, line = context, bisect(self._starts, context) - 1
            self._profiled = self._at_starts[line] + self._slopes[line] * (context - self._starts[line])
        by_rows = self._by_rows
        if self._passes % _HOPEFUL_EVERY == _HOPEFUL_EVERY - 1:
            by_rows = self._spread.dot(self._log_correction - _HOPE * np.sqrt(self._covariance.diagonal()))
        corrected: Floats = self._profiled * np.exp(by_rows)
        return corrected

    def is_as_profiled(self, rows: int) -> bool:
        return abs(self._by_rows.item(rows - 1)) < _AS_PROFILED

    def record(self, rows: int, seconds: float) -> None:
        """Learn from a pass at the context last asked about."""
        self._passes += 1
        spread = self._spread[rows - 1]
        shared = self._covariance.dot(spread)  # for arrays this small, `dot` is faster than `@`
        variance = float(shared.dot(spread)) + _JITTER
        surprise = math.log(max(seconds, 1e-9) / self._profiled.item(rows - 1)) - self._by_rows.item(rows - 1)
        limit = 3 * math.sqrt(variance)  # one stall of the machine must not rewrite the table
        self._log_correction += shared * (min(max(surprise, -limit), limit) / variance)
        self._by_rows = self._spread.dot(self._log_correction)
        self._covariance += _DRIFT - shared[:, None].dot(shared[None]) / variance
        if abs(surprise) > limit:  # but if it was no stall, the next passes must be able to
            self._covariance += _SHAPE_DOUBT
