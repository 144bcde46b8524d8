"""The `Backend` protocol, and the input and output of a forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from treespec.backends.kv_cache import KVCache
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult
from treespec.core.tree import Tree
from treespec.errors import TreespecError
from treespec.utils.arrays import Bools, Floats, Ints

# How many of the best logits a forward pass returns for each token. Sampling treats all the others as one bucket, so
# changing this number changes seeded text.
TOP_LOGITS = 64
DRAFT_LOGITS = 128  # the same for a block drafter: enough for the largest tree to lie all at one depth


class Batch(NamedTuple):
    """The input of one forward pass. Every token attends to all committed tokens, so the mask leaves those out."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    attention_mask: Bools  # [tokens, pending + tokens]: the pending and new tokens that each token attends to
    logits_start: int = 0  # tokens before this index skip the output head, and get no logits
    temperature: float = 1.0  # for `Logits.logsumexp`, which a GPU computes within the pass
    # Lets the backend score only the frequent tokens and those that the cache has seen, which suits a drafter. Only the
    # `ids` and `values` of such logits may be read.
    reduced_head: bool = False

    @classmethod
    def causal(cls, tokens: Sequence[int], start: int, logits_start: int = 0, temperature: float = 1.0) -> "Batch":
        """Make a batch of consecutive tokens from position `start` on, each attending to those before it."""
        positions = np.arange(start, start + len(tokens))
        return cls(np.array(tokens), positions, np.tri(len(tokens), dtype=np.bool_), logits_start, temperature)

    @property
    def size(self) -> int:
        return len(self.tokens)

    def as_lists(self) -> tuple[list[int], list[int], list[int]]:
        """Return the tokens, the positions, and each row of the mask as an integer with column 0 in its lowest bit."""
        bits = [int.from_bytes(row, "little") for row in np.packbits(self.attention_mask, axis=1, bitorder="little")]
        return self.tokens.tolist(), self.positions.tolist(), bits


class TreeBatch(NamedTuple):
    """The `Batch` of a tree's nodes. It makes its arrays only on request, since the backends need just lists."""

    tree: Tree
    start: int  # the root's position
    temperature: float
    logits_start: int = 0
    reduced_head: bool = False
    first: int = 0  # the nodes before this one are pending already, and are not in the batch

    @property
    def size(self) -> int:
        return len(self.tree) - self.first

    @property
    def tokens(self) -> Ints:
        return np.array(self.tree.tokens[self.first :])

    @property
    def positions(self) -> Ints:
        return np.array(self.as_lists()[1])

    @property
    def attention_mask(self) -> Bools:
        return self.tree.attention_mask()[self.first :]

    def as_lists(self) -> tuple[list[int], list[int], list[int]]:
        tree, start, first = self.tree, self.start, self.first
        return tree.tokens[first:], [start + depth for depth in tree.depths[first:]], tree.ancestors()[first:]


class Logits(Protocol):
    """The output of one forward pass, with a row for each token from `logits_start` on.

    The methods work only until the backend's next forward pass.
    """

    @property
    def ids(self) -> Ints:
        """[rows, top]: the likeliest next tokens, best first."""

    @property
    def values(self) -> Floats:
        """[rows, top]: their logits."""

    def logsumexp(self, row: int) -> float:
        """Return the log-sum-exp over the whole vocabulary, of the logits divided by the batch's temperature."""

    def full(self, row: int) -> Floats:
        """Return the logits of the whole vocabulary. On a GPU this costs a copy to the host."""


@dataclass(frozen=True, slots=True)
class BlockLogits:
    """The `Logits` of a block drafter, with a row for each depth. They are valid until the next forward pass."""

    ids: Ints
    values: Floats
    logsumexps: Floats
    full: Callable[[int], Floats]
    hidden: Callable[[], Floats]  # [depths, hidden]: the hidden states that a correction head reads
    beams: BeamSearchResult | None  # if the device has run the beam search itself

    def logsumexp(self, row: int) -> float:
        return float(self.logsumexps[row])


class Backend(Protocol):
    """Runs one model's forward pass on a device. Only one thread may use it at a time."""

    name: str
    capacity: int  # of each of its caches, in tokens
    prefill_chunk: int  # the number of prompt tokens to put into one batch
    max_batch_tokens: int  # the maximum number of uncommitted tokens, including those of the current batch
    buckets: Sequence[int]  # if there are any, a tree is padded to the next of these sizes
    max_tree_depth: int | None  # set if deeper nodes would not get exactly the logits of plain decoding
    max_sequences: int  # how many sequences can share a forward pass. More than one needs a `BatchingBackend`
    min_turn_s: float  # if sequences take turns instead, how long each goes on, to make up for switching caches

    def new_cache(self) -> KVCache:
        """Make an empty cache. It takes memory only for the slots that get used."""

    def forward(self, batch: Batch | TreeBatch, cache: KVCache) -> Logits:
        """Run one forward pass. The batch's tokens become pending in `cache`, which must be one of this backend's."""

    def close(self) -> None:
        """Free the model's memory."""


class BatchingBackend(Backend, Protocol):
    """A backend whose forward pass can take the batches of several sequences, and so reads the weights once for all."""

    def forward_many(self, batches: Sequence[tuple[Batch | TreeBatch, KVCache]]) -> list[Logits | TreespecError]:
        """Run one forward pass over at most `max_sequences` batches, each with a cache of its own.

        Each gets the logits that `forward` would give it. One that fails alone, as by logits that are not finite, gets
        its error in their place and leaves the others as they would be without it. Together the batches have at most
        `prefill_chunk` tokens, and none has a reduced head. A tree's pending tokens count too.
        """


@runtime_checkable
class BlockDraftingBackend(Backend, Protocol):
    """A backend that can also run the block drafter that was exported with its model."""

    def draft(self, root: int, search: BeamSearchConfig, cache: KVCache) -> BlockLogits:
        """Run the block drafter on `root`, the token after the committed ones. No tokens may be pending."""


@runtime_checkable
class MtpBackend(Backend, Protocol):
    """A backend that can also run its model's MTP head."""

    def forward_mtp(self, batch: TreeBatch, cache: KVCache) -> Logits:
        """Run the MTP head on a tree whose root is the token after the committed ones. No tokens may be pending.

        A node reads its parent's output. So a draft's first batch is the root alone, and the nodes of each later one
        have their parents in earlier batches. The nodes take the slots after the committed ones, but do not become
        pending: the cache's next forward pass overwrites them.
        """
