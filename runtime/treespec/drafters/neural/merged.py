"""`--tree auto` with a network: when it runs, how far it searches, and its guesses' way into the one tree."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from treespec.backends.base import Logits
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.gumbel import Noise
from treespec.core.tree import Tree
from treespec.drafters.base import CostModel, Limits
from treespec.drafters.neural.block_draft_model import NeuralDrafter
from treespec.drafters.neural.throttle import DrafterThrottle
from treespec.drafters.ngram.auto import AutoDrafter
from treespec.drafters.ngram.native import NativeAutoDrafter
from treespec.utils.arrays import Floats, Ints

_BEAMS = 16
_LEAST_GAIN = 0.05  # tokens for which a small model takes one more pass, where time has no price
_READ_EVERY = 4  # prompts, while a small model rests; without the prompt, a trial would undervalue it
_COPY_DEPTH, _COPY_PROBABILITY = 3, 0.5  # the text is easy while a chain this deep is this likely without the network
_SHARPNESS = 1.6  # the model takes its best token more often than a network's probability for that token says


class MergedDrafter:
    reads_prompt = True

    def __init__(
        self,
        auto: AutoDrafter | NativeAutoDrafter,
        network: NeuralDrafter,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._auto, self._network, self._clock = auto, network, clock
        # A network that adds nothing to a copied passage may be needed the moment that the passage ends.
        self._paces = {is_easy: DrafterThrottle(clock) for is_easy in (False, True)}
        self._reached = deque([network.depth], maxlen=6)  # the depths that were lately worth verifying
        self._sizes = deque([_BEAMS // 2], maxlen=6)  # and the sizes
        self._unread = 0  # prompts in a row

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._text = list(prompt)
        self._network.begin(prompt)
        self._unread = (self._unread + 1) % _READ_EVERY if self._paces[False].rests() else 0
        self._is_behind = self._unread > 0
        return self._auto.begin(prompt, cached)

    def observe_prompt(self, start: int, scores: Logits) -> None:
        self._auto.observe_prompt(start, scores)
        if not self._is_behind:
            self._network.read(self._text, start + len(scores.ids))

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += tokens
        self._auto.extend(tokens)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        self._auto.observe(tree, scores, path, tokens)

    def propose(self, limits: Limits) -> Tree:
        if not (limits.nodes and limits.depth):
            return self._auto.propose(limits)
        if limits.prices is None:
            search = self._search(limits, limits.nodes, self._network.depth, _LEAST_GAIN)
            return self._auto.propose(limits, self._network.guess(self._text, search))
        chain = self._auto.propose(Limits(_COPY_DEPTH, _COPY_DEPTH, _COPY_PROBABILITY, False, limits.noise))
        pace = self._paces[len(chain) > _COPY_DEPTH]
        if pace.rests():
            self._is_behind = True
            return self._auto.propose(limits)
        return self._propose_at_a_price(limits, limits.prices, pace)

    def _propose_at_a_price(self, limits: Limits, prices: CostModel, pace: DrafterThrottle) -> Tree:
        started = self._clock()
        if self._is_behind:
            self._network.skip(self._text)
            self._is_behind = False
        caught_up = self._clock()
        nodes, depth = min(max(self._sizes), limits.nodes), min(max(self._reached) + 1, self._network.depth)
        lattices = self._network.guess(self._text, self._search(limits, nodes, depth, pace.step_s / prices.token_s))
        guessed = self._clock()
        rival = self._auto.propose(limits) if pace.is_in_doubt() else None
        compared = self._clock()
        draft = self._auto.propose(limits, lattices)
        size, worth_s = prices.best_prefix(draft)
        self._reached.append(max(draft.depths[:size]))
        self._sizes.append(size)
        added_s = worth_s - prices.best_prefix(rival)[1] if rival else None
        pace.record(added_s, guessed - caught_up, self._network.passes, caught_up - started, prices.plain_s)
        draft.neural_s = compared - started
        return draft

    def _search(self, limits: Limits, nodes: int, depth: int, step_cost: float) -> BeamSearchConfig:
        """`nodes` is about how many will be verified."""
        beams = min(_BEAMS, limits.nodes) if self._network.is_conditional else 0
        steer, guide = partial(_log_chances, limits.noise), partial(self._auto.propose, limits._replace(nodes=nodes))
        return BeamSearchConfig(beams, depth, floor=limits.floor, steer=steer, guide=guide, step_cost=step_cost)


def _log_chances(noise: Noise | None, depth: int, ids: Ints, log_probs: Floats) -> Floats:
    """Roughly, that the model writes each child."""
    scores = _SHARPNESS * (log_probs + noise.at(depth, ids) if noise else log_probs)
    scores -= scores.max(axis=1, keepdims=True)
    chances: Floats = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return chances
