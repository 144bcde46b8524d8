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
_SHAPE_COVARIANCE[0, 0] = 0.35**2  # one token may take other kernels than a batch, so its time can be wrong by itself
_FIRST_COVARIANCE = 2.0**2 + _SHAPE_COVARIANCE  # the load may be quite unlike that when the profile was measured
_PROCESS_NOISE = 0.03**2 + _SHAPE_COVARIANCE / 500
_LOAD_CHANGE = 0.3**2
_OUTLIER = 2  # in standard deviations
# The variance of a pass's time is learned too, since it is far larger on a busy machine.
_FIRST_NOISE, _LEAST_NOISE = 0.1**2, 0.07**2
_NOISE_SMOOTHING, _MAX_NOISE_RATIO = 0.05, 9
# [batch size - 1, knots]: the weights that interpolate between the knots.
_INTERPOLATION = np.stack(
    [np.interp(np.log2(np.arange(1, MAX_BUDGET + 2)), _KNOTS, unit) for unit in np.eye(len(_KNOTS))], axis=1
)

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
        self._covariance = _FIRST_COVARIANCE.copy()
        self._noise = _FIRST_NOISE
        self._last_deviations = 0.0  # the last pass's residual, in standard deviations

    def seconds(self, context: int, explores: bool = True) -> Floats:
        """Estimate the seconds of a forward pass over 1, 2, ..., MAX_BUDGET + 1 tokens, after `context` cached ones.

        With `explores`, the estimates are now and then too low on purpose, so that uncertain sizes get tried.
        """
        correction = self._correction_by_size
        if explores and self._passes % _EXPLORE_EVERY == _EXPLORE_EVERY - 1:
            deviations = np.sqrt(self._covariance.diagonal())
            deviations[0] = deviations[:2].min()  # a budget tries one token at times of its own choosing
            correction = self._weights.dot(self._correction - _OPTIMISM * deviations)
        corrected: Floats = self._profiled_seconds(context) * np.exp(correction)
        return corrected

    def record(self, context: int, size: int, seconds: float) -> bool:
        """Update the correction with the time of one pass over `size` tokens. Return whether it was as estimated."""
        self._passes += 1
        weights, profiled = self._weights[size - 1], self._profiled_seconds(context).item(size - 1)
        residual = math.log(max(seconds, 1e-9) / profiled) - self._correction_by_size.item(size - 1)
        cross_covariance = self._covariance.dot(weights)  # for arrays this small, `dot` is faster than `@`
        variance = float(cross_covariance.dot(weights)) + self._noise
        deviations = residual / math.sqrt(variance)
        self._noise *= 1 + _NOISE_SMOOTHING * (min(deviations**2, _MAX_NOISE_RATIO) - 1)
        self._noise = max(self._noise, _LEAST_NOISE)
        # One outlier is a stall. Two in a row on the same side mean that the load has changed.
        if deviations * self._last_deviations > 0 and min(abs(deviations), abs(self._last_deviations)) > _OUTLIER:
            self._covariance += _LOAD_CHANGE
            cross_covariance, variance = cross_covariance + _LOAD_CHANGE, variance + _LOAD_CHANGE
        self._last_deviations = deviations
        # The further out a residual lies, the less it counts, so that a stall cannot rewrite the estimates.
        gain = cross_covariance * (1 / max(variance, (residual / _OUTLIER) ** 2))
        self._correction += gain * residual
        self._correction_by_size = self._weights.dot(self._correction)
        self._covariance += _PROCESS_NOISE - gain[:, None].dot(cross_covariance[None])
        return residual**2 <= _OUTLIER**2 * self._noise

    def _profiled_seconds(self, context: int) -> Floats:
        context -= context % _CONTEXT_STEP
        if context != self._last_looked_up[0]:
            line = bisect(self._starts, context) - 1
            self._last_looked_up = context, self._at_starts[line] + self._slopes[line] * (context - self._starts[line])
        seconds: Floats = self._last_looked_up[1]
        return seconds
