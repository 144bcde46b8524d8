"""The tokens that a draft model has computed for one draft, and what it predicts after each."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from treespec.core.beam_search import DEAD, BeamSearchResult
from treespec.core.tree import Tree
from treespec.utils.arrays import Floats, Ints


class PendingTree:
    """The pending tokens of a draft model's cache, as a tree whose node indices are their indices in the cache.

    It begins as a chain of the text's last few tokens. The last of those is `root`, and draft tokens grow below it.
    """

    def __init__(self, tail: Sequence[int], capacity: int) -> None:
        self.tree, self.root, self._capacity = Tree.root(tail[0]), len(tail) - 1, capacity
        for parent, token in enumerate(tail[1:]):
            self.tree.add(parent, token, 0)
        self.num_computed = 0  # the nodes before this index have been through a forward pass
        self._children: list[tuple[Ints, Floats]] = []  # the prediction at each computed node, from `root` on

    @property
    def room(self) -> int:
        """How many more nodes the cache can take."""
        return self._capacity - len(self.tree)

    def locate(self, draft: Tree) -> list[int | None]:
        """Return the index here of each of a draft's nodes, or None for one that is not here."""
        nodes: list[int | None] = [self.root]
        for parent, token in zip(draft.parents[1:], draft.tokens[1:], strict=True):
            nodes.append(None if (above := nodes[parent]) is None else self.tree.child(above, token))
        return nodes

    def add_missing(self, draft: Tree, limit: int) -> None:
        """Add the first `limit` of a draft's nodes that are not here yet."""
        nodes = self.locate(draft)
        for missing in [index for index, node in enumerate(nodes) if node is None][:limit]:
            parent = nodes[draft.parents[missing]]
            assert parent is not None
            nodes[missing] = self.tree.add(parent, draft.tokens[missing], 0)

    def record(self, ids: Ints, log_probs: Floats) -> None:
        """Store the predictions of a forward pass over all the nodes that were not yet computed."""
        self._children += zip(ids, log_probs, strict=True)
        self.num_computed = len(self.tree)

    def as_beams(self) -> BeamSearchResult:
        """Return the predictions as if a beam search had made them, with a beam for each node from `root` on.

        A node whose token is not among its parent's listed children gets a beam that nothing leads to.
        """
        tree, root = self.tree, self.root
        widths = Counter(tree.depths[root:])
        shape = (len(widths), max(widths.values()), len(self._children[0][0]))
        ids, log_probs = np.zeros(shape, np.int32), np.full(shape, DEAD, np.float32)
        chosen = np.full(shape[:2], -1, np.int32)
        beams: dict[int, int] = {}
        for node, children in enumerate(self._children, root):
            widths[tree.depths[node]] -= 1
            depth, beams[node] = tree.depths[node] - root, widths[tree.depths[node]]
            ids[depth, beams[node]], log_probs[depth, beams[node]] = children
            if depth and tree.tokens[node] in (listed := ids[depth - 1, beams[tree.parents[node]]].tolist()):
                chosen[depth - 1, beams[node]] = beams[tree.parents[node]] * shape[2] + listed.index(tree.tokens[node])
        return BeamSearchResult(ids, log_probs, chosen)
