"""Gumbel noise as a stateless function of (seed, position, token).

The token with the largest logit plus noise is an exact draw from the softmax. The noise does not depend on the
forward pass or on the tree's node, so for one seed every tree gives the same text.
"""

from dataclasses import dataclass

import numpy as np

from treespec.utils.arrays import Floats, Ints

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1
_SPLITMIX = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # its output function's shifts and factors
_SPLITMIX_FOR_ARRAYS = [(np.array(shift, np.uint64), np.array(factor, np.uint64)) for shift, factor in _SPLITMIX]


@dataclass(frozen=True, slots=True)
class Noise:
    """What the sampler will add to the logits from `position` on. A drafter uses it to predict the draw."""

    seed: int
    position: int
    temperature: float

    @property
    def scale(self) -> float:
        """The noise's size in logits. It is capped at 2, beyond which the noise decides nearly alone anyway."""
        return min(self.temperature, 2.0)

    def at(self, depth: int, tokens: Ints) -> Floats:
        """Return the scaled noise of these tokens, `depth` positions ahead."""
        return self.scale * gumbel(self.seed, self.position + depth, tokens)


def gumbel(seed: int, position: int, tokens: Ints) -> Floats:
    """Return standard Gumbel noise for each token, by hashing the three arguments with SplitMix64."""
    bits = tokens.astype(np.uint64) * _GOLDEN_GAMMA
    bits += _scramble((_scramble(seed & _MASK) + (position + 1) * _GOLDEN_GAMMA) & _MASK)
    for shift, factor in _SPLITMIX_FOR_ARRAYS:  # converting a Python integer would cost more than the arithmetic
        bits ^= bits >> shift
        bits *= factor
    uniform = ((bits >> 12) + 0.5) * 2.0**-52  # strictly between 0 and 1
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def _scramble(bits: int) -> int:
    for shift, factor in _SPLITMIX:
        bits = (bits ^ (bits >> shift)) * factor & _MASK
    return bits
