"""The warm table: what export learns from a model's own answers, so that the n-gram drafter does not start cold."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from treespec.utils.arrays import Floats, Ints

WIDTH = 10  # the number of next tokens that are kept for each n-gram
_LONGEST_NGRAM, _TOKEN_BITS = 3, 21


@dataclass(frozen=True)
class WarmTable:
    """The model's average next-token distribution after each n-gram. The fields' names are the file's keys."""

    keys: Ints  # [n-grams]: see `ngram_keys`
    counts: Ints  # [n-grams]: how many distributions were averaged
    tokens: Ints  # [n-grams, WIDTH]: the likeliest next tokens, padded with -1
    shares: Floats  # [n-grams, WIDTH]: their average probabilities
    # The state of the drafter's probability model, which native/features.h describes. If these two are empty, the
    # drafter starts from its built-in values.
    weights: Floats  # [features]
    experience: Floats  # [features]: AdaGrad's accumulators

    @classmethod
    def empty(cls) -> "WarmTable":
        by_ngram = np.zeros(0, np.int64), np.zeros(0, np.int32)
        by_token = np.zeros((0, WIDTH), np.int32), np.zeros((0, WIDTH), np.float16)
        return cls(*by_ngram, *by_token, np.zeros(0, np.float32), np.zeros(0, np.float32))

    @classmethod
    def load(cls, path: Path) -> "WarmTable":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(*(arrays[field.name] for field in fields(cls)))

    def save(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **vars(self))


def ngram_keys(text: Sequence[int]) -> list[int]:
    """Return the keys of the last three, two, one and zero tokens of a text.

    A key packs each token plus one into 21 bits, with the newest token lowest, so n-grams of different lengths differ.
    """
    packed = 0
    for token in text[-_LONGEST_NGRAM:]:
        packed = packed << _TOKEN_BITS | token + 1
    return [packed & ((1 << _TOKEN_BITS * length) - 1) for length in range(_LONGEST_NGRAM, -1, -1)]
