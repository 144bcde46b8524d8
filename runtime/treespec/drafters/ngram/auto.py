"""`--tree auto`: context matches, recycled rows and any network's guesses in one best-first tree.

Expected tokens per round are the sum of the nodes' calibrated path probabilities. Taking the likeliest node each time
maximises that sum at every size, and long spines come about wherever a match deserves them.

native/ holds a compiled twin, which serves wherever it could be built. A change here needs the same change there.
"""

import heapq
import math
from collections.abc import Sequence

from treespec.backends.base import Logits
from treespec.core.beam_search import CHILDREN, DEAD, BeamSearchResult
from treespec.core.gumbel import Noise
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Limits
from treespec.drafters.ngram import features
from treespec.drafters.ngram.blend import CONDITIONAL, MARGINAL, Blend, Blended, Guesses
from treespec.drafters.ngram.calibration import OTHER, Calibration, Evidence, Forecast, likeliest_first
from treespec.drafters.ngram.contexts import extended
from treespec.drafters.ngram.matches import Matches
from treespec.drafters.ngram.recycled import RecycledRows, rows_of
from treespec.drafters.ngram.warm_table import WarmTable

_LIVE_MEMORY = 3
LIVE_KEYS = 60_000
_ORDERS_CONSULTED = 2  # of each table; shorter keys add cost and nothing else


class AutoDrafter:
    """Its recycled rows and its calibration carry over from one request to the next, in memory only."""

    reads_prompt = True

    def __init__(
        self, warm_rows: WarmTable | RecycledRows, calibration: Calibration, live_keys: int = LIVE_KEYS
    ) -> None:
        self._warm_rows = warm_rows
        self._live_rows = RecycledRows(features.LIVE_ROWS, _LIVE_MEMORY, live_keys)
        self._calibration, self._blend = calibration, Blend()
        self._forecasts: list[tuple[Evidence, Forecast, Blended | None]] = []  # for each node of the tree last proposed

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._matches = Matches()
        self._prompt_contexts = []
        self._forecasts = []
        for token in prompt:
            self._matches.append(token, written=False)
            self._prompt_contexts.append(self._matches.context)
        return cached

    def observe_prompt(self, start: int, scores: Logits) -> None:
        for position, row in enumerate(rows_of(scores.ids, scores.values), start):
            self._live_rows.add(self._prompt_contexts[position], row)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._matches.append(token, written=True)
        self._newest = tokens[-1]

    def propose(self, limits: Limits, lattices: Sequence[BeamSearchResult] = ()) -> Tree:
        """`lattices` are a network's guesses. Each node heeds the first that has a beam for it."""
        tree, contexts, beams = Tree.root(self._newest), [self._matches.context], list[int | None]([0])
        self._forecasts = []
        waiting: list[list[tuple[int, float]]] = []  # each node's children that are not yet offered, best last
        frontier: list[tuple[float, int, int]] = []  # minus the path's probability, the parent, the token

        def offer_child_of(node: int) -> None:
            if waiting[node]:
                token, probability = waiting[node].pop()
                heapq.heappush(frontier, (-probability * tree.probabilities[node], node, token))

        while True:
            node, depth = len(tree) - 1, tree.depths[-1]
            children = self._children(contexts[node], depth, _guesses(lattices, depth, beams[node]), limits.noise)
            waiting.append(children if depth < limits.depth else [])
            offer_child_of(node)
            if node == limits.nodes or not frontier or -frontier[0][0] < limits.floor:
                return tree
            negated_probability, parent, token = heapq.heappop(frontier)
            sources = {features.source_of(kind) for suggested, kind in self._forecasts[parent][0] if suggested == token}
            guesses = _guesses(lattices, tree.depths[parent], beams[parent])
            sources.add(Source.NETWORK if guesses and token in guesses[1] else 0)
            tree.add(parent, token, -negated_probability, sum(sources))
            contexts.append(extended(contexts[parent], token))
            beams.append(_beam_after(lattices, tree.depths[parent], beams[parent], token))
            if limits.branches:
                offer_child_of(parent)

    def _children(
        self, context: int, depth: int, guesses: Guesses | None, noise: Noise | None
    ) -> list[tuple[int, float]]:
        evidence = self._evidence(context)
        forecast = self._calibration.forecast(evidence)
        blended = self._blend.forecast(forecast, guesses, depth, noise) if guesses or noise else None
        self._forecasts.append((evidence, forecast, blended))
        return likeliest_first(blended.forecast if blended else forecast)[::-1]

    def _evidence(self, context: int) -> Evidence:
        evidence = self._matches.evidence(context)
        for table in (self._live_rows, self._warm_rows):
            consulted = 0
            for order_index in range(len(features.ROW_ORDERS)):
                if found := table.evidence(context, order_index):
                    evidence += found
                    if (consulted := consulted + 1) == _ORDERS_CONSULTED:
                        break
        evidence += [(token, features.IN_TEXT) for token in dict(evidence) if token in self._matches.tokens]
        return [*evidence, (OTHER, features.NOTHING)]

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        for node, token in zip(path, tokens, strict=True):
            if node < len(self._forecasts):  # a round of rest has none, and a grammar may have replaced the draft
                evidence, forecast, blended = self._forecasts[node]
                self._calibration.learn(evidence, forecast, token)
                if blended:
                    self._blend.learn(blended, token)
        self._forecasts = []
        contexts = [self._matches.context]
        for node in range(1, len(tree)):
            contexts.append(extended(contexts[tree.parents[node]], tree.tokens[node]))
        rows = rows_of(scores.ids, scores.values)
        # Rejected rows count too, but the accepted ones go in last, where an average weighs them most.
        for node in [*(node for node in reversed(range(len(tree))) if node not in path), *path]:
            self._live_rows.add(contexts[node], rows[node])


def _guesses(lattices: Sequence[BeamSearchResult], depth: int, beam: int | None) -> Guesses | None:
    for lattice in lattices:
        source, own_beam = (MARGINAL, 0) if lattice.chosen is None else (CONDITIONAL, beam)
        if own_beam is not None and depth < len(lattice.ids):
            row = zip(
                *(each[depth, own_beam, :CHILDREN].tolist() for each in (lattice.ids, lattice.log_probs)), strict=True
            )
            return source, {token: math.exp(log_prob) for token, log_prob in row if log_prob > DEAD / 2}
    return None


def _beam_after(lattices: Sequence[BeamSearchResult], depth: int, beam: int | None, token: int) -> int | None:
    if beam is None or not lattices or lattices[0].chosen is None or depth >= len(lattices[0].ids):
        return None
    ids = lattices[0].ids[depth, beam].tolist()
    return lattices[0].beam_after(depth, beam, ids.index(token)) if token in ids else None
