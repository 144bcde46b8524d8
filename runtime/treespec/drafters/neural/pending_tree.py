"""The tokens that a draft model has computed for one draft, and what it predicts after each."""

from collections.abc import Sequence

import numpy as np

from treespec.backends.base import Logits, TreeBatch
from treespec.core.beam_search import CHILDREN, DEAD
from treespec.core.tree import Tree
from treespec.utils.arrays import Floats, Ints


class PendingTree:
    """The pending tokens of a draft model's cache, as a tree whose node indices are their indices in the cache.

    It begins as a chain of the text's last few tokens. The last of those is `root`, and draft tokens grow below it.
    """

    def __init__(self, tail: Sequence[int], scored: int, capacity: int) -> None:
        """The last `scored` tokens of `tail` get predictions, as all later nodes do."""
        self.tree, self.root, self._capacity = Tree.root(tail[0]), len(tail) - 1, capacity
        self.nodes: dict[tuple[int, int], int] = {}  # by parent and token
        for parent, token in enumerate(tail[1:]):
            self.nodes[parent, token] = self.tree.add(parent, token, 0)
        self.num_computed = 0  # the nodes before this index have been through a forward pass
        self.first_scored = max(len(tail) - scored, 0)
        self.ids: Ints = np.zeros((capacity, CHILDREN), np.int32)  # the likeliest tokens after each computed node
        self.log_probs: Floats = np.full((capacity, CHILDREN), DEAD, np.float32)

    @property
    def room(self) -> int:
        """How many more nodes the cache can take."""
        return self._capacity - len(self.tree)

    @property
    def num_waiting(self) -> int:
        """How many nodes the next forward pass would compute."""
        return len(self.tree) - self.num_computed

    def add(self, node: int, tokens: Sequence[int]) -> int | None:
        """Return the node that these tokens lead to from `node`. Missing ones are added, if there is room."""
        for token in tokens:
            if (node, token) not in self.nodes:
                if not self.room:
                    return None
                self.nodes[node, token] = self.tree.add(node, token, 0)
            node = self.nodes[node, token]
        return node

    def next_batch(self, committed: int, reduced_head: bool) -> TreeBatch:
        """Return the batch of the nodes that no forward pass has seen, after this many committed tokens."""
        first = self.num_computed
        return TreeBatch(self.tree, committed, 1.0, max(self.first_scored - first, 0), reduced_head, first)

    def record(self, logits: Logits) -> None:
        """Store the predictions of the forward pass over `next_batch`.

        The softmax is over the top logits alone, since one over the whole vocabulary would cost more than the search.
        """
        shifted = logits.values - logits.values[:, :1]
        ids, log_probs = logits.ids[:, :CHILDREN], shifted[:, :CHILDREN] - np.log(np.exp(shifted).sum(1, keepdims=True))
        self.num_computed = end = len(self.tree)
        rows, listed = ids.shape
        self.ids[end - rows : end, :listed], self.log_probs[end - rows : end, :listed] = ids, log_probs
