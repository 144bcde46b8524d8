"""Estimating what plain decoding would have taken for the tokens of a reply."""

from treespec.utils.arrays import Floats


class PlainBaseline:
    """Adds up the rounds of one reply."""

    def __init__(self) -> None:
        self._tokens = 0
        self._plain_s = self._trees_s = 0.0  # the estimates of a pass for each token, and of the passes that were run
        self._forward_s = self._sampling_s = 0.0  # as timed

    def record(self, estimates_s: Floats, size: int, tokens: int, forward_s: float, sampling_s: float) -> None:
        """Count a round that verified `size` nodes. `estimates_s` are its costs for 1, 2, ... nodes."""
        tree_s = estimates_s.item(size - 1)
        self._tokens += tokens
        self._plain_s += tokens * min(estimates_s.item(0), tree_s)
        self._trees_s += tree_s
        self._forward_s += forward_s
        self._sampling_s += sampling_s

    @property
    def token_s(self) -> float:
        """The mean seconds for a token. Estimates leave stalls out, so they are scaled by the passes' real time."""
        return (self._plain_s * self._forward_s / self._trees_s + self._sampling_s) / self._tokens
