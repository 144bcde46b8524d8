"""Drafters guess what the model will write. A wrong guess costs time, but never changes the text."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from treespec.backends.base import Logits
from treespec.core.gumbel import Noise
from treespec.core.tree import Tree


class CostModel(Protocol):
    """What rounds cost on this device just now."""

    @property
    def plain_s(self) -> float:
        """A round without guesses."""

    @property
    def token_s(self) -> float:
        """What a token has lately taken."""

    def best_prefix(self, draft: Tree) -> tuple[int, float]:
        """The size of the best prefix, and the seconds that its tokens are worth beyond what verifying it takes."""


class Limits(NamedTuple):
    nodes: int  # the most that a tree may hold besides its root
    depth: int  # deeper nodes would lie past the end of the reply, or beyond the backend's `max_tree_depth`
    floor: float = 0.0  # less likely nodes cannot pay for their rows
    branches: bool = True  # false asks for a chain
    noise: Noise | None = None  # unless decoding is greedy
    prices: CostModel | None = None  # unless the size is fixed


class Drafter(Protocol):
    """Follows one text at a time, through `begin` and `extend`."""

    reads_prompt: bool  # whether the prompt's rows should be scored for `observe_prompt`

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        """Start on a prompt whose first `cached` tokens need no pass. Return how many of them may really be skipped."""

    def observe_prompt(self, start: int, scores: Logits) -> None:
        """Learn from the prompt's rows from position `start` on."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Follow the text as the model wrote it."""

    def propose(self, limits: Limits) -> Tree:
        """Guess what follows the newest token."""

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        """Learn from a pass over `tree`, in which each node of `path` chose one of `tokens`. `extend` follows."""


class NoDrafter:
    """Plain decoding: every tree is its root."""

    reads_prompt = False

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        return cached

    def observe_prompt(self, start: int, scores: Logits) -> None:
        pass

    def extend(self, tokens: Sequence[int]) -> None:
        self._newest = tokens[-1]

    def propose(self, limits: Limits) -> Tree:
        return Tree.root(self._newest)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        pass
