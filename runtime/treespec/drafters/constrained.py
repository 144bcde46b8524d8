"""Any drafter under a grammar: what the grammar forces becomes a spine, and what it forbids is pruned."""

from collections.abc import Sequence
from dataclasses import replace

from treespec.backends.base import Logits
from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Drafter, Limits
from treespec.sampling.grammar import Constraint


class ConstrainedDrafter:
    def __init__(self, drafter: Drafter, constraint: Constraint, capacity: int) -> None:
        self._drafter, self._constraint, self._capacity = drafter, constraint, capacity
        self.reads_prompt = drafter.reads_prompt

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._length = len(prompt)
        return self._drafter.begin(prompt, cached)

    def observe_prompt(self, start: int, scores: Logits) -> None:
        self._drafter.observe_prompt(start, scores)

    def extend(self, tokens: Sequence[int]) -> None:
        self._length += len(tokens)
        self._drafter.extend(tokens)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        self._drafter.observe(tree, scores, path, tokens)

    def propose(self, limits: Limits) -> Tree:
        """The spine is certain, so it counts against no budget but the cache's room and the largest pass."""
        room = min(MAX_BUDGET, self._capacity - self._length)
        draft, forced = self._drafter.propose(limits), list(self._constraint.forced)
        tree, anchor = Tree.root(draft.tokens[0]), 0
        for parent, token in enumerate(forced[: min(room, limits.depth)]):
            tree.add(parent, token, 1.0, Source.GRAMMAR)
        for token in forced:
            if (child := draft.child(anchor, token)) is None:
                break
            anchor = child
        else:
            if len(tree) > len(forced):
                self._graft(tree, draft, anchor)
        if (tree.tokens, tree.parents) != (draft.tokens, draft.parents):
            # A drafter knows its guesses by their places, which have changed. It keeps only its last proposal.
            self._drafter.propose(Limits(0, 0, noise=limits.noise))
        return replace(tree.prefix(room + 1), neural_s=draft.neural_s)

    def _graft(self, tree: Tree, draft: Tree, anchor: int) -> None:
        """Hang the legal part of what lies below `anchor` on the tree's last node."""
        grafted = {anchor: (len(tree) - 1, list[int]())}  # a draft's node -> the tree's, and its path from the anchor
        for node in range(anchor + 1, len(draft)):
            if draft.parents[node] in grafted:
                parent, path = grafted[draft.parents[node]]
                if self._constraint.admits(path := [*path, draft.tokens[node]]):
                    probability = draft.probabilities[node] / (draft.probabilities[anchor] or 1)
                    grafted[node] = tree.add(parent, path[-1], probability, draft.sources[node]), path
