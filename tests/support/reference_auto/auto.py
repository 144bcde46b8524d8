"""The tree itself, grown best first. It is the reference for auto.cpp."""

import heapq
import math
from collections.abc import Sequence

from reference_auto import features
from reference_auto.blend import CONDITIONAL, MARGINAL, Blend, Blended, NeuralPrediction
from reference_auto.calibration import OTHER, Evidence, Prediction, likeliest_first
from reference_auto.contexts import extended
from reference_auto.matches import Matches
from reference_auto.recycled import RecycledLogits, rows_of
from reference_auto.warm_table import WarmLookup, calibration_of
from treespec.backends.base import Logits
from treespec.core.beam_search import CHILDREN, DEAD, BeamSearchResult
from treespec.core.gumbel import Noise
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Draft, Limits, Verification
from treespec.drafters.ngram.auto import MAX_RECYCLED_NGRAMS
from treespec.drafters.ngram.warm_table import WarmTable

_LIVE_MEMORY = 3
_ORDERS_CONSULTED = 2  # of each table; shorter keys add cost and nothing else

Predictions = list[tuple[Evidence, Prediction, Blended | None]]  # one for each node of a draft


class ReferenceAutoDrafter:
    """It is its own tables, so it may begin several texts, one after another."""

    def __init__(self, warm_table: WarmTable, max_ngrams: int = MAX_RECYCLED_NGRAMS) -> None:
        self._warm_rows = WarmLookup(warm_table)
        self._live_rows = RecycledLogits(features.RECYCLED, _LIVE_MEMORY, max_ngrams)
        self.calibration, self._blend = calibration_of(warm_table), Blend()

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._matches = Matches()
        self._prompt_contexts = []
        for token in prompt:
            self._matches.append(token, written=False)
            self._prompt_contexts.append(self._matches.context)
        return cached

    def observe_prompt(self, start: int, logits: Logits) -> None:
        for position, row in enumerate(rows_of(logits.ids, logits.values), start):
            self._live_rows.add(self._prompt_contexts[position], row)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._matches.append(token, written=True)
        self._newest = tokens[-1]

    def propose(self, limits: Limits, results: Sequence[BeamSearchResult] = ()) -> Draft:
        """`results` are a neural drafter's predictions. Each node heeds the first that has a beam for it."""
        tree, contexts, beams = Tree.root(self._newest), [self._matches.context], list[int | None]([0])
        predictions: Predictions = []
        waiting: list[list[tuple[int, float]]] = []  # each node's children that are not yet offered, best last
        frontier: list[tuple[float, int, int]] = []  # minus the path's probability, the parent, the token

        def offer_child_of(node: int) -> None:
            if waiting[node]:
                token, probability = waiting[node].pop()
                heapq.heappush(frontier, (-probability * tree.probabilities[node], node, token))

        while True:
            node, depth = len(tree) - 1, tree.depths[-1]
            children = self._children(
                predictions, contexts[node], depth, _neural_prediction(results, depth, beams[node]), limits.noise
            )
            waiting.append(children if depth < limits.depth else [])
            offer_child_of(node)
            if node == limits.nodes or not frontier or -frontier[0][0] < limits.min_probability:
                return Draft(tree, predictions)
            negated_probability, parent, token = heapq.heappop(frontier)
            sources = {
                features.source_of(feature) for suggested, feature in predictions[parent][0] if suggested == token
            }
            neural = _neural_prediction(results, tree.depths[parent], beams[parent])
            sources.add(Source.NEURAL if neural and token in neural[1] else 0)
            tree.add(parent, token, -negated_probability, sum(sources))
            contexts.append(extended(contexts[parent], token))
            beams.append(_beam_after(results, tree.depths[parent], beams[parent], token))
            if limits.branches:
                offer_child_of(parent)

    def _children(
        self, predictions: Predictions, context: int, depth: int, neural: NeuralPrediction | None, noise: Noise | None
    ) -> list[tuple[int, float]]:
        evidence = self._evidence(context)
        prediction = self.calibration.predict(evidence)
        blended = self._blend.predict(prediction, neural, depth, noise) if neural or noise else None
        predictions.append((evidence, prediction, blended))
        return likeliest_first(blended.prediction if blended else prediction)[::-1]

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
        return [*evidence, (OTHER, features.OTHER_BIAS)]

    def observe(self, draft: Draft, verification: Verification) -> None:
        tree, logits, path, tokens = verification
        for node, token in zip(path, tokens, strict=True):
            if draft.state and node < len(draft.tree):
                evidence, prediction, blended = draft.state[node]
                self.calibration.learn(evidence, prediction, token)
                if blended:
                    self._blend.learn(blended, token)
        contexts = [self._matches.context]
        for node in range(1, len(tree)):
            contexts.append(extended(contexts[tree.parents[node]], tree.tokens[node]))
        rows = rows_of(logits.ids, logits.values)
        # Rejected rows count too, but the accepted ones go in last, where an average weighs them most.
        for node in [*(node for node in reversed(range(len(tree))) if node not in path), *path]:
            self._live_rows.add(contexts[node], rows[node])


def _neural_prediction(results: Sequence[BeamSearchResult], depth: int, beam: int | None) -> NeuralPrediction | None:
    for result in results:
        source, own_beam = (MARGINAL, 0) if result.chosen is None else (CONDITIONAL, beam)
        if own_beam is not None and depth < len(result.ids):
            row = zip(
                *(each[depth, own_beam, :CHILDREN].tolist() for each in (result.ids, result.log_probs)), strict=True
            )
            return source, {token: math.exp(log_prob) for token, log_prob in row if log_prob > DEAD / 2}
    return None


def _beam_after(results: Sequence[BeamSearchResult], depth: int, beam: int | None, token: int) -> int | None:
    if beam is None or not results or results[0].chosen is None or depth >= len(results[0].ids):
        return None
    ids = results[0].ids[depth, beam].tolist()
    return results[0].beam_after(depth, beam, ids.index(token)) if token in ids else None
