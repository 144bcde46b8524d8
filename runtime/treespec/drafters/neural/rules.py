"""The papers' own ways of building a tree from a neural drafter's predictions. They neither learn nor measure."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treespec.backends.base import DRAFT_LOGITS, Logits
from treespec.core.beam_search import CHILDREN, DEAD, BeamSearchConfig, BeamSearchResult
from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Draft, Limits, Verification
from treespec.drafters.neural.base import AutoregressiveDrafter, NeuralDrafter


@dataclass(frozen=True)
class Rule:
    nodes: int  # the tree's size, unless the request gives a budget
    beams: int  # the most to search with. 0 takes each depth's marginals, whatever the path
    children: int  # the most that a node may have
    depth_bonus: float | None = None  # if set, the tree is the pruned beams. If not, it grows best first


RULES = {
    "chain": Rule(MAX_BUDGET, beams=1, children=1),
    "ddtree": Rule(16, beams=0, children=DRAFT_LOGITS),
    "bastion": Rule(MAX_BUDGET, beams=0, children=DRAFT_LOGITS),
    "dominotree": Rule(16, beams=MAX_BUDGET, children=8),
    "dartree": Rule(64, beams=12, children=CHILDREN, depth_bonus=-0.2),
}


class RuleDrafter:
    needs_prompt_logits = False

    def __init__(self, neural: NeuralDrafter, rule: Rule) -> None:
        self._neural, self._rule = neural, rule
        self._is_autoregressive = isinstance(neural, AutoregressiveDrafter)

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        self._text = list(prompt)
        self._neural.begin(prompt)
        return num_cached

    def observe_prompt(self, start: int, logits: Logits) -> None:
        self._neural.prefill(self._text, start + len(logits.ids))

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += tokens

    def propose(self, limits: Limits) -> Draft:
        neural, rule, root = self._neural, self._rule, self._text[-1]
        # A block is never shortened, since each of its tokens depends on all the others.
        depth = min(neural.depth, limits.nodes, limits.depth) if self._is_autoregressive else neural.depth
        beams = min(rule.beams, limits.nodes) if neural.is_conditional or rule.depth_bonus is not None else 0
        search = BeamSearchConfig(beams, depth, min(rule.children, CHILDREN), exact=rule.children == 1)
        if not (limits.nodes and depth and (results := neural.predict(self._text, search))):
            return Draft(Tree.root(root))
        if rule.depth_bonus is None:
            return Draft(grow_best_first(root, results[0], limits.nodes, rule.children).within(limits.depth))
        return Draft(prune_beams(root, results[0], limits.nodes, rule.depth_bonus).within(limits.depth))

    def observe(self, draft: Draft, verification: Verification) -> None:
        pass

    def close(self) -> None:
        self._neural.close()


def grow_best_first(root: int, result: BeamSearchResult, nodes: int, children: int) -> Tree:
    """Build the tree of DDTree and DominoTree: the likeliest paths, in that order."""
    tree, children = Tree.root(root), min(children, result.ids.shape[2])
    # Each entry is a child's negated score, its parent, its rank among its siblings, and the parent's beam and score.
    heap: list[tuple[float, int, int, int, float]] = []

    def offer(parent: int, rank: int, beam: int | None, score: float) -> None:
        if beam is not None and rank < children:
            extended = score + result.log_probs.item(tree.depths[parent], beam, rank)
            if extended > DEAD / 2:
                heapq.heappush(heap, (-extended, parent, rank, beam, score))

    offer(0, 0, 0, 0.0)
    while heap and len(tree) <= nodes:
        negated, parent, rank, beam, parent_score = heapq.heappop(heap)
        depth = tree.depths[parent]
        node = tree.add(parent, result.ids.item(depth, beam, rank), math.exp(-negated), Source.NEURAL)
        offer(parent, rank + 1, beam, parent_score)
        offer(node, 0, result.beam_after(depth, beam, rank), -negated)
    return tree


def prune_beams(root: int, result: BeamSearchResult, nodes: int, depth_bonus: float) -> Tree:
    """Build DARTree's tree: the beams with the best score plus a bonus for each step of depth.

    The bonus is negative, so a parent always outranks its children, and the kept beams form a tree.
    """
    assert result.chosen is not None and result.scores is not None
    (depths, beams), scores = result.scores.shape, result.scores.ravel()
    kept = np.argsort(-(scores + depth_bonus * np.arange(depths).repeat(beams)), kind="stable")[:nodes]
    tree, node_at = Tree.root(root), {(-1, 0): 0}
    for index in np.sort(kept[scores[kept] > DEAD / 2]).tolist():
        depth, beam = divmod(index, beams)
        parent, rank = divmod(result.chosen.item(index), CHILDREN)
        token, probability = result.ids.item(depth, parent, rank), math.exp(scores[index])
        node_at[depth, beam] = tree.add(node_at[depth - 1, parent], token, probability, Source.NEURAL)
    return tree
