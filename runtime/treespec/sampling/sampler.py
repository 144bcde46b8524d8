"""Choosing the next token, as a pure function of a row's logits, the text before it and keyed noise.

The order is that of transformers: grammar, penalties, temperature, top-k, top-p, min-p. The draw is among the top
logits plus one bucket for all the others, so the full row is needed only when that bucket may win.
"""

import math
import secrets
from collections import Counter
from collections.abc import Sequence

import numpy as np

from treespec.backends.base import TOP_LOGITS, Logits
from treespec.backends.logits import HostLogits, top_ids
from treespec.core.gumbel import Noise, gumbel
from treespec.core.options import Options
from treespec.sampling.grammar import Constraint
from treespec.sampling.logprobs import Logprobs
from treespec.utils.arrays import Bools, Floats, Ints

_TAIL_BUCKET = -1  # its noise key, which is no token's
_TAIL_GROUP = 256  # consecutive ids that share a noise key, from -2 down, until their group has won
_COLDEST = 1e-5  # colder than this is greedy; dividing by it would overflow


class Sampler:
    """Follows one reply. Each chosen token joins the history, so a walk down a tree penalises just its own path."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
        logprobs: Logprobs | None = None,
    ) -> None:
        self._options, self.constraint, self._logprobs = options, constraint, logprobs
        self._greedy = options.temperature < _COLDEST
        self.temperature = 1.0 if self._greedy else options.temperature
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._position = len(prompt)
        self._seen = set(prompt)  # for the repetition penalty
        self._written: Counter[int] = Counter()  # for the other two, which ignore the prompt
        penalties = (options.repetition_penalty - 1, options.presence_penalty, options.frequency_penalty)
        self._penalises = any(penalties)
        self._only_lowers = min(penalties) >= 0

    def noise(self) -> Noise | None:
        """For the tokens that it has yet to choose."""
        is_random = not self._greedy and self._options.top_k != 1
        return Noise(self._seed, self._position, self.temperature) if is_random else None

    def choose(self, scores: Logits, row: int) -> int:
        if constraint := self.constraint:
            token = (
                constraint.forced[0] if constraint.forced else self._choose_allowed(scores, row, constraint.allowed())
            )
            constraint.accept(token)
        else:
            token = self._choose_with_penalties(scores, row) if self._penalises else self._choose(scores, row)
        if self._logprobs:
            self._logprobs.record(scores, row, self.temperature, token)
        self._position += 1
        if self._penalises:
            self._seen.add(token)
            self._written[token] += 1
        return token

    def propose(self, scores: Logits, row: int, barred: int, unless: int) -> tuple[int, float]:
        """A diffusion model's candidate, and its probability after the filters. That is not worked out for `unless`."""
        self._position += 1  # every draw has noise of its own
        if (token := self._choose(scores, row)) == barred:
            logits = scores.full(row).copy()
            logits[barred] = np.finfo(np.float32).min * _COLDEST / 2
            return self.propose(HostLogits.of_row(logits, self.temperature), 0, barred, unless)
        return token, 1.0 if token == unless else min(max(self._probability(scores, row, token), 1e-300), 1.0)

    def _probability(self, scores: Logits, row: int, token: int) -> float:
        ids, logits, options = scores.ids[row], scores.values[row], self._options
        if self._greedy or not (options.top_k or options.top_p < 1 or options.min_p):
            logit = logits[ids == token][0] if token in ids else scores.full(row)[token]
            return math.exp(float(logit) / self.temperature - scores.logsumexp(row))
        if 0 < options.top_k <= len(ids):
            log_probabilities = self._log_softmax(logits[: options.top_k])
        else:
            log_probabilities = logits.astype(np.float64) / self.temperature - scores.logsumexp(row)
            if options.top_k or self._num_kept(log_probabilities) == len(ids):  # the filters end outside the top
                ids = top_ids(logits := scores.full(row), options.top_k or len(logits))
                log_probabilities = self._log_softmax(logits[ids])
        kept = np.exp(log_probabilities[: self._num_kept(log_probabilities)])
        return float(kept[ids[: len(kept)] == token].sum() / kept.sum())

    def _choose_with_penalties(self, scores: Logits, row: int) -> int:
        ids, needed = scores.ids[row], 1 if self._greedy else self._options.top_k
        if self._only_lowers and 0 < needed < len(ids):
            logits = self._penalised(ids.tolist(), scores.values[row])
            best = np.lexsort((ids, -logits))[:needed]
            if logits[best[-1]] > scores.values[row, -1]:  # then no token outside the top logits can be among them
                return self._draw_among(ids[best], logits[best])
        return self._choose(HostLogits.of_row(self._penalised_row(scores, row), self.temperature), 0)

    def _choose_allowed(self, scores: Logits, row: int, allowed: Bools) -> int:
        if self._greedy and not self._penalises and len(ids := scores.ids[row][allowed[scores.ids[row]]]):
            return int(ids[0])
        logits = np.where(allowed, self._penalised_row(scores, row), -np.inf)
        ids = np.flatnonzero(allowed)
        ids = ids[top_ids(logits[ids], TOP_LOGITS)]
        return self._choose(HostLogits(ids[None], logits[ids][None], logits[None], self.temperature), 0)

    def _penalised_row(self, scores: Logits, row: int) -> Floats:
        logits = scores.full(row).copy()
        if self._penalises:
            seen = list(self._seen)
            logits[seen] = self._penalised(seen, logits[seen])
        return logits

    def _penalised(self, tokens: list[int], logits: Floats) -> Floats:
        options = self._options
        factors = np.array([options.repetition_penalty if token in self._seen else 1 for token in tokens], np.float32)
        counts = np.array([self._written.get(token, 0) for token in tokens], np.float32)
        logits = np.where(logits > 0, logits / factors, logits * factors)
        return logits - np.sign(counts) * options.presence_penalty - counts * options.frequency_penalty

    def _choose(self, scores: Logits, row: int) -> int:
        if self._greedy:
            return scores.ids.item(row, 0)
        ids, logits, top_k = scores.ids[row], scores.values[row], self._options.top_k
        if 0 < top_k <= len(ids) or len(ids) < TOP_LOGITS:
            return self._draw_among(ids[: top_k or None], logits[: top_k or None])
        if top_k and self._options.top_p < 1:  # the nucleus is a share of a total that only the full row gives
            return self._draw_from_full_row(scores.full(row), ids)
        log_probabilities = logits.astype(np.float64) / self.temperature - scores.logsumexp(row)
        kept = self._num_kept(log_probabilities)
        if kept < len(ids):
            return int(ids[self._winner(ids[:kept], log_probabilities[:kept])])
        # The filters can only lighten the tail, and the margin covers rounding in the total.
        heaviest_tail = math.log(max(1 - np.exp(log_probabilities).sum(), 0) + 1e-4)
        winner = self._winner_with_tail(ids, log_probabilities, heaviest_tail)
        return int(ids[winner]) if winner < len(ids) else self._draw_from_full_row(scores.full(row), ids)

    def _draw_from_full_row(self, logits: Floats, head: Ints) -> int:
        """`head` holds the top logits' ids, as the backend chose them among ties."""
        weights = np.zeros(-(-len(logits) // _TAIL_GROUP) * _TAIL_GROUP, np.float32)
        np.exp((logits - logits[head[0]]) / np.float32(self.temperature), out=weights[: len(logits)])
        if self._options.top_k or self._options.top_p < 1 or self._options.min_p:
            ids = top_ids(logits, self._options.top_k or len(logits))
            dropped = np.ones(len(weights), np.bool_)
            dropped[ids[: self._num_kept(self._log_softmax(logits[ids]))]] = False
            weights[dropped] = 0
        head_weights, weights[head] = weights[head], 0
        groups = weights.reshape(-1, _TAIL_GROUP)
        group_weights = groups.sum(axis=1)
        with np.errstate(divide="ignore"):
            winner = self._winner_with_tail(head, np.log(head_weights), np.log(group_weights.sum()))
            if winner < len(head):
                return int(head[winner])
            # In two steps, since noise for every token would take milliseconds.
            group = self._winner(_TAIL_BUCKET - 1 - np.arange(len(groups)), np.log(group_weights))
            return group * _TAIL_GROUP + self._winner(
                group * _TAIL_GROUP + np.arange(_TAIL_GROUP), np.log(groups[group])
            )

    def _draw_among(self, ids: Ints, logits: Floats) -> int:
        """Draw from all that top-k left, given best first."""
        if len(ids) == 1:
            return int(ids[0])
        log_probabilities = self._log_softmax(logits)
        kept = self._num_kept(log_probabilities)
        return int(ids[self._winner(ids[:kept], log_probabilities[:kept])])

    def _num_kept(self, log_probabilities: Floats) -> int:
        """How many of these tokens, given best first, pass top-p and min-p."""
        probabilities, kept = np.exp(log_probabilities), len(log_probabilities)
        if self._options.min_p:
            kept = int(np.count_nonzero(probabilities >= self._options.min_p * probabilities[0]))
        if self._options.top_p < 1:
            kept = min(kept, int(probabilities.cumsum().searchsorted(self._options.top_p)) + 1)
        return kept

    def _log_softmax(self, logits: Floats) -> Floats:
        """Of logits that are given best first."""
        scaled = (logits.astype(np.float64) - float(logits[0])) / self.temperature
        return scaled - math.log(np.exp(scaled).sum())

    def _winner_with_tail(self, ids: Ints, log_weights: Floats, tail: float) -> int:
        """An index into `ids`, or their number if the tail's bucket wins."""
        return self._winner(np.concatenate((ids, (_TAIL_BUCKET,))), np.concatenate((log_weights, (tail,))))

    def _winner(self, keys: Ints, log_weights: Floats) -> int:
        return int((log_weights + gumbel(self._seed, self._position, keys)).argmax()) if len(keys) > 1 else 0
