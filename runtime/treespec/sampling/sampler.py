"""Choosing the next token, as a pure function of a row's logits, the text before it and keyed noise.

The order is that of transformers: grammar, biases, penalties, temperature, top-k, top-p, min-p. The draw uses the
Gumbel-max trick over the top logits, plus one bucket that stands for all other tokens, the tail. So the logits of the
whole vocabulary are needed only when that bucket may win.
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
from treespec.sampling.constraint import Constraint
from treespec.sampling.logit_bias import LogitBias
from treespec.sampling.logprobs import Logprobs
from treespec.sampling.suppression import suppress
from treespec.utils.arrays import Bools, Floats, Ints

_TAIL_BUCKET = -1  # the id under which the tail gets its noise. No token has it
# Within the tail, a group of this many consecutive ids is drawn first, and then a token of that group. Group g
# gets its noise under the id -2 - g, which no token has.
_TAIL_GROUP = 256
_MIN_TEMPERATURE = 1e-5  # a lower one means greedy decoding, since dividing by it would overflow


class Sampler:
    """Chooses the tokens of one reply. Only chosen tokens join its history, so rejected drafts cause no penalties."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
        logprobs: Logprobs | None = None,
        bias: LogitBias | None = None,
        suppressed_ids: list[int] | None = None,
    ) -> None:
        self._options, self.constraint, self._logprobs, self._bias = options, constraint, logprobs, bias
        self._suppressed_ids = suppressed_ids
        self._greedy = options.temperature < _MIN_TEMPERATURE
        self.temperature = 1.0 if self._greedy else options.temperature
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._position = len(prompt)
        self._seen = set(prompt)  # for the repetition penalty
        self._written: Counter[int] = Counter()  # for the presence and frequency penalties, which ignore the prompt
        penalties = (options.repetition_penalty - 1, options.presence_penalty, options.frequency_penalty)
        self._penalizes = any(penalties)
        self._only_lowers = min(penalties) >= 0  # whether no penalty can raise a logit

    def noise(self) -> Noise | None:
        """Return the noise that the coming tokens will be drawn with, or None if they do not depend on any."""
        is_random = not self._greedy and self._options.top_k != 1
        return Noise(self._seed, self._position, self.temperature) if is_random else None

    def choose(self, output: Logits, row: int) -> int:
        """Choose the reply's next token from a row of logits, and add it to the history."""
        biased, at = output, row
        if self._suppressed_ids:
            takes_best = self._greedy and not (self.constraint or self._penalizes)
            biased, at = suppress(output, row, self._suppressed_ids, self.temperature, 1 if takes_best else None)
        if self._bias and (logits := self._bias.apply(biased, at)) is not None:
            biased, at = HostLogits.of_row(logits, self.temperature), 0
        if constraint := self.constraint:
            token = (
                constraint.forced[0] if constraint.forced else self._choose_allowed(biased, at, constraint.allowed())
            )
            constraint.accept(token)
        else:
            token = self._choose_with_penalties(biased, at) if self._penalizes else self._choose(biased, at)
        if self._bias:
            self._bias.accept(token)
        if self._logprobs:
            self._logprobs.record(output, row, self.temperature, token)
        self._position += 1
        if self._penalizes:
            self._seen.add(token)
            self._written[token] += 1
        return token

    def draw_candidate(self, output: Logits, row: int, barred: int, current: int) -> tuple[int, float]:
        """Draw a diffusion model's candidate for one position. Return it with its probability after the filters.

        The token `barred` is never drawn. If the draw is `current`, the position's present token, nothing will change,
        so 1 is returned without computing the probability.
        """
        self._position += 1  # every draw has noise of its own
        if (token := self._choose(output, row)) == barred:
            logits = output.full(row).copy()
            logits[barred] = np.finfo(np.float32).min * _MIN_TEMPERATURE / 2
            return self.draw_candidate(HostLogits.of_row(logits, self.temperature), 0, barred, current)
        return token, 1.0 if token == current else min(max(self._probability(output, row, token), 1e-300), 1.0)

    def _probability(self, output: Logits, row: int, token: int) -> float:
        """Return a token's probability after the temperature and the filters."""
        ids, logits, options = output.ids[row], output.values[row], self._options
        if self._greedy or not (options.top_k or options.top_p < 1 or options.min_p):
            logit = logits[ids == token][0] if token in ids else output.full(row)[token]
            return math.exp(float(logit) / self.temperature - output.logsumexp(row))
        if 0 < options.top_k <= len(ids):
            log_probabilities = self._log_softmax(logits[: options.top_k])
        else:
            log_probabilities = logits.astype(np.float64) / self.temperature - output.logsumexp(row)
            if options.top_k or self._num_kept(log_probabilities) == len(ids):  # tokens past the top may be kept
                ids = top_ids(logits := output.full(row), options.top_k or len(logits))
                log_probabilities = self._log_softmax(logits[ids])
        kept = np.exp(log_probabilities[: self._num_kept(log_probabilities)])
        return float(kept[ids[: len(kept)] == token].sum() / kept.sum())

    def _choose_with_penalties(self, output: Logits, row: int) -> int:
        """Choose among the penalized top logits if that must give the right result, and else from the full row."""
        ids, needed = output.ids[row], 1 if self._greedy else self._options.top_k
        if self._only_lowers and 0 < needed < len(ids):
            logits = self._penalize(ids.tolist(), output.values[row])
            best = np.lexsort((ids, -logits))[:needed]
            if logits[best[-1]] > output.values[row, -1]:  # then no token outside the top logits can be among them
                return self._draw_among(ids[best], logits[best])
        return self._choose(HostLogits.of_row(self._penalize_row(output, row), self.temperature), 0)

    def _choose_allowed(self, output: Logits, row: int, allowed: Bools) -> int:
        """Choose among the tokens that a grammar allows."""
        best, needed = np.flatnonzero(allowed[output.ids[row]]), 1 if self._greedy else self._options.top_k
        if not self._penalizes and 0 < needed <= len(best):  # then the top logits hold all that may be drawn
            return self._draw_among(output.ids[row][best[:needed]], output.values[row][best[:needed]])
        logits = np.where(allowed, self._penalize_row(output, row), -np.inf)
        ids = np.flatnonzero(allowed)
        ids = ids[top_ids(logits[ids], TOP_LOGITS)]
        return self._choose(HostLogits(ids[None], logits[ids][None], logits[None], self.temperature), 0)

    def _penalize_row(self, output: Logits, row: int) -> Floats:
        logits = output.full(row).copy()
        if self._penalizes:
            seen = list(self._seen)
            logits[seen] = self._penalize(seen, logits[seen])
        return logits

    def _penalize(self, tokens: list[int], logits: Floats) -> Floats:
        options = self._options
        factors = np.array([options.repetition_penalty if token in self._seen else 1 for token in tokens], np.float32)
        counts = np.array([self._written.get(token, 0) for token in tokens], np.float32)
        logits = np.where(logits > 0, logits / factors, logits * factors)
        return logits - np.sign(counts) * options.presence_penalty - counts * options.frequency_penalty

    def _choose(self, output: Logits, row: int) -> int:
        """Apply the temperature and the filters, and draw. The logits already include any grammar and penalties."""
        if self._greedy:
            return output.ids.item(row, 0)
        ids, logits, top_k = output.ids[row], output.values[row], self._options.top_k
        if 0 < top_k <= len(ids) or len(ids) < TOP_LOGITS:
            return self._draw_among(ids[: top_k or None], logits[: top_k or None])
        if top_k and self._options.top_p < 1:  # top-p is then a share of the top k's total, which needs the full row
            return self._draw_from_full_row(output.full(row), ids)
        log_probabilities = logits.astype(np.float64) / self.temperature - output.logsumexp(row)
        kept = self._num_kept(log_probabilities)
        if kept < len(ids):
            return int(ids[self._gumbel_max(ids[:kept], log_probabilities[:kept])])
        # This is an upper bound, since filters only remove weight from the tail. The margin covers rounding. If a top
        # token beats even that bound, it is the exact draw.
        heaviest_tail = math.log(max(1 - np.exp(log_probabilities).sum(), 0) + 1e-4)
        winner = self._gumbel_max_with_tail(ids, log_probabilities, heaviest_tail)
        return int(ids[winner]) if winner < len(ids) else self._draw_from_full_row(output.full(row), ids)

    def _draw_from_full_row(self, logits: Floats, head: Ints) -> int:
        """Draw from the whole vocabulary. `head` holds the backend's top ids, and all other tokens are the tail."""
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
            winner = self._gumbel_max_with_tail(head, np.log(head_weights), np.log(group_weights.sum()))
            if winner < len(head):
                return int(head[winner])
            # Draw a group and then a token within it, since noise for every token would take milliseconds.
            group = self._gumbel_max(_TAIL_BUCKET - 1 - np.arange(len(groups)), np.log(group_weights))
            return group * _TAIL_GROUP + self._gumbel_max(
                group * _TAIL_GROUP + np.arange(_TAIL_GROUP), np.log(groups[group])
            )

    def _draw_among(self, ids: Ints, logits: Floats) -> int:
        """Draw from the tokens that top-k has left, which are given best first."""
        if len(ids) == 1:
            return int(ids[0])
        log_probabilities = self._log_softmax(logits)
        kept = self._num_kept(log_probabilities)
        return int(ids[self._gumbel_max(ids[:kept], log_probabilities[:kept])])

    def _num_kept(self, log_probabilities: Floats) -> int:
        """Return how many of these tokens, given best first, pass top-p and min-p."""
        probabilities, kept = np.exp(log_probabilities), len(log_probabilities)
        if self._options.min_p:
            kept = int(np.count_nonzero(probabilities >= self._options.min_p * probabilities[0]))
        if self._options.top_p < 1:
            kept = min(kept, int(probabilities.cumsum().searchsorted(self._options.top_p)) + 1)
        return kept

    def _log_softmax(self, logits: Floats) -> Floats:
        """Return the log-probabilities, at the temperature, of logits that are given best first."""
        scaled = (logits.astype(np.float64) - float(logits[0])) / self.temperature
        return scaled - math.log(np.exp(scaled).sum())

    def _gumbel_max_with_tail(self, ids: Ints, log_weights: Floats, tail: float) -> int:
        """Draw an index into `ids`. The result is `len(ids)` if the tail wins, whose log-weight is `tail`."""
        return self._gumbel_max(np.concatenate((ids, (_TAIL_BUCKET,))), np.concatenate((log_weights, (tail,))))

    def _gumbel_max(self, keys: Ints, log_weights: Floats) -> int:
        """Draw an index in proportion to the weights. Each entry's noise depends on its key and on the position."""
        return int((log_weights + gumbel(self._seed, self._position, keys)).argmax()) if len(keys) > 1 else 0
