"""Whether a drafting network earns its time.

It has an account, in seconds. Each run pays in what its guesses add to the tree, less what they took. When the account
is overdrawn, the network rests for so long that its loss is a small share of the time, and then gets a new allowance.
"""

import statistics
from collections import deque
from collections.abc import Callable

_ALLOWANCE = 0.6  # in plain rounds
_MOST_CREDIT = 8.0  # the same; so much ends a network's run of luck soon enough, and no run of bad luck rests it
_PROBING_SHARE = 0.01  # of the time
_AUDIT_EVERY = 8  # rounds, while the account is full


class DrafterThrottle:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._wakes_at = -float("inf")
        self._credit_s: float | None = None  # none after a rest
        self._unaudited = 0  # rounds still to go
        self._recent_s: deque[float] = deque(maxlen=5)
        self.step_s = 0.0  # what one of the network's passes takes

    def rests(self) -> bool:
        return self._clock() < self._wakes_at

    def is_in_doubt(self) -> bool:
        """Whether the next `record` needs to know what the network added, which takes a second tree to find out."""
        return self._unaudited == 0

    def record(self, added_s: float | None, neural_s: float, steps: int, catching_up_s: float, plain_s: float) -> None:
        step_s = neural_s / max(steps, 1)
        # One stall of the machine must not rest it, not even in its first run.
        self._recent_s.append(step_s)
        self.step_s, catching_up_s = statistics.median_low(self._recent_s), min(catching_up_s, 4 * plain_s)
        step_s = self.step_s if len(self._recent_s) > 1 else 0.0
        if added_s is None:
            self._unaudited -= 1
            return
        if self._credit_s is None:
            self._credit_s = _ALLOWANCE * plain_s
            self._staked_s = self._credit_s + catching_up_s
        else:
            self._credit_s -= catching_up_s
        self._credit_s += added_s - steps * step_s
        if self._credit_s < 0:
            self._wakes_at = self._clock() + (self._staked_s - self._credit_s) / _PROBING_SHARE
            self._credit_s = None
        elif self._credit_s > _MOST_CREDIT * plain_s:
            self._credit_s, self._unaudited = _MOST_CREDIT * plain_s, _AUDIT_EVERY - 1
