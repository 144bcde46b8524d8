"""What a forward pass costs right now: the profile's figure, corrected by the passes that have been timed since."""

import math
from bisect import bisect

import numpy as np

from treespec.core.options import MAX_BUDGET
from treespec.profiling.profile import Profile
from treespec.utils.arrays import Floats

_CONTEXT_STEP = 32  # the context is rounded down to a multiple of this, so that one look-up serves several rounds

# The correction is a Kalman filter. Its state is log(measured / profiled) at each of these batch sizes, the knots. A
# change in the machine's load moves all knots together, and quickly. An error in the shape of the profile's curve moves
# neighbouring knots together, and slowly.
_KNOTS = np.log2([1, 2, 3, 4, 6, 8, 16, 32, 64, 128])
_SHAPE_COVARIANCE = 0.1**2 * (np.minimum.outer(_KNOTS, _KNOTS) + np.outer(_KNOTS, _KNOTS))
_PROCESS_NOISE = 0.03**2 + _SHAPE_COVARIANCE / 500
_MEASUREMENT_NOISE = 0.1**2
# [batch size - 1, knots]: the weights that interpolate between the knots.
_INTERPOLATION = np.stack(
    [np.interp(np.log2(np.arange(1, MAX_BUDGET + 2)), _KNOTS, unit) for unit in np.eye(len(_KNOTS))], axis=1
)

_AGREEMENT = 0.1  # a smaller correction than this counts as agreeing with the profile
# A size that is never tried is never corrected. So once in this many passes, every estimate is lowered by this many
# standard deviations, which favours the sizes whose cost is least certain.
_EXPLORE_EVERY, _OPTIMISM = 12, 3


class LatencyEstimator:
    def __init__(self, profile: Profile) -> None:
        # Between the contexts that the profile lists, and past the last, costs are linear in the context. Reading the
        # profile is slow compared with the rest of a round, so each of those lines is worked out here, once.
        self._starts = sorted({0, *profile.contexts})
        contexts = [*self._starts, 2 * self._starts[-1] + 1]
        self._at_starts = np.array([profile.seconds(context) for context in contexts])  # [contexts, batch size - 1]
        self._slopes = np.diff(self._at_starts, axis=0) / np.diff(contexts)[:, None]
        self._last_looked_up = -1, self._at_starts[0]  # a context, and the profile's seconds there
        self._passes = 0
        # Batch sizes that are padded to the same size share a correction.
        self._weights = _INTERPOLATION[profile.padded_batch_sizes() - 1]
        self._correction = np.zeros(len(_KNOTS))  # the filter's state
        self._correction_by_size = np.zeros(MAX_BUDGET + 1)  # the state, interpolated to every batch size
        self._covariance = 0.3**2 + _SHAPE_COVARIANCE

    def seconds(self, context: int, explores: bool = True) -> Floats:
        """Estimate the seconds of a forward pass over 1, 2, ..., MAX_BUDGET + 1 tokens, after `context` cached ones.

        With `explores`, the estimates are now and then too low on purpose, so that uncertain sizes get tried.
        """
        correction = self._correction_by_size
        if explores and self._passes % _EXPLORE_EVERY == _EXPLORE_EVERY - 1:
            correction = self._weights.dot(self._correction - _OPTIMISM * np.sqrt(self._covariance.diagonal()))
        corrected: Floats = self._profiled_seconds(context) * np.exp(correction)
        return corrected

    def agrees_with_profile(self, size: int) -> bool:
        return abs(self._correction_by_size.item(size - 1)) < _AGREEMENT

    def record(self, context: int, size: int, seconds: float) -> None:
        """Update the correction with the time of one forward pass over `size` tokens."""
        self._passes += 1
        weights, profiled = self._weights[size - 1], self._profiled_seconds(context).item(size - 1)
        cross_covariance = self._covariance.dot(weights)  # for arrays this small, `dot` is faster than `@`
        variance = float(cross_covariance.dot(weights)) + _MEASUREMENT_NOISE
        residual = math.log(max(seconds, 1e-9) / profiled) - self._correction_by_size.item(size - 1)
        limit = 3 * math.sqrt(variance)  # the residual is clipped, so that one stall cannot rewrite the estimates
        gain = cross_covariance * (1 / variance)
        self._correction += gain * min(max(residual, -limit), limit)
        self._correction_by_size = self._weights.dot(self._correction)
        self._covariance += _PROCESS_NOISE - gain[:, None].dot(cross_covariance[None])
        # A large residual may instead mean that the profile is wrong. More uncertainty lets later passes correct it.
        if abs(residual) > limit:
            self._covariance += _SHAPE_COVARIANCE

    def _profiled_seconds(self, context: int) -> Floats:
        context -= context % _CONTEXT_STEP
        if context != self._last_looked_up[0]:
            line = bisect(self._starts, context) - 1
            self._last_looked_up = context, self._at_starts[line] + self._slopes[line] * (context - self._starts[line])
        seconds: Floats = self._last_looked_up[1]
        return seconds
