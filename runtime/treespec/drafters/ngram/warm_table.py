"""The warm table: what export learns from a model's own answers, so that the n-gram drafter does not start cold."""

import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from treespec.drafters.ngram.native import load_library
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints

WIDTH = 10  # the number of next tokens that are kept for each n-gram
_LONGEST_NGRAM, _TOKEN_BITS = 3, 21
_MAX_WEIGHT = 50  # far above any learned weight, and low enough that the exponential of a sum is finite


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
    def load(cls, path: Path, vocab: int = 1 << _TOKEN_BITS) -> "WarmTable":
        """Read a table for a model with `vocab` tokens, and check all that the drafter's C++ relies on."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                    raise ValueError("it is compressed")  # so it could unpack to any size
            with np.load(path, allow_pickle=False) as arrays:
                table = cls(*(arrays[field.name] for field in fields(cls)))
            table._validate(vocab)
        except Exception as error:  # what zipfile and NumPy raise for a damaged file has no narrower base class
            raise TreespecError(f"{path} is damaged: {error}. Export the model again.") from None
        return table

    def _validate(self, vocab: int) -> None:
        """Raise a ValueError that names the first array whose type, shape or values are impossible."""
        count, library = self.keys.size, load_library()
        features = library.treespec_feature_count() if library and self.weights.size else self.weights.size
        for name, kind, shape, lowest, highest in (
            ("keys", "i", (count,), 0, 2**63 - 1),
            ("counts", "i", (count,), 0, 2**31 - 1),
            ("tokens", "i", (count, WIDTH), -1, vocab - 1),
            ("shares", "f", (count, WIDTH), 0, 1),
            ("weights", "f", (features,), -_MAX_WEIGHT, _MAX_WEIGHT),
            ("experience", "f", (features,), sys.float_info.min, sys.float_info.max),
        ):
            array = getattr(self, name)
            if (array.dtype.kind, array.shape) != (kind, shape):
                raise ValueError(f"its {name} have the wrong type or shape")
            if array.size and not lowest <= array.min().item() <= array.max().item() <= highest:
                raise ValueError(f"its {name} are out of range")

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
