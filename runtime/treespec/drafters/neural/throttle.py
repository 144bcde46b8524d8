"""Pausing a neural drafter while it costs more time than it saves.

The throttle keeps a balance, in seconds. Each draft adds the time that the neural drafter's tokens are expected to
save, and subtracts the time that they took. When the balance is negative, the drafter is paused for 100 times the time
lost, and then gets a small new allowance.
"""

import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_ALLOWANCE = 0.6  # the starting balance, in plain decode steps
# The cap on the balance, in plain decode steps. It lets a good drafter survive a few misses, and pauses a bad one soon.
_MAX_BALANCE = 8.0
_MAX_LOSS = 0.01  # the share of all time that a drafter which never pays may waste
_MEASURE_EVERY = 8  # while the balance is at its cap, the saving is measured only once in this many drafts


class DraftTiming(NamedTuple):
    """What one run of the neural drafter cost and saved, in seconds."""

    saved_s: float | None  # compared with the n-gram drafter alone. None if that was not measured
    forward_s: float
    passes: int
    catch_up_s: float  # spent on text that was written during a pause
    plain_s: float  # the cost of a plain decode step, for scale


class DrafterThrottle:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._paused_until = -float("inf")
        self._balance_s: float | None = None  # None before the first draft, and after a pause
        self._invested_s = 0.0  # the allowance and the catching up since the last pause
        self._unmeasured = 0  # drafts to go until the saving is measured again
        self._recent_s: deque[float] = deque(maxlen=5)
        self.pass_s = 0.0  # the typical time of one of the drafter's forward passes

    @property
    def is_paused(self) -> bool:
        return self._clock() < self._paused_until

    @property
    def needs_saving(self) -> bool:
        """Whether the next timing must include `saved_s`, which takes a second tree to measure."""
        return self._unmeasured <= 0

    def record(self, timing: DraftTiming) -> None:
        # One stall of the machine must not pause the drafter. So a pass counts at its recent median, the very first
        # one counts as free, and the cost of catching up is capped.
        self._recent_s.append(timing.forward_s / max(timing.passes, 1))
        self.pass_s, catch_up_s = statistics.median_low(self._recent_s), min(timing.catch_up_s, 4 * timing.plain_s)
        forward_s = timing.passes * self.pass_s if len(self._recent_s) > 1 else 0.0
        if timing.saved_s is None:
            self._unmeasured -= 1
            return
        if self._balance_s is None:
            self._balance_s = _ALLOWANCE * timing.plain_s
            self._invested_s = self._balance_s + catch_up_s
        else:
            self._balance_s -= catch_up_s
        self._balance_s += timing.saved_s - forward_s
        if self._balance_s < 0:
            self._paused_until = self._clock() + (self._invested_s - self._balance_s) / _MAX_LOSS
            self._balance_s = None
        elif self._balance_s > _MAX_BALANCE * timing.plain_s:
            self._balance_s, self._unmeasured = _MAX_BALANCE * timing.plain_s, _MEASURE_EVERY - 1
