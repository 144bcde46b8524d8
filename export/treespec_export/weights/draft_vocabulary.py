"""A drafter's output head that has rows for only some tokens, or has them in another order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treespec.bundle.schema import DRAFT_TOKEN_IDS
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN
from treespec_export.checkpoint.reader import Checkpoint, row_ranges
from treespec_export.weights.planned import Piece, PlannedTensor

VOCABULARY_MAPS = ("d2t", "t2d")  # from a row to its token, and the reverse, which is not needed

_MAX_VOCAB = 1 << 24  # up to here, float32 holds every whole number


@dataclass(frozen=True, kw_only=True)
class TokenIds(PlannedTensor):
    """The token of each row of the head."""

    ids: Ints

    def slices(self, piece: Piece | None = None) -> Iterator[Floats]:
        yield self.ids.astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class ReorderedRows(PlannedTensor):
    """One source, with its rows in another order. It is read in one piece."""

    order: Ints

    @property
    def source_format(self) -> None:
        return None

    def pieces(self) -> Iterator[Piece]:
        yield Piece(next(iter(self.sources)), range(len(self.order)))

    def slices(self, piece: Piece | None = None) -> Iterator[Floats]:
        values = self.checkpoint.read(next(iter(self.sources)))
        return (values[self.order[rows.start : rows.stop]] for rows in row_ranges(self.shape))


@dataclass(frozen=True, kw_only=True)
class SpreadRows(ReorderedRows):
    """One source, with each row moved to its token's place among rows of zeros. In `order`, those are -1."""

    @classmethod
    def of(cls, tensor: PlannedTensor, ids: Ints, vocab: int) -> "SpreadRows":
        order = np.full(vocab, -1, np.int32)
        order[ids] = np.arange(len(ids))
        return cls(tensor.name, tensor.checkpoint, tensor.sources, tensor.min_precision, order=order)

    @property
    def shape(self) -> list[int]:
        return [len(self.order), *super().shape[1:]]

    def slices(self, piece: Piece | None = None) -> Iterator[Floats]:
        for rows, values in zip(row_ranges(self.shape), super().slices(piece), strict=True):
            yield np.where(self.order[rows.start : rows.stop, None] < 0, np.float32(0), values)


def plan_reduced_vocabulary(checkpoint: Checkpoint, rows: int, vocab: int) -> list[TokenIds]:
    """Plan the token ids of a head of so many `rows`, if it is smaller than the vocabulary. Row i is i + d2t[i]."""
    return [plan_token_ids(checkpoint, "d2t", rows, vocab, are_offsets=True)] if rows < vocab else []


def plan_token_ids(checkpoint: Checkpoint, source: str, rows: int, vocab: int, are_offsets: bool = False) -> TokenIds:
    """Read a checkpoint's list of tokens, and raise unless it gives each of the head's `rows` a token of its own."""
    if source not in checkpoint.tensors:
        raise TreespecError(
            f"{checkpoint.folder} lacks {source}, which gives the token of each row of its head. {DOWNLOAD_AGAIN}"
        )
    stored = checkpoint.tensors[source]
    if stored.shape != [rows] or stored.dtype not in ("I64", "I32", "U64", "U32", "F32", "F64"):
        raise TreespecError(
            f"{source} in {checkpoint.folder} is {stored.dtype} of the shape {stored.shape}, where config.json implies "
            f"{rows} integers. Check that config.json and the weights belong to the same drafter."
        )
    ids = checkpoint.read(source).astype(np.float64) + np.arange(rows) * are_offsets
    if (ids % 1).any() or ids.min() < 0 or ids.max() >= min(vocab, _MAX_VOCAB) or len(np.unique(ids)) < rows:
        raise TreespecError(
            f"{source} in {checkpoint.folder} does not give each row of the head another of the {vocab} tokens. "
            f"{DOWNLOAD_AGAIN}"
        )
    return TokenIds(DRAFT_TOKEN_IDS, checkpoint, {source: [rows]}, "fp32", ids=ids.astype(np.int32))
