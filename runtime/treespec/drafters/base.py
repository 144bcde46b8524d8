"""The `Drafter` protocol, and what passes between a drafter and the sequence that it drafts for."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from treespec.backends.base import Logits
from treespec.core.gumbel import Noise
from treespec.core.tree import Tree
from treespec.utils.arrays import Floats, Ints


class CostModel(Protocol):
    """What the next round is expected to cost on this device."""

    @property
    def plain_s(self) -> float:
        """The seconds of a forward pass without draft tokens."""

    @property
    def token_s(self) -> float:
        """The seconds that one output token has recently taken, which is what an accepted draft token saves."""

    def best_prefix(self, tree: Tree) -> tuple[int, float]:
        """Return the size of the prefix most worth verifying, and the seconds that its tokens save less its cost."""


class Limits(NamedTuple):
    """What a sequence asks of its drafter in one round."""

    nodes: int  # the most that the tree may hold besides its root
    depth: int  # deeper nodes would lie past the end of the reply, or beyond the backend's `max_tree_depth`
    min_probability: float = 0.0  # a less likely node costs more to verify than it is expected to gain
    branches: bool = True  # False asks for a chain
    noise: Noise | None = None  # what the sampler will add to the logits. None if decoding is greedy
    costs: CostModel | None = None  # None if the tree's size is fixed


class Draft(NamedTuple):
    """A proposed tree, with all that its drafter needs in order to learn from how it fared."""

    tree: Tree
    state: Any = None  # private to the drafter. None in a round in which the drafter was not asked
    neural_s: float = 0.0  # the part of the drafting time that a neural drafter took, if it has its own throttle


class DraftPrompt(NamedTuple):
    """A prompt as a draft model with another vocabulary reads it."""

    ids: list[int]
    target_length: int  # how many of the target model's tokens these stand for


class TreePredictions(NamedTuple):
    """A draft model's prediction at each node of a tree. Node 0 is the root, and parents come before their children."""

    tokens: list[int]
    parents: list[int]
    ids: Ints  # int32 [nodes, children]: the likeliest next tokens, best first
    log_probs: Floats  # float32, of the same shape


class Verification(NamedTuple):
    """The outcome of the target model's forward pass over a tree."""

    tree: Tree  # what was verified
    logits: Logits  # a row for each node
    path: Sequence[int]  # the root and the accepted nodes
    tokens: Sequence[int]  # the token that was sampled at each node of the path


class Drafter(Protocol):
    """Drafts for one sequence. What drafters learn across requests is kept in objects that they share."""

    needs_prompt_logits: bool  # whether the prefill should compute logits for every token, for `observe_prompt`

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        """Start on a prompt whose first `num_cached` tokens are in the KV cache.

        Return how many of those the prefill may skip. That is fewer if the drafter needs their logits. A hybrid
        model skips them all regardless, so `observe_prompt` may then start later.
        """

    def observe_prompt(self, start: int, logits: Logits) -> None:
        """Learn from the logits of the prompt's tokens from position `start` on."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Append the tokens that the model has written."""

    def propose(self, limits: Limits) -> Draft:
        """Propose a tree whose root is the newest token. It learns nothing yet, so a draft may be dropped."""

    def observe(self, draft: Draft, verification: Verification) -> None:
        """Learn from a round, before `extend` is called with its tokens.

        One of the two trees is a prefix of the other: a budget cuts the draft short, and a grammar that changes the
        tree leaves only the draft's root.
        """

    def close(self) -> None:
        """Give back any KV cache that the drafter holds."""


class NoDrafter:
    """Plain decoding: every tree is its root alone."""

    needs_prompt_logits = False

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        return num_cached

    def observe_prompt(self, start: int, logits: Logits) -> None:
        pass

    def extend(self, tokens: Sequence[int]) -> None:
        self._newest = tokens[-1]

    def propose(self, limits: Limits) -> Draft:
        return Draft(Tree.root(self._newest))

    def observe(self, draft: Draft, verification: Verification) -> None:
        pass

    def close(self) -> None:
        pass
