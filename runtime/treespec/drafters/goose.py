"""Goose as published (arXiv 2604.02047), following its authors' implementation where that differs from the paper.

The tree has a *spine*, a chain that is copied from an earlier place in the text. Its branches come from the logits of
earlier forward passes. Nothing that it learns carries over to the next request.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treespec.backends.base import Logits
from treespec.core.tree import Source, Tree, shared_length
from treespec.drafters.base import Draft, Limits, Verification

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
    earliest: int  # the position after the n-gram's first occurrence
    repeated: bool = False
    unanimous: bool = True  # whether the same token followed every occurrence


@dataclass
class GooseHistory:
    """The last sequence's text, with the top logits at each position.

    Goose needs the logits of the whole prompt. These stand in for those of a prefix that the KV cache already holds.
    """

    text: list[int] = field(default_factory=list)
    rows: list[Successors] = field(default_factory=list)


class _DraftState(NamedTuple):
    spine_length: int  # the spine is the nodes from 1 to this
    is_bare_chain: bool  # the root had no recycled logits, so the draft is a copied chain and nothing else


class GooseDrafter:
    needs_prompt_logits = True

    def __init__(self, history: GooseHistory) -> None:
        self._history = history

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        history = self._history
        known = min(shared_length(history.text, prompt), num_cached, len(history.rows))
        self._text, self._rows = history.text, history.rows = list[int](), history.rows[:known]
        self._ngrams: dict[tuple[int, ...], _Occurrences] = {}
        self._table: dict[tuple[int, ...], Successors] = {}  # the paper's two tiers, keyed by one token or by two
        self._spine_acceptance = 0.5
        self.extend(prompt)
        self._store_prompt_rows(range(known))
        return known

    def observe_prompt(self, start: int, logits: Logits) -> None:
        self._rows += [[]] * (start - len(self._rows))  # a cache that could not go back has skipped some tokens
        self._rows += _top_successors(logits)
        self._store_prompt_rows(range(start, start + len(logits.ids)))

    def _store_prompt_rows(self, positions: range) -> None:
        for position in positions:
            token, row = self._text[position], self._rows[position]
            if not row:
                continue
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

    def observe(self, draft: Draft, verification: Verification) -> None:
        tree, logits, path, _ = verification
        state, rows = draft.state or _DraftState(0, False), _top_successors(logits)
        for token, parent, row in zip(tree.tokens, tree.parents, rows, strict=True):
            self._table[(token,)] = row
            if parent >= 0:
                self._table[tree.tokens[parent], token] = row
            elif state.is_bare_chain or len(tree) == 1:  # the authors store no pair for the root of a branching tree
                self._table[self._text[-2], token] = row
        self._rows += [rows[node] for node in path]
        if spine_length := min(state.spine_length, len(draft.tree) - 1):
            accepted = sum(node <= spine_length for node in path[1:]) / spine_length
            self._spine_acceptance += ACCEPTANCE_WEIGHT * (accepted - self._spine_acceptance)

    def propose(self, limits: Limits) -> Draft:
        """Propose a spine with branches. Goose estimates no probabilities, so its trees are verified whole."""
        tree = Tree.root(self._text[-1])
        chain, confidence = self._look_up(self._text)
        if not self._successors_of(tree, 0):
            _add_chain(tree, chain[: min(limits.nodes, limits.depth)])
            return Draft(tree, _DraftState(0, is_bare_chain=True))
        chain = self._lengthen(chain, confidence)
        size = min(BASE_NODES + int(CONFIDENT_NODES * confidence), limits.nodes + 1)
        base_ratio = 0.15 if self._spine_acceptance < 0.2 else 0.3 if self._spine_acceptance < 0.4 else 0.5
        spine = chain[: min(int(size * (base_ratio + confidence * (1 - base_ratio))), limits.nodes)]
        _add_chain(tree, spine)
        self._deepen(tree, self._branch_from_spine(tree, chain, size), size)
        return Draft(tree.within(limits.depth), _DraftState(min(len(spine), limits.depth), is_bare_chain=False))

    def close(self) -> None:
        pass

    def _look_up(self, text: Sequence[int]) -> tuple[list[int], float]:
        """Return the tokens that first followed the longest known n-gram that ends `text`, and the confidence."""
        for order in ORDERS:
            if seen := self._ngrams.get(tuple(text[-order:])):
                chain = self._text[seen.earliest : seen.earliest + LOOKUP_LENGTH]
                if seen.repeated and seen.unanimous:
                    return chain, 1.0
                if len(chain) >= LONG_CHAIN:
                    return chain, min(0.9, 0.7 + (len(chain) - LONG_CHAIN) / 60)
                return chain, 0.075 * len(chain)
        return [], 0.0

    def _lengthen(self, chain: list[int], confidence: float) -> list[int]:
        """Append further look-ups to a chain that the drafter is confident in."""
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
        """Extend the branches breadth first, until the tree has `size` nodes."""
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


def _add_chain(tree: Tree, chain: Sequence[int]) -> None:
    for parent, token in enumerate(chain):
        tree.add(parent, token, 0.0, Source.MATCH)


def _top_successors(logits: Logits) -> list[Successors]:
    weights = np.exp(logits.values[:, :TABLE_WIDTH] - logits.values[:, :1])
    shares = (weights / weights.sum(axis=1, keepdims=True)).tolist()
    return [list(zip(*row, strict=True)) for row in zip(logits.ids[:, :TABLE_WIDTH].tolist(), shares, strict=True)]
