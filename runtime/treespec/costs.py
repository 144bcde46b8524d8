"""What a pass costs right now: the profile's figure, corrected by the passes that were actually timed."""

import math

import numpy as np

from treespec.arrays import Floats
from treespec.latency import Profile
from treespec.options import MAX_BUDGET

_CONTEXT_STEP = 32  # the profile is read again after this many tokens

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


class PassCosts:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._context = -1
        self._passes = 0
        self._spread = _SPREAD[profile.computed_rows() - 1]  # passes padded to one size share a correction
        self._log_correction = np.zeros(len(_OCTAVES))
        self._covariance = 0.3**2 + _SHAPE_DOUBT

    def seconds(self, context: int) -> Floats:
        """[MAX_BUDGET + 1]: for passes of 1, 2, ... rows.

        Now and then each is as low as its uncertainty allows, because a size that is never tried is never corrected.
        """
        context -= context % _CONTEXT_STEP
        if context != self._context:
            self._context, self._profiled = context, self._profile.seconds(context)
        log_correction = self._log_correction
        if self._passes % _HOPEFUL_EVERY == _HOPEFUL_EVERY - 1:
            log_correction = log_correction - _HOPE * np.sqrt(self._covariance.diagonal())
        corrected: Floats = self._profiled * np.exp(self._spread @ log_correction)
        return corrected

    def is_as_profiled(self, rows: int) -> bool:
        return abs(float(self._spread[rows - 1] @ self._log_correction)) < _AS_PROFILED

    def record(self, rows: int, seconds: float) -> None:
        """Learn from a pass at the context last asked about."""
        self._passes += 1
        spread = self._spread[rows - 1]
        shared = self._covariance @ spread
        variance = float(shared @ spread) + _JITTER
        surprise = math.log(max(seconds, 1e-9) / self._profiled[rows - 1]) - float(spread @ self._log_correction)
        limit = 3 * math.sqrt(variance)  # one stall of the machine must not rewrite the table
        self._log_correction += shared * (min(max(surprise, -limit), limit) / variance)
        self._covariance += _DRIFT - np.outer(shared, shared) / variance
        if abs(surprise) > limit:  # but if it was no stall, the next passes must be able to
            self._covariance += _SHAPE_DOUBT
