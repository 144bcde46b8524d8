"""How much of a draft to verify. Bastion's rule: the prefix with the most expected tokens per second."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Limits
from treespec.profiling.cost_model import LatencyEstimator
from treespec.profiling.profile import Profile
from treespec.utils.arrays import Floats

_SMOOTHING = 0.1
_TRUST_MEMORY = 0.95
_TRUST_MARGIN = 1.25  # chance alone takes a calibrated drafter this far below its claims
_RECYCLED = 0.003  # the tokens that a verified row is worth to later drafts
_RECYCLED_BY_SIZE = _RECYCLED * np.arange(MAX_BUDGET + 1)  # the root is verified in any case
_LOWEST_FLOOR = 0.005
_PROBING_SHARE = 0.02  # of the time, the most that a drafter may waste while it does not pay
_LONGEST_REST = 64
_PLAIN_EVERY = 128  # rounds that belie the profile; only a plain pass tells whether it is wrong for all sizes alike
_EXTRA_ROWS = np.arange(1.0, MAX_BUDGET + 1)


class Outcome(NamedTuple):
    """How a round went."""

    draft: Tree
    size: int  # the prefix of the draft that was verified
    path: Sequence[int]
    tokens: Sequence[int]
    draft_s: float
    pass_s: float
    other_s: float


class Budget(Protocol):
    def limits(self, context: int, limits: Limits) -> Limits | None:
        """What to ask of the drafter this round, or None to let it rest."""

    def size(self, draft: Tree) -> int:
        """How many of the draft's nodes to verify, the root included."""

    def record(self, outcome: Outcome) -> None: ...


class WholeDraft:
    """Verifies all that the drafter proposes."""

    def limits(self, context: int, limits: Limits) -> Limits:
        return limits

    def size(self, draft: Tree) -> int:
        return len(draft)

    def record(self, outcome: Outcome) -> None:
        pass


@dataclass(frozen=True)
class JumpForwardBudget:
    """Any budget under a grammar. The `forced` tokens are certain, so it neither cuts them nor rests through them."""

    budget: Budget
    forced: Sized

    def limits(self, context: int, limits: Limits) -> Limits | None:
        return self.budget.limits(context, limits) or (limits._replace(nodes=0) if self.forced else None)

    def size(self, draft: Tree) -> int:
        return max(self.budget.size(draft), 1 + draft.sources.count(Source.GRAMMAR))

    def record(self, outcome: Outcome) -> None:
        self.budget.record(outcome)


class BastionBudget:
    """Takes the drafter at its word. Its corrections to the profile carry over from one request to the next."""

    def __init__(self, profile: Profile) -> None:
        self._costs = LatencyEstimator(profile)
        self._host_s = 0.0  # what a round costs besides its pass and a draft's `neural_s`

    def limits(self, context: int, limits: Limits) -> Limits | None:
        self._seconds = self._costs.seconds(context)
        return limits

    def size(self, draft: Tree) -> int:
        # Every size is tried, since a measured curve has steps at which a greedy rule would stop too early.
        tokens = self._expected_tokens(draft)
        return int((tokens / (self._seconds[: len(tokens)] + (self._host_s + draft.neural_s))).argmax()) + 1

    def _expected_tokens(self, draft: Tree) -> Floats:
        """For each prefix."""
        return np.fromiter(accumulate(draft.probabilities), np.float64)

    def record(self, outcome: Outcome) -> None:
        self._costs.record(outcome.size, outcome.pass_s)
        self._record_host_time(outcome)

    def _record_host_time(self, outcome: Outcome) -> None:
        self._host_s += _SMOOTHING * (outcome.draft_s - outcome.draft.neural_s + outcome.other_s - self._host_s)


