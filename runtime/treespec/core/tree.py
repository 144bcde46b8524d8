"""A tree of draft tokens. Plain decoding is the root alone, and a chain is a tree without branches."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from itertools import compress, count
from operator import ne

import numpy as np

from treespec.utils.arrays import Bools


class Source(IntFlag):
    """The sources that can suggest a draft token."""

    MATCH = 1
    RECYCLED = 2
    WARM = 4
    NEURAL = 8
    GRAMMAR = 16


@dataclass(slots=True)
class Tree:
    """A tree as parallel lists. Parents come before their children, so every prefix of the lists is a tree too.

    Node 0, the root, is the newest token of the text, which is not in the KV cache yet. Siblings hold different tokens.
    A node's probability is the chance that the whole path to it is accepted.
    """

    tokens: list[int]
    parents: list[int]
    depths: list[int]
    probabilities: list[float]
    sources: list[int]

    @classmethod
    def root(cls, token: int) -> "Tree":
        return cls([token], [-1], [0], [1.0], [0])

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, probability: float, sources: int = 0) -> int:
        """Append a node and return its index."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.probabilities.append(probability)
        self.sources.append(sources)
        return len(self.tokens) - 1

    def prefix(self, size: int) -> "Tree":
        """Return the tree of the first `size` nodes. If those are all of them, that is this tree itself."""
        if size >= len(self.tokens):
            return self
        shape = self.tokens[:size], self.parents[:size], self.depths[:size]
        return Tree(*shape, self.probabilities[:size], self.sources[:size])

    def within(self, depth: int) -> "Tree":
        """Return the tree without the nodes that lie deeper. The others keep their order."""
        if max(self.depths) <= depth:
            return self
        tree, places = Tree.root(self.tokens[0]), {0: 0}
        for node in range(1, len(self)):
            if self.depths[node] <= depth:
                parent = places[self.parents[node]]
                places[node] = tree.add(parent, self.tokens[node], self.probabilities[node], self.sources[node])
        return tree

    def child(self, parent: int, token: int) -> int | None:
        """Return the child of `parent` that holds this token, if there is one."""
        node = parent
        for _ in range(self.tokens[parent + 1 :].count(token)):  # the list's own search is faster than a loop
            node = self.tokens.index(token, node + 1)
            if self.parents[node] == parent:
                return node
        return None

    def find(self, tokens: Sequence[int]) -> int | None:
        """Return the node that these tokens lead to from the root, if the tree holds them all."""
        node: int | None = 0
        for token in tokens:
            node = None if node is None else self.child(node, token)
        return node

    def ancestors(self) -> list[int]:
        """Return an integer for each node, in which its own bit and those of its ancestors are set."""
        bits, own = [1], 1
        for parent in self.parents[1:]:
            own += own
            bits.append(bits[parent] + own)
        return bits

    def attention_mask(self) -> Bools:
        """Return the [nodes, nodes] mask in which each node attends to itself and to its ancestors."""
        size = len(self)
        packed = np.frombuffer(b"".join([row.to_bytes(size // 8 + 1, "little") for row in self.ancestors()]), np.uint8)
        return np.unpackbits(packed.reshape(size, -1), axis=1, count=size, bitorder="little").view(np.bool_)


def parents_of(masks: Sequence[int]) -> list[int]:
    """Undo `Tree.ancestors`: return each token's parent, which is -1 for a root. There may be several roots."""
    parents = []
    for index, mask in enumerate(masks):
        parent = (mask ^ 1 << index).bit_length() - 1
        if parent >= index or mask != (masks[parent] if parent >= 0 else 0) + (1 << index):
            raise ValueError("a recurrent model needs an attention mask that describes a tree")
        parents.append(parent)
    return parents


def shared_length(left: Sequence[int], right: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    return next(compress(count(), map(ne, left, right)), min(len(left), len(right)))
