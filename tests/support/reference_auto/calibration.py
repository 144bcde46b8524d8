"""From evidence to probabilities: a log-linear model that learns from every token written.

A source says only which *features* it has for a token, such as "it followed the last four tokens
before" or "it has half the weight in three recycled rows". Each feature has a weight. A candidate's score is the sum of
its weights, and a softmax over the candidates and `OTHER` gives the chance that the model writes it.
"""

import math
from collections.abc import Sequence
from operator import itemgetter

Evidence = list[tuple[int, int]]  # (token, feature)
Prediction = dict[int, float]  # token -> probability

OTHER = -1  # stands for every token that no source suggested

_STEP = 0.3
_MAX_ACCUMULATOR = 30.0  # keeps the step from shrinking to nothing, so that the weights follow a change of text
_LARGEST_WEIGHT = 20.0


def likeliest_first(prediction: Prediction) -> list[tuple[int, float]]:
    """Without OTHER. Of equals, the first that was suggested wins."""
    return [item for item in sorted(prediction.items(), key=itemgetter(1), reverse=True) if item[0] != OTHER]


class Calibration:
    def __init__(self, weights: Sequence[float], accumulators: Sequence[float]) -> None:
        self.weights = list(weights)
        self.accumulators = list(accumulators)  # AdaGrad's sums of squared errors

    def predict(self, evidence: Evidence) -> Prediction:
        weights, scores = self.weights, dict[int, float]()
        for token, feature in evidence:
            scores[token] = scores.get(token, 0.0) + weights[feature]
        odds = list(map(math.exp, scores.values()))
        scale = 1 / sum(odds)
        return dict(zip(scores, [value * scale for value in odds], strict=True))

    def learn(self, evidence: Evidence, prediction: Prediction, written: int) -> None:
        weights, accumulators = self.weights, self.accumulators
        outcome = written if written in prediction else OTHER
        for token, feature in evidence:
            error = (token == outcome) - prediction[token]
            if abs(error) > 0.002:
                accumulators[feature] = min(accumulators[feature] + error * error, _MAX_ACCUMULATOR)
                weight = weights[feature] + _STEP * error / math.sqrt(accumulators[feature])
                if abs(weight) < _LARGEST_WEIGHT:
                    weights[feature] = weight
