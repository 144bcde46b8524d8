"""Goose as published (arXiv 2604.02047), following its authors' implementation where that differs from the paper.

A spine is copied from an earlier place in the text, and branches come from logits that earlier passes produced. All
state starts afresh with each request.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treespec.backends.base import Logits
from treespec.core.tree import Source, Tree, shared_length
from treespec.drafters.base import Limits

ORDERS = (5, 4, 3)
LOOKUP_LENGTH = 20
LONG_CHAIN = 8
LONGEST_CHAIN = 100
BASE_NODES = 60
CONFIDENT_NODES = 40
SPINE_BRANCH_SHARE = 0.5
BRANCH_DEPTH = 6
TABLE_WIDTH = 10
SCORE_FLOOR = 0.01
ACCEPTANCE_WEIGHT = 0.3

Successors = list[tuple[int, float]]  # tokens and their scores, best first


@dataclass(slots=True)
class _Occurrences:
    earliest: int  # where the first one's continuation starts
    repeated: bool = False
    unanimous: bool = True


class GooseDrafter:
    reads_prompt = True

    def __init__(self) -> None:
        self._text: list[int] = []
        self._rows: list[Successors] = []  # one for each position, to stand in for the rows of a reused prefix

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        known = min(shared_length(self._text, prompt), cached, len(self._rows))
        del self._rows[known:]
        self._text = []
        self._ngrams: dict[tuple[int, ...], _Occurrences] = {}
        self._table: dict[tuple[int, ...], Successors] = {}  # both tiers, keyed by one token or by two
        self._spine_acceptance = 0.5
        self._spine_length = 0
        self._bare_chain = False
        self.extend(prompt)
        self._store_prompt_rows(range(known))
        return known

    def observe_prompt(self, start: int, scores: Logits) -> None:
        self._rows += _successors(scores)
        self._store_prompt_rows(range(start, start + len(scores.ids)))

    def _store_prompt_rows(self, positions: range) -> None:
        for position in positions:
            token, row = self._text[position], self._rows[position]
            self._table[(token,)] = row
            if position:
                self._table[self._text[position - 1], token] = row

    def extend(self, tokens: Sequence[int]) -> None:
        text = self._text
        for token in tokens:
            for order in ORDERS:
                if len(text) < order:
                    continue
                ngram = tuple(text[-order:])
                if seen := self._ngrams.get(ngram):
                    seen.repeated = True
                    seen.unanimous &= text[seen.earliest] == token
                else:
                    self._ngrams[ngram] = _Occurrences(len(text))
            text.append(token)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        rows = _successors(scores)
        for token, parent, row in zip(tree.tokens, tree.parents, rows, strict=True):
            self._table[(token,)] = row
            if parent >= 0:
                self._table[tree.tokens[parent], token] = row
            elif self._bare_chain or len(tree) == 1:  # the root of a tree pass writes no pair
                self._table[self._text[-2], token] = row
        self._rows += [rows[node] for node in path]
        if self._spine_length:  # the spine is nodes 1 to its length
            accepted = sum(node <= self._spine_length for node in path[1:]) / self._spine_length
            self._spine_acceptance += ACCEPTANCE_WEIGHT * (accepted - self._spine_acceptance)
        self._spine_length = 0

    def propose(self, limits: Limits) -> Tree:
        """Goose estimates no probabilities, so its nodes carry zeros and its trees are verified whole."""
        tree = Tree.root(self._text[-1])
        chain, confidence = self._look_up(self._text)
        self._bare_chain = not self._successors_of(tree, 0)
        if self._bare_chain:
            _hang(tree, chain[: min(limits.nodes, limits.depth)])
            return tree
        chain = self._extended(chain, confidence)
        size = min(BASE_NODES + int(CONFIDENT_NODES * confidence), limits.nodes + 1)
        base_ratio = 0.15 if self._spine_acceptance < 0.2 else 0.3 if self._spine_acceptance < 0.4 else 0.5
        spine = chain[: min(int(size * (base_ratio + confidence * (1 - base_ratio))), limits.nodes)]
        _hang(tree, spine)
        self._spine_length = min(len(spine), limits.depth)
        self._deepen(tree, self._branch_from_spine(tree, chain, size), size)
        return tree.within(limits.depth)

    def _look_up(self, text: Sequence[int]) -> tuple[list[int], float]:
        """The tokens that first followed the longest known n-gram at the end of `text`, and the confidence in them."""
        for order in ORDERS:
            if seen := self._ngrams.get(tuple(text[-order:])):
                chain = self._text[seen.earliest : seen.earliest + LOOKUP_LENGTH]
                if seen.repeated and seen.unanimous:
                    return chain, 1.0
                if len(chain) >= LONG_CHAIN:
                    return chain, min(0.9, 0.7 + (len(chain) - LONG_CHAIN) / 60)
                return chain, 0.075 * len(chain)
        return [], 0.0

    def _extended(self, chain: list[int], confidence: float) -> list[int]:
        while confidence > 0.6 and len(chain) < int(LONGEST_CHAIN * confidence):
            piece, piece_confidence = self._look_up(self._text[-ORDERS[0] :] + chain)
            chain = chain + piece
            if not piece or (confidence == 1 and piece_confidence < 1):
                break
        return chain

    def _branch_from_spine(self, tree: Tree, chain: list[int], size: int) -> deque[tuple[int, float]]:
        """Add the branches of the root and of each spine node. Return the new nodes with their scores."""
        spine_length = len(tree) - 1
        spare = size - len(tree)
        along_spine = max(1, int(SPINE_BRANCH_SHARE * spare)) if spine_length and spare > 0 else 0
        branches = deque(self._branch(tree, 0, spare - along_spine, skip=chain[:1]))
        harmonic = sum(1 / node for node in range(1, spine_length + 1))
        unallotted = along_spine
        for node in range(1, spine_length + 1):
            allowance = min(max(1, int(along_spine / (node * harmonic))), unallotted)
            unallotted -= allowance
            branches += self._branch(tree, node, allowance, skip=chain[node : min(node + 1, spine_length)])
        return branches

    def _deepen(self, tree: Tree, queue: deque[tuple[int, float]], size: int) -> None:
        while queue and (left := size - len(tree)) > 0:
            node, score = queue.popleft()
            if (depth := tree.depths[node]) < BRANCH_DEPTH:
                width = min(max(1, math.ceil(left * score)), max(1, TABLE_WIDTH // depth), left)
                queue += self._branch(tree, node, width)

    def _branch(self, tree: Tree, node: int, width: int, skip: Sequence[int] = ()) -> list[tuple[int, float]]:
        allowed = [
            entry for entry in self._successors_of(tree, node) if entry[1] >= SCORE_FLOOR and entry[0] not in skip
        ]
        return [(tree.add(node, token, 0.0, Source.RECYCLED), score) for token, score in allowed[: max(width, 0)]]

    def _successors_of(self, tree: Tree, node: int) -> Successors:
        token = tree.tokens[node]
        pair = (tree.tokens[tree.parents[node]], token) if node else tuple(self._text[-2:])
        return self._table.get(pair) or self._table.get((token,), [])


def _hang(tree: Tree, chain: Sequence[int]) -> None:
    for parent, token in enumerate(chain):
        tree.add(parent, token, 0.0, Source.MATCH)


def _successors(scores: Logits) -> list[Successors]:
    weights = np.exp(scores.values[:, :TABLE_WIDTH] - scores.values[:, :1])
    shares = (weights / weights.sum(axis=1, keepdims=True)).tolist()
    return [list(zip(*row, strict=True)) for row in zip(scores.ids[:, :TABLE_WIDTH].tolist(), shares, strict=True)]
