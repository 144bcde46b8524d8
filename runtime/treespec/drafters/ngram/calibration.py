"""From evidence to probabilities: a log-linear model that learns from every token written.

A source of guesses says only what *kind* of evidence it has for a token, such as "it followed the last four tokens
before" or "it has half the weight in three recycled rows". Each kind has a weight. A candidate's score is the sum of
its weights, and a softmax over the candidates and `OTHER` gives the chance that the model writes it.
"""

import math
from collections.abc import Sequence
from operator import itemgetter

Evidence = list[tuple[int, int]]  # (token, kind)
Forecast = dict[int, float]  # token -> probability

OTHER = -1  # stands for every token that no source suggested

_STEP = 0.3
_MOST_EXPERIENCE = 30.0  # keeps the step from shrinking to nothing, so that the weights follow a change of text
_LARGEST_WEIGHT = 20.0


def likeliest_first(forecast: Forecast) -> list[tuple[int, float]]:
    """Without OTHER. Of equals, the first that was suggested wins."""
    return [item for item in sorted(forecast.items(), key=itemgetter(1), reverse=True) if item[0] != OTHER]


class Calibration:
    def __init__(self, weights: Sequence[float], experience: Sequence[float]) -> None:
        self.weights = list(weights)
        self.experience = list(experience)  # AdaGrad's sums of squared errors

    def forecast(self, evidence: Evidence) -> Forecast:
        weights, scores = self.weights, dict[int, float]()
        for token, kind in evidence:
            scores[token] = scores.get(token, 0.0) + weights[kind]
        odds = list(map(math.exp, scores.values()))
        scale = 1 / sum(odds)
        return dict(zip(scores, [value * scale for value in odds], strict=True))

    def learn(self, evidence: Evidence, forecast: Forecast, written: int) -> None:
        weights, experience = self.weights, self.experience
        outcome = written if written in forecast else OTHER
        for token, kind in evidence:
            error = (token == outcome) - forecast[token]
            if abs(error) > 0.002:
                experience[kind] = min(experience[kind] + error * error, _MOST_EXPERIENCE)
                weight = weights[kind] + _STEP * error / math.sqrt(experience[kind])
                if abs(weight) < _LARGEST_WEIGHT:
                    weights[kind] = weight