class CalibratedBudget(BastionBudget):
    """For `auto`. It also checks the drafter's claims, bounds its effort, and rests it while it does not pay."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._since_plain = _PLAIN_EVERY - 16
        self._node_s = 0.0  # what drafting one node costs
        self._tokens = 1.0  # that a drafted round gives
        self._cost = 1.0  # of that round, in plain passes
        self._saved_s = 0.0  # what it saves over plain decoding
        self._rest = 0  # rounds until the drafter runs again
        self._drafting = True
        self._claimed = self._delivered = 4.0  # steps down a draft: those that it promised, and those that came true

    @property
    def plain_s(self) -> float:
        return self._seconds.item(0)

    @property
    def token_s(self) -> float:
        return self.plain_s * min(self._cost / self._tokens, 1)

    def best_prefix(self, draft: Tree) -> tuple[int, float]:
        worth_s = self._expected_tokens(draft) * self.token_s - self._seconds[: len(draft)]
        best = int(worth_s.argmax())
        return best + 1, worth_s.item(best)

    def limits(self, context: int, limits: Limits) -> Limits | None:
        super().limits(context, limits)
        self._drafting = self._rest == 0
        if not self._drafting:
            self._rest -= 1
            return None
        # A node pays only if its probability is above the share of a plain round that the cheapest extra row costs,
        # plus the tokens that are lost in drafting it. On a GPU, where rows are nearly free, the second decides.
        plain_s = self.plain_s
        per_row_s = (self._seconds[1:] - plain_s) / _EXTRA_ROWS
        cheapest_row_s = per_row_s.item(per_row_s.argmin())
        floor = (cheapest_row_s + self._node_s * self._tokens) / (plain_s + self._host_s) - _RECYCLED
        return Limits(limits.nodes, limits.depth, max(floor, _LOWEST_FLOOR), limits.branches, limits.noise, self)

    def size(self, draft: Tree) -> int:
        return 1 if len(draft) == 1 or self._since_plain >= _PLAIN_EVERY else super().size(draft)

    def _expected_tokens(self, draft: Tree) -> Floats:
        chances = draft.probabilities
        if (trust := self._trust()) < 1:
            chances = [chance * trust**depth for chance, depth in zip(chances, draft.depths, strict=True)]
        return np.fromiter(accumulate(chances), np.float64) + _RECYCLED_BY_SIZE[: len(chances)]

    def record(self, outcome: Outcome) -> None:
        self._costs.record(outcome.size, outcome.pass_s)
        if outcome.size == 1:
            self._since_plain = 0
        elif not self._costs.is_as_profiled(outcome.size):
            self._since_plain += 1
        if not self._drafting:
            return
        self._record_host_time(outcome)
        self._check_claims(outcome)
        plain_s, pass_s = self.plain_s, self._seconds.item(outcome.size - 1)
        draft_s = outcome.draft_s - outcome.draft.neural_s  # a network keeps its own account
        saved_s = len(outcome.tokens) * plain_s - pass_s - draft_s
        self._saved_s += _SMOOTHING * (saved_s - self._saved_s)
        self._node_s += _SMOOTHING * (draft_s / len(outcome.draft) - self._node_s)
        self._tokens += _SMOOTHING * (len(outcome.tokens) - self._tokens)
        self._cost += _SMOOTHING * ((pass_s + outcome.draft_s) / plain_s - self._cost)
        recovering = self._trust() < 1 and self._foresaw(outcome)
        if self._saved_s < 0 and saved_s < 0 and not recovering:
            self._rest = min(int(draft_s / (_PROBING_SHARE * plain_s)), _LONGEST_REST)

    def _trust(self) -> float:
        """Under 1, the factor by which the drafter overstates each step."""
        return _TRUST_MARGIN * (self._delivered + 0.5) / (self._claimed + 0.5)

    def _check_claims(self, outcome: Outcome) -> None:
        """Nodes that were cut off count too, so a drafter earns trust back while decoding is plain."""
        draft, visited, claimed = outcome.draft, set(outcome.path), 0.0
        for parent, probability in zip(draft.parents, draft.probabilities, strict=True):
            if parent in visited and probability:
                claimed += probability / draft.probabilities[parent]
        delivered = len(outcome.path) - 1 + self._foresaw(outcome)
        self._claimed = _TRUST_MEMORY * self._claimed + claimed
        self._delivered = _TRUST_MEMORY * self._delivered + delivered

    @staticmethod
    def _foresaw(outcome: Outcome) -> bool:
        """Whether the round's last token was among the nodes that were cut off."""
        return outcome.draft.child(outcome.path[-1], outcome.tokens[-1]) is not None
