"""The papers' own trees over a network's guesses. Nothing that is learned or measured alters them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treespec.backends.base import DRAFT_LOGITS, Logits
from treespec.core.beam_search import CHILDREN, DEAD, BeamSearchConfig, BeamSearchResult
from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Limits
from treespec.drafters.neural.block_draft_model import NeuralDrafter


@dataclass(frozen=True)
class Rule:
    nodes: int  # unless a budget is given
    beams: int  # the most; 0 takes each depth's marginals, whatever the path
    children: int  # the most that a node may have
    depth_bonus: float | None = None  # with one, the beams are pruned, and without, the tree grows best first


RULES = {
    "chain": Rule(MAX_BUDGET, beams=1, children=1),
    "ddtree": Rule(16, beams=0, children=DRAFT_LOGITS),
    "bastion": Rule(MAX_BUDGET, beams=0, children=DRAFT_LOGITS),
    "dominotree": Rule(16, beams=MAX_BUDGET, children=8),
    "dartree": Rule(64, beams=12, children=CHILDREN, depth_bonus=-0.2),
}


class RuleDrafter:
    reads_prompt = False

    def __init__(self, network: NeuralDrafter, rule: Rule) -> None:
        self._network, self._rule = network, rule

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._text = list(prompt)
        self._network.begin(prompt)
        return cached

    def observe_prompt(self, start: int, scores: Logits) -> None:
        self._network.read(self._text, start + len(scores.ids))

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += tokens

    def propose(self, limits: Limits) -> Tree:
        network, rule, root = self._network, self._rule, self._text[-1]
        searches = network.is_conditional or rule.depth_bonus is not None
        # A block is never shortened, since each of its rows depends on all the others.
        depth = min(network.depth, limits.nodes, limits.depth) if network.is_sequential else network.depth
        beams = min(rule.beams, limits.nodes) if searches else 0
        search = BeamSearchConfig(beams, depth, min(rule.children, CHILDREN), exact=rule.children == 1)
        if not (limits.nodes and depth and (lattices := network.guess(self._text, search))):
            return Tree.root(root)
        if rule.depth_bonus is None:
            return best_first(root, lattices[0], limits.nodes, rule.children).within(limits.depth)
        return pruned(root, lattices[0], limits.nodes, rule.depth_bonus).within(limits.depth)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        pass


def best_first(root: int, lattice: BeamSearchResult, nodes: int, children: int) -> Tree:
    """DDTree and DominoTree: the likeliest paths, in that order."""
    tree, children = Tree.root(root), min(children, lattice.ids.shape[2])
    waiting: list[tuple[float, int, int, int, float]] = []  # minus the score, the parent, the rank, its beam and score

    def offer(parent: int, rank: int, beam: int | None, score: float) -> None:
        if beam is not None and rank < children:
            extended = score + lattice.log_probs.item(tree.depths[parent], beam, rank)
            if extended > DEAD / 2:
                heapq.heappush(waiting, (-extended, parent, rank, beam, score))

    offer(0, 0, 0, 0.0)
    while waiting and len(tree) <= nodes:
        negated, parent, rank, beam, parent_score = heapq.heappop(waiting)
        depth = tree.depths[parent]
        node = tree.add(parent, lattice.ids.item(depth, beam, rank), math.exp(-negated), Source.NETWORK)
        offer(parent, rank + 1, beam, parent_score)
        offer(node, 0, lattice.beam_after(depth, beam, rank), -negated)
    return tree


def pruned(root: int, lattice: BeamSearchResult, nodes: int, depth_bonus: float) -> Tree:
    """DARTree: the beams with the best score plus bonus, by depth. The bonus is negative, so parents come too."""
    assert lattice.chosen is not None and lattice.scores is not None
    (depths, beams), scores = lattice.scores.shape, lattice.scores.ravel()
    kept = np.argsort(-(scores + depth_bonus * np.arange(depths).repeat(beams)), kind="stable")[:nodes]
    tree, node_at = Tree.root(root), {(-1, 0): 0}
    for place in np.sort(kept[scores[kept] > DEAD / 2]).tolist():
        depth, beam = divmod(place, beams)
        parent, rank = divmod(lattice.chosen.item(place), CHILDREN)
        token, probability = lattice.ids.item(depth, parent, rank), math.exp(scores[place])
        node_at[depth, beam] = tree.add(node_at[depth - 1, parent], token, probability, Source.NETWORK)
    return tree
