"""Drafting under a grammar: the tokens that the grammar forces become a chain, and those that it forbids are pruned."""

from collections.abc import Sequence

from treespec.backends.base import Logits
from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Draft, Drafter, Limits, Verification
from treespec.sampling.constraint import Constraint


class ConstrainedDrafter:
    """Wraps any drafter. The state of each of its drafts is the wrapped drafter's own draft."""

    def __init__(self, drafter: Drafter, constraint: Constraint, capacity: int) -> None:
        self._drafter, self._constraint, self._capacity = drafter, constraint, capacity
        self.needs_prompt_logits = drafter.needs_prompt_logits

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        self._length = len(prompt)
        return self._drafter.begin(prompt, num_cached)

    def observe_prompt(self, start: int, logits: Logits) -> None:
        self._drafter.observe_prompt(start, logits)

    def extend(self, tokens: Sequence[int]) -> None:
        self._length += len(tokens)
        self._drafter.extend(tokens)

    def propose(self, limits: Limits) -> Draft:
        """Propose the forced tokens, followed by whatever legal continuation of them the wrapped drafter has.

        The forced tokens are certain, so they do not count against `limits.nodes`. Only the cache's capacity and the
        largest batch limit them.
        """
        room = min(MAX_BUDGET, self._capacity - self._length)
        draft, forced = self._drafter.propose(limits), list(self._constraint.forced)
        tree = Tree.root(draft.tree.tokens[0])
        for parent, token in enumerate(forced[: min(room, limits.depth)]):
            tree.add(parent, token, 1.0, Source.GRAMMAR)
        if len(tree) > len(forced) and (anchor := draft.tree.find(forced)) is not None:
            self._graft(tree, draft.tree, anchor)
        if (tree.tokens, tree.parents) != (draft.tree.tokens, draft.tree.parents):
            # A drafter's state refers to nodes by index, and now only the root's index means the same in both trees.
            draft = draft._replace(tree=draft.tree.prefix(1))
        return Draft(tree.prefix(room + 1), draft, draft.neural_s)

    def _graft(self, tree: Tree, source: Tree, anchor: int) -> None:
        """Copy the legal descendants of the source's node `anchor` to below the tree's last node."""
        grafted = {anchor: (len(tree) - 1, list[int]())}  # source node -> its node in the tree, and its tokens so far
        for node in range(anchor + 1, len(source)):
            if source.parents[node] in grafted:
                parent, path = grafted[source.parents[node]]
                if self._constraint.admits(path := [*path, source.tokens[node]]):
                    probability = source.probabilities[node] / (source.probabilities[anchor] or 1)
                    grafted[node] = tree.add(parent, path[-1], probability, source.sources[node]), path

    def observe(self, draft: Draft, verification: Verification) -> None:
        self._drafter.observe(draft.state or draft, verification)

    def close(self) -> None:
        self._drafter.close()
