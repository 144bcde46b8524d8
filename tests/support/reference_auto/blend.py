"""Joining a node's calibrated prediction with a neural drafter's predictions and with the sampler's noise.

It is a second log-linear model, with few weights, so that a few rounds teach it how far to trust a drafter.
Its result is mixed with the prediction itself, by how each has lately done, which silences a useless drafter at once.
"""

import math
from dataclasses import dataclass
from operator import mul

import numpy as np

from reference_auto.calibration import OTHER, Prediction, likeliest_first
from treespec.core.gumbel import Noise

NO_DRAFTER, CONDITIONAL, MARGINAL = range(3)  # what a node has from a neural drafter

# For each of those, greedy and then sampled, the weights that a candidate's features start with; in C++ too.
# The features are the neural drafter's log-probability, the same times the depth, and its probability;
# the prediction's log-probability and probability; the noise; and whether the candidate is OTHER.
INITIAL_WEIGHTS = (
    (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0),
    (0.0, 0.0, 0.0, 1.0, 0.0, 0.4, 0.0),
    (1.1, -0.4, 0.7, 0.2, 0.6, 0.0, -1.3),
    (0.8, -0.2, 1.4, 0.3, 0.2, 0.6, 0.1),
    (1.2, -0.6, 0.3, 0.5, 0.3, 0.0, -1.1),
    (0.6, 0.0, 0.9, 0.6, 0.0, 0.4, -0.5),
)

_FORECAST_CANDIDATES = 10
_STEP = 0.2
_FIRST_BELIEF, _MOST_BELIEF, _BELIEF_STEP = 2.0, 3.0, 0.5
_FIRST_ACCUMULATOR, _MAX_ACCUMULATOR = 10.0, 100.0
_LARGEST_WEIGHT = 10.0
_LEAST_LOG = -10.0  # a probability below this counts as no less likely, so that one source cannot veto the others
_UNLISTED = 0.05  # the share that one token has of all that a source does not list

NeuralPrediction = tuple[int, Prediction]  # CONDITIONAL or MARGINAL, and the probabilities of the tokens that it lists


@dataclass(frozen=True, slots=True)
class Blended:
    group: int  # of weights
    features: dict[int, tuple[float, ...]]  # for each candidate
    own: Prediction  # by the weights
    alone: Prediction  # without the neural drafter or the noise
    prediction: Prediction  # the mixture of those two


class Blend:
    def __init__(self) -> None:
        self.weights = [list(group) for group in INITIAL_WEIGHTS]
        self._belief = [_FIRST_BELIEF] * len(INITIAL_WEIGHTS)  # the log-odds of `own` in the mixture
        self._accumulators = [[_FIRST_ACCUMULATOR] * len(group) for group in INITIAL_WEIGHTS]

    def predict(
        self, prediction: Prediction, neural: NeuralPrediction | None, depth: int, noise: Noise | None
    ) -> Blended:
        source, listed = neural or (NO_DRAFTER, {})
        candidates = list(dict(likeliest_first(prediction)[:_FORECAST_CANDIDATES]) | listed)
        noises = dict(zip(candidates, noise.at(depth, np.array(candidates)).tolist(), strict=True)) if noise else {}
        unlisted = max(1 - sum(listed.values()), 0.0)
        unforeseen = max(1 - sum(prediction.get(token, 0.0) for token in candidates), 0.0)
        deepness = min(depth, 8) / 8

        def features(token: int) -> tuple[float, ...]:
            if token == OTHER:
                theirs, ours = unlisted, unforeseen
            else:
                theirs, ours = listed.get(token, unlisted * _UNLISTED), prediction.get(token, unforeseen * _UNLISTED)
            by_neural = (_log(theirs), _log(theirs) * deepness, theirs) if neural else (0.0,) * 3
            return (*by_neural, _log(ours), ours, noises.get(token, 0.0), token == OTHER)

        group, table = 2 * source + (noise is not None), {token: features(token) for token in (*candidates, OTHER)}
        scores = [sum(map(mul, self.weights[group], row)) for row in table.values()]
        odds = [math.exp(score - max(scores)) for score in scores]
        scale = 1 / sum(odds)
        own = {token: each * scale for token, each in zip(table, odds, strict=True)}
        alone = {token: prediction.get(token, 0.0) for token in candidates} | {OTHER: unforeseen}
        share = self._share(group)
        return Blended(
            group, table, own, alone, {token: share * own[token] + (1 - share) * alone[token] for token in own}
        )

    def _share(self, group: int) -> float:
        return 1 / (1 + math.exp(-self._belief[group]))

    def learn(self, blended: Blended, written: int) -> None:
        weights, accumulators = self.weights[blended.group], self._accumulators[blended.group]
        outcome = written if written in blended.own else OTHER
        lead = _log(blended.own[outcome]) - _log(blended.alone[outcome] or blended.alone[OTHER] * _UNLISTED)
        self._belief[blended.group] = min(
            max(self._belief[blended.group] + _BELIEF_STEP * lead, -_MOST_BELIEF), _MOST_BELIEF
        )
        # The step shrinks with the share, so a silenced drafter is unchanged when it becomes useful again.
        step = _STEP * self._share(blended.group)
        for index, value in enumerate(blended.features[outcome]):
            error = value - sum(blended.own[token] * row[index] for token, row in blended.features.items())
            accumulators[index] = min(accumulators[index] + error * error, _MAX_ACCUMULATOR)
            if abs(weight := weights[index] + step * error / math.sqrt(accumulators[index])) < _LARGEST_WEIGHT:
                weights[index] = weight


def _log(probability: float) -> float:
    return max(math.log(probability), _LEAST_LOG) if probability > 0 else _LEAST_LOG
