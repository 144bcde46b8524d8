"""Checkpoints: copies of a recurrent state or of a ring's window, from which a cache can go on after a prefix."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

MAX_CHECKPOINTS = 8  # of one cache, however much memory there is


class Priority(IntEnum):
    """Checkpoints are dropped in this order."""

    SPARE = 0
    SHARED = 1  # other conversations are likely to start from it
    NEEDED = 2  # this conversation's next request is likely to start from it. It goes only with its cache


class Checkpoints:
    """The checkpoints of one cache. The arrays are read-only, so caches with a common prefix share them."""

    def __init__(self) -> None:
        self.states: dict[int, NDArray[Any]] = {}  # by the length of the prefix
        # The lengths to which the cache is likely to be cut. Each lends its priority to the checkpoint that serves it.
        self.pins: dict[int, Priority] = {}

    def at_or_before(self, length: int) -> int:
        """Return the length of the last checkpoint within `length` tokens, or 0."""
        return max((each for each in self.states if each <= length), default=0)

    def priority_of(self, length: int) -> Priority:
        served = (priority for pin, priority in self.pins.items() if self.at_or_before(pin) == length)
        return max(served, default=Priority.SPARE)

    def lengths(self, least: Priority) -> list[int]:
        """Return the lengths of the checkpoints that have at least this priority, in rising order."""
        return [length for length in sorted(self.states) if self.priority_of(length) >= least]

    def add(self, length: int, state: NDArray[Any]) -> None:
        state.flags.writeable = False
        self.states = self.states | {length: state}  # a new dict, since any thread may be counting their memory
        if len(self.states) > MAX_CHECKPOINTS:
            self.drop_one(Priority.SHARED)

    def copy_prefix(self, source: "Checkpoints", length: int) -> None:
        """Replace the contents with those of `source`, which may be this object, within `length` tokens."""
        self.states = {each: state for each, state in source.states.items() if each <= length}
        self.pins = {pin: priority for pin, priority in source.pins.items() if pin <= length}

    def drop_one(self, most: Priority) -> bool:
        """Drop the least useful checkpoint of at most this priority, and tell whether there was one."""
        lengths = sorted(self.states)
        ranked = [(self.priority_of(length), _loss_without(lengths, at), length) for at, length in enumerate(lengths)]
        if not ranked or min(ranked)[0] > most:
            return False
        dropped = min(ranked)[2]
        self.states = {length: state for length, state in self.states.items() if length != dropped}
        return True


def _loss_without(lengths: Sequence[int], index: int) -> float:
    """Return the gap that dropping a checkpoint leaves, against the gap's age. So gaps come to grow with their age."""
    before, after = lengths[index - 1] if index else 0, lengths[min(index + 1, len(lengths) - 1)]
    return (after - before) / (lengths[-1] - before)
