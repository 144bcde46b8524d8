"""What the decode loop needs from a device.

A backend owns one model's graph and its preallocated cache. The cache's slots hold the *committed* tokens, each in
the slot of its position, then the *pending* rows of the passes since the last `keep` or `rewind`. A block
drafter's cache has the same slots, which the model's passes fill.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult
from treespec.core.tree import Tree
from treespec.utils.arrays import Bools, Floats, Ints

FILLER_TOKEN = -1  # equal to no real token, so that filler is never taken for a prompt's prefix

# Logits that a pass returns for each row. Sampling treats the rest as one bucket, so seeded text depends on it.
TOP_LOGITS = 64
DRAFT_LOGITS = 128  # the same for a block drafter: enough for the largest tree to lie all at one depth


class Batch(NamedTuple):
    """The input of one pass. Every row sees all committed tokens."""

    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    attention_mask: Bools  # [rows, pending + rows]: the pending and new rows that each row sees
    logits_start: int = 0  # earlier rows skip the output head
    temperature: float = 1.0  # for `Logits.logsumexp`, which a GPU computes within the pass

    @classmethod
    def causal(cls, tokens: Sequence[int], start: int, logits_start: int = 0, temperature: float = 1.0) -> "Batch":
        """Consecutive tokens from position `start`, each seeing those before it."""
        positions = np.arange(start, start + len(tokens))
        return cls(np.array(tokens), positions, np.tri(len(tokens), dtype=np.bool_), logits_start, temperature)

    def as_lists(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens, the positions, and each row of `attention_mask` as bits, the first column in the lowest."""
        bits = [int.from_bytes(row, "little") for row in np.packbits(self.attention_mask, axis=1, bitorder="little")]
        return self.tokens.tolist(), self.positions.tolist(), bits


class TreeBatch(NamedTuple):
    """The `Batch` of a tree. Its arrays are made on request, since a GPU is staged faster from lists."""

    tree: Tree
    start: int  # the root's position
    temperature: float
    logits_start: int = 0

    @property
    def tokens(self) -> Ints:
        return np.array(self.tree.tokens)

    @property
    def positions(self) -> Ints:
        return np.array([self.start + depth for depth in self.tree.depths])

    @property
    def attention_mask(self) -> Bools:
        return self.tree.visibility()

    def as_lists(self) -> tuple[list[int], list[int], list[int]]:
        start = self.start
        return self.tree.tokens, [start + depth for depth in self.tree.depths], self.tree.ancestors()


class Logits(Protocol):
    """The output of one pass, for its scored rows. The methods are valid until the next pass."""

    @property
    def ids(self) -> Ints:
        """[rows, top]: the likeliest tokens, best first."""

    @property
    def values(self) -> Floats:
        """[rows, top]: their logits."""

    def logsumexp(self, row: int) -> float:
        """The log-sum-exp of the whole row divided by the pass's temperature."""

    def full(self, row: int) -> Floats:
        """[tokens]: the whole row, which on a GPU costs a copy."""


@dataclass(frozen=True, slots=True)
class BlockLogits:
    """The `Logits` of a block drafter, with a row for each depth. They are valid until the next pass."""

    ids: Ints
    values: Floats
    logsumexps: Floats
    full: Callable[[int], Floats]
    hidden: Callable[[], Floats]  # [depths, hidden]: what a correction head reads
    lattice: BeamSearchResult | None  # if the device has carried out the search itself

    def logsumexp(self, row: int) -> float:
        return float(self.logsumexps[row])


class Backend(Protocol):
    name: str
    capacity: int  # committed + pending + new rows never exceed it
    prefill_chunk: int  # the most rows that a prompt should send in one pass
    max_batch_tokens: int  # the most that any pass may have, with the pending ones
    buckets: Sequence[int]  # if any, a tree is padded to the next of these sizes
    max_tree_depth: int | None  # if deeper nodes would not get the very logits that plain decoding gives them
    committed: list[int]

    def run(self, rows: Batch | TreeBatch) -> Logits:
        """Run one pass. Its rows become pending."""

    def draft(self, root: int, search: BeamSearchConfig) -> BlockLogits:
        """Run the bundle's block drafter on the token that follows the committed ones. No rows may be pending."""

    def keep(self, path: Sequence[int]) -> None:
        """Commit these pending rows, given in rising order with consecutive positions, and drop the others."""

    def rewind(self, length: int) -> None:
        """Drop the pending rows and all but the first `length` committed tokens."""

    def fill(self, length: int) -> None:
        """Commit `length` slots of filler without computing them, to time passes at that context."""

    def close(self) -> None:
        """Give the memory back."""
