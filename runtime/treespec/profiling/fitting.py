"""Fitting the cost of a forward pass on a CPU to a few noisy timings.

The matrix products follow a roofline: they take the larger of the time to read the weights and the time of the rows'
arithmetic, with a rounded corner. Attention adds the same two times for each cached token. No parameter can be
negative, so a fitted cost never falls with more rows or more context.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from treespec.utils.arrays import Floats

# The search starts from a typical CPU, which also settles whatever the timings leave open. In units of a pass over one
# token, these are the times of the weights, of a row's arithmetic, of reading 1,024 cached tokens and of a row's
# attention to them. The last is the order of the norm that rounds the corner: 1 adds the two times, and 4 nearly takes
# the larger.
_TYPICAL = np.log([1, 0.12, 0.12, 0.04, 2])
_PRIOR_WEIGHT = 0.005
_LOWEST_ORDER, _HIGHEST_ORDER = 0.5, 4  # below 1 the curve is concave, as for a mixture of experts
_QUANTILE = 0.25  # other work only ever adds time, so the fit runs along the lower timings
_GENERATIONS, _CANDIDATES, _ELITE = 40, 256, 24
_OUTLIER = 1.5


def fit_table(timings: Mapping[tuple[int, int], float], contexts: Sequence[int], sizes: Sequence[int]) -> Floats:
    """Return the fitted times, [contexts, sizes]. `timings` has times by context and batch size."""
    unit = min(timings.values())
    timed_contexts, timed_sizes = np.array(list(timings)).T
    log_times = np.log(np.array(list(timings.values())) / unit)
    # The loss has corners and only five parameters, which suits the cross-entropy method: each generation of random
    # candidates is drawn around the best so far, with the covariance of the last one's elite.
    generator = np.random.default_rng(0)
    best, spread = _TYPICAL, np.eye(len(_TYPICAL))
    for _ in range(_GENERATIONS):
        candidates = np.vstack([best, best + generator.normal(size=(_CANDIDATES, len(spread))) @ spread])
        errors = log_times - np.log(_roofline(candidates, timed_contexts, timed_sizes))
        losses = np.maximum(_QUANTILE * errors, (_QUANTILE - 1) * errors).sum(axis=1)
        elite = candidates[np.argsort(losses + _PRIOR_WEIGHT * np.abs(candidates - _TYPICAL).sum(axis=1))[:_ELITE]]
        best, spread = elite[0], (elite - best) / np.sqrt(_ELITE)
    table: Floats = unit * _roofline(best[None], np.array(contexts)[:, None], np.array(sizes))
    return table


def find_outliers(timings: Mapping[tuple[int, int], float]) -> list[tuple[int, int]]:
    """Return the keys of the timings that are much longer than a typical CPU's would be, given the others."""
    ratios = np.array(list(timings.values())) / _roofline(_TYPICAL[None], *np.array(list(timings)).T)[0]
    limit = _OUTLIER * np.quantile(ratios, _QUANTILE)
    return [key for key, ratio in zip(timings, ratios, strict=True) if ratio > limit]


def _roofline(log_parameters: Floats, contexts: Floats, sizes: Floats) -> Floats:
    """Return the times of passes, with a row for each set of parameters."""
    weights, arithmetic, cache, attention, order = np.exp(log_parameters).T[:, :, None]
    order = order.clip(_LOWEST_ORDER, _HIGHEST_ORDER)

    def join(memory: Floats, row: Floats) -> Floats:
        joined: Floats = (memory**order + (sizes * row) ** order) ** (1 / order)
        return joined

    return join(weights, arithmetic) + contexts / 1024 * join(cache, attention)
