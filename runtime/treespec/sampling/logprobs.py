"""The model's own probabilities for a chosen token and its rivals, before temperature, penalties and grammar."""

from collections.abc import Callable

from treespec.backends.base import Scores
from treespec.backends.logits import DenseScores
from treespec.core.outputs import Logprob


class Logprobs:
    def __init__(self, rivals: int, bytes_of: Callable[[int], bytes]) -> None:
        self.entries: list[Logprob] = []  # one for each token so far
        self._rivals, self._bytes_of = rivals, bytes_of

    def record(self, scores: Scores, row: int, temperature: float, token: int) -> None:
        """`temperature` is the pass's."""
        logits = dict(zip(scores.ids[row].tolist(), scores.logits[row].tolist(), strict=True))
        if temperature == 1:
            total = scores.log_total(row)
        else:
            total = DenseScores(scores.ids[row][None], scores.logits[row][None], scores.full(row)[None], 1).log_total(0)
        top = tuple(Logprob(each, self._bytes_of(each), logits[each] - total) for each in list(logits)[: self._rivals])
        own = logits[token] if token in logits else float(scores.full(row)[token])
        self.entries.append(Logprob(token, self._bytes_of(token), own - total, top))
