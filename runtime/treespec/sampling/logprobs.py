"""The model's own probabilities for a chosen token and its rivals, before temperature, penalties and grammar."""

from collections.abc import Callable

from treespec.backends.base import Logits
from treespec.backends.logits import HostLogits
from treespec.core.outputs import Logprob


class Logprobs:
    def __init__(self, rivals: int, bytes_of: Callable[[int], bytes]) -> None:
        self.entries: list[Logprob] = []  # one for each token so far
        self._rivals, self._bytes_of = rivals, bytes_of

    def record(self, scores: Logits, row: int, temperature: float, token: int) -> None:
        """`temperature` is the pass's."""
        logits = dict(zip(scores.ids[row].tolist(), scores.values[row].tolist(), strict=True))
        if temperature == 1:
            total = scores.logsumexp(row)
        else:
            total = HostLogits(scores.ids[row][None], scores.values[row][None], scores.full(row)[None], 1).logsumexp(0)
        top = tuple(Logprob(each, self._bytes_of(each), logits[each] - total) for each in list(logits)[: self._rivals])
        own = logits[token] if token in logits else float(scores.full(row)[token])
        self.entries.append(Logprob(token, self._bytes_of(token), own - total, top))
