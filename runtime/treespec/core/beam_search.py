"""Beam search over a neural drafter's predictions.

The search goes depth by depth. It keeps the best few paths, its beams, and asks for all their children at once. That
is DARTree's expansion. With a beam for each node of the budget, it also covers the tree that best-first search finds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treespec.utils.arrays import Floats, Ints

CANDIDATES = 64  # how many of a depth's likeliest tokens a correction head chooses among
CHILDREN = 16  # how many next tokens are listed for each beam
BEAMS = 32  # how many beams a search on a GPU always computes
DEAD = -1e9  # added to the score of a beam or a child that is empty


@dataclass(frozen=True, slots=True)
class BeamSearchConfig:
    beams: int  # 0 asks for no search, but only for each depth's marginal distribution
    depth: int
    children: int = CHILDREN  # how many children of one beam may become beams
    exact: bool = False  # whether a correction head should consider every token, where that is affordable
    reduced_head: bool = False  # as in `Batch`
    # These two are hints, which a search on a GPU ignores.
    min_probability: float = 0.0  # less likely paths need not be followed
    rescore: Callable[[int, Ints, Floats], Floats] | None = None  # (depth, ids, log_probs) -> the scores to rank by


@dataclass(frozen=True, slots=True)
class BeamSearchResult:
    """The children of every beam. Index d of each array describes the tokens at depth d + 1 of the tree.

    At index 0 the only beam is the root, and `chosen[d]` says which children became the beams of index d + 1. If
    `chosen` is None, the result holds marginals: one distribution for each depth, whatever the path.
    """

    ids: Ints  # int32 [depths, beams, children], best first
    log_probs: Floats  # float32, of the same shape: each child's log-probability, given its beam's path
    chosen: Ints | None = None  # int32 [depths, beams]: beam * children + rank
    scores: Floats | None = None  # [depths, beams]: the log-probabilities of the chosen paths, descending

    def beam_after(self, depth: int, beam: int, rank: int) -> int | None:
        """Return the beam that continues from that child, if the search followed it."""
        if depth + 1 == len(self.ids):
            return None
        if self.chosen is None:
            return 0
        chosen, child = self.chosen[depth].tolist(), beam * self.ids.shape[2] + rank
        return chosen.index(child) if child in chosen else None


# Called for each depth in turn, with each beam's parent beam and newest token. It returns the ids and the
# log-probabilities of their children, both [beams, CHILDREN or fewer].
Expansion = Callable[[int, Ints, Ints], tuple[Ints, Floats]]


def beam_search(root: int, config: BeamSearchConfig, expand: Expansion) -> BeamSearchResult:
    """Search from the token `root`, until the depth is reached or no path is likely enough."""
    shape = (config.depth, config.beams, CHILDREN)
    ids, log_probs = np.zeros(shape, np.int32), np.full(shape, DEAD, np.float32)
    chosen, scores = np.full(shape[:2], -1, np.int32), np.full(shape[:2], DEAD, np.float32)
    lowest = np.log(config.min_probability) if config.min_probability else DEAD / 2
    parents, tokens, paths = np.zeros(1, np.int64), np.array([root]), np.zeros(1, np.float32)
    depth = 0
    while depth < config.depth and len(paths):
        children = expand(depth, parents, tokens)
        beams, listed = children[0].shape
        ids[depth, :beams, :listed], log_probs[depth, :beams, :listed] = children
        steps = log_probs[depth, :beams, : config.children]
        if config.rescore:
            steps = config.rescore(depth, ids[depth, :beams, : config.children], steps)
        extended = (paths[:, None] + steps).ravel()
        best = np.argsort(-extended, kind="stable")[: config.beams]
        best = best[extended[best] > lowest]
        parents, ranks = np.divmod(best, config.children)
        tokens, paths = ids[depth, parents, ranks], extended[best]
        chosen[depth, : len(best)], scores[depth, : len(best)] = parents * CHILDREN + ranks, paths
        depth += 1
    return BeamSearchResult(ids[:depth], log_probs[:depth], chosen[:depth], scores[:depth])
