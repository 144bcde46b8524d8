"""What a drafting network expects after each of the paths that it has followed, and the search that follows them.

The search goes depth by depth. It keeps the best few paths, its *beams*, and asks for all their children at once. That
is DARTree's expansion, and with a beam for each node of the budget it holds the tree that best-first search would find.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treespec.core.tree import Tree
from treespec.utils.arrays import Floats, Ints

CANDIDATES = 64  # of a depth's likeliest tokens, among which a correction head chooses
CHILDREN = 16  # that are listed for each beam
BEAMS = 32  # that a GPU computes
DEAD = -1e9  # added to the score of a beam or a child that is empty


@dataclass(frozen=True, slots=True)
class BeamSearchConfig:
    beams: int  # 0 asks for no more than each depth's marginals
    depth: int
    children: int = CHILDREN  # the most that one beam may pass on
    exact: bool = False  # whether a correction head should consider every token, where that is affordable
    # The rest are hints, which a search within a graph ignores.
    floor: float = 0.0  # less likely paths need not be followed
    steer: Callable[[int, Ints, Floats], Floats] | None = None  # (depth, ids, log_probs) -> those to go by instead
    # For a network that needs several passes: the tree that its guesses so far would give, and a pass's cost in tokens.
    guide: Callable[[Sequence["BeamSearchResult"]], Tree] | None = None
    step_cost: float = 0.0


@dataclass(frozen=True, slots=True)
class BeamSearchResult:
    """Index d describes the tokens at depth d + 1. The root is beam 0 there, and `chosen[d]` gives the next beams."""

    ids: Ints  # int32 [depths, beams, children], best first
    log_probs: Floats  # float32, of the same shape: given the beam's path
    chosen: Ints | None = (
        None  # int32 [depths, beams]: beam * children + rank. Without it, one beam stands for all paths
    )
    scores: Floats | None = None  # [depths, beams]: the log-probabilities of the chosen paths, falling

    def beam_after(self, depth: int, beam: int, rank: int) -> int | None:
        """The beam that goes on from that child, if the search followed it."""
        if depth + 1 == len(self.ids):
            return None
        if self.chosen is None:
            return 0
        chosen, child = self.chosen[depth].tolist(), beam * self.ids.shape[2] + rank
        return chosen.index(child) if child in chosen else None


# Called for each depth in turn, with each beam's parent beam and newest token. It gives their children's ids and
# log-probabilities, both [beams, CHILDREN or fewer].
Expansion = Callable[[int, Ints, Ints], tuple[Ints, Floats]]


def grow(root: int, search: BeamSearchConfig, expand: Expansion) -> BeamSearchResult:
    shape = (search.depth, search.beams, CHILDREN)
    ids, log_probs = np.zeros(shape, np.int32), np.full(shape, DEAD, np.float32)
    chosen, scores = np.full(shape[:2], -1, np.int32), np.full(shape[:2], DEAD, np.float32)
    lowest = np.log(search.floor) if search.floor else DEAD / 2
    parents, tokens, paths = np.zeros(1, np.int64), np.array([root]), np.zeros(1, np.float32)
    depth = 0
    while depth < search.depth and len(paths):
        children = expand(depth, parents, tokens)
        beams, listed = children[0].shape
        ids[depth, :beams, :listed], log_probs[depth, :beams, :listed] = children
        steps = log_probs[depth, :beams, : search.children]
        if search.steer:
            steps = search.steer(depth, ids[depth, :beams, : search.children], steps)
        extended = (paths[:, None] + steps).ravel()
        best = np.argsort(-extended, kind="stable")[: search.beams]
        best = best[extended[best] > lowest]
        parents, ranks = np.divmod(best, search.children)
        tokens, paths = ids[depth, parents, ranks], extended[best]
        chosen[depth, : len(best)], scores[depth, : len(best)] = parents * CHILDREN + ranks, paths
        depth += 1
    return BeamSearchResult(ids[:depth], log_probs[:depth], chosen[:depth], scores[:depth])
