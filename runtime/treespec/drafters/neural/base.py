"""The protocols of neural drafters. They predict distributions, from which each `--tree` rule builds its own tree."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from treespec.backends.cache_pool import CachePool
from treespec.backends.kv_cache import KVCache
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult
from treespec.core.tree import Tree
from treespec.drafters.base import DraftPrompt, TreePredictions


class NeuralDrafter(Protocol):
    """Predicts what follows one sequence's text. If its model fails, it predicts nothing, and the reply goes on."""

    depth: int  # the most tokens in a row that it predicts
    is_conditional: bool  # whether a prediction depends on the draft tokens before it, and not only on its depth

    @property
    def passes(self) -> int:
        """The forward passes that it has run for the present draft."""

    def begin(self, prompt: Sequence[int]) -> None: ...

    def prefill(self, text: Sequence[int], length: int) -> None:
        """Compute the first `length` tokens now, so that the next draft need not."""

    def catch_up(self, text: Sequence[int]) -> None:
        """Get to the end of the text after a pause, at a bounded cost. Older tokens are left out if need be."""

    def predict(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        """Return the result of a beam search after `text`, followed by the marginals if it has any."""

    def close(self) -> None:
        """Give back any KV cache that it holds."""


@runtime_checkable
class AutoregressiveDrafter(Protocol):
    """What a `NeuralDrafter` adds if each depth takes it a forward pass.

    Such a drafter can evaluate a tree that the n-gram drafter has proposed. Where that tree is right, a draft model
    gets several tokens deep in one pass.
    """

    def evaluate(self, text: Sequence[int], tree: Tree) -> list[TreePredictions]:
        """Run one forward pass over nodes of the tree that it has not seen. Return all its predictions after `text`."""

    def expected_gain(self, tree: Tree) -> float:
        """Estimate how many accepted tokens one more `evaluate` of this tree would add. It is 0 if none can run."""


class NeuralDraftModel(Protocol):
    """A neural drafter's weights on a device, which all of a model's sequences share."""

    depth: int
    pools: Sequence[CachePool[KVCache]]  # of its own caches. A block drafter or an MTP head has none

    def new_drafter(self, target_cache: KVCache, prompt: DraftPrompt | None = None) -> NeuralDrafter:
        """Make the drafter for a sequence whose target model has this cache.

        `prompt` is for a draft model with another vocabulary.
        """
